//! Tells a guest's server the name by which it was reached.
//!
//! Dev servers answer only to `localhost`, and compare `Origin` or `Referer` with `Host` to refuse
//! other sites' pages. So by default a request from the port's own page is made to look like one
//! from `http://localhost:PORT`, and a request from any other page stays foreign.
//!
//! Their check of `Host` guards against DNS rebinding. That cannot reach a guest, since only names
//! under the server's domain lead to a port.

use axum::http::header::{HOST, LOCATION, ORIGIN, REFERER};
use axum::http::{HeaderMap, HeaderValue};
use warren_model::{Code, HostHeader, PORT_PLACEHOLDER, Result};

const FORWARDED_HOST: &str = "x-forwarded-host";
const FORWARDED_PROTO: &str = "x-forwarded-proto";
/// Gives the public URL without frameworks acting on it.
const PORT_URL: &str = "warren-port-url";
/// A load balancer may have set these. Frameworks prefer them to `Host`, and would then find that
/// `Origin` does not match.
const OTHER_NAMES: [&str; 6] = [
    "forwarded",
    FORWARDED_HOST,
    FORWARDED_PROTO,
    "x-forwarded-port",
    "x-forwarded-scheme",
    "x-forwarded-ssl",
];

/// The names of a port, for one request.
pub(super) struct Names<'a> {
    /// The scheme and authority by which the visitor reached the port.
    pub scheme: &'a str,
    pub authority: &'a str,
    pub port: u16,
    pub host_header: &'a HostHeader,
}

impl Names<'_> {
    pub(super) fn rewrite_request(&self, headers: &mut HeaderMap) -> Result<()> {
        let host = match self.host_header {
            HostHeader::Local => self.local(),
            HostHeader::Keep => self.authority.into(),
            HostHeader::Named(name) => name.replace(PORT_PLACEHOLDER, &self.port.to_string()),
        };
        headers.insert(HOST, value(host)?);
        headers.insert(PORT_URL, value(self.public_url())?);
        if *self.host_header == HostHeader::Local {
            return self.make_local(headers);
        }
        headers.insert(FORWARDED_HOST, value(self.authority)?);
        headers.insert(FORWARDED_PROTO, value(self.scheme)?);
        Ok(())
    }

    /// Keeps a redirect from sending the visitor to their own machine.
    pub(super) fn rewrite_response(&self, headers: &mut HeaderMap) {
        if *self.host_header == HostHeader::Local
            && let Some(location) = headers.get(LOCATION)
            && let Some(rest) = after_origin(location, "http", &self.local())
            && let Ok(public) = value([self.public_url().as_bytes(), rest].concat())
        {
            headers.insert(LOCATION, public);
        }
    }

    fn make_local(&self, headers: &mut HeaderMap) -> Result<()> {
        OTHER_NAMES.into_iter().for_each(|name| drop(headers.remove(name)));
        let local = self.local();
        for name in [ORIGIN, REFERER] {
            let Some(page) = headers.remove(&name) else { continue };
            let page = match after_origin(&page, self.scheme, self.authority) {
                Some(rest) => value([b"http://", local.as_bytes(), rest].concat())?,
                // A page on the visitor's own machine, which would now pass for the server's.
                None if after_origin(&page, "http", &local).is_some() => value("null")?,
                None => page,
            };
            headers.insert(name, page);
        }
        Ok(())
    }

    fn public_url(&self) -> String {
        format!("{}://{}", self.scheme, self.authority)
    }

    /// The port's `localhost` authority, as a browser writes it.
    fn local(&self) -> String {
        if self.port == 80 { "localhost".into() } else { format!("localhost:{}", self.port) }
    }
}

/// The path and all that follows it, if `url` is at `authority` by `scheme` or by HTTPS.
fn after_origin<'a>(url: &'a HeaderValue, scheme: &str, authority: &str) -> Option<&'a [u8]> {
    [scheme, "https"].into_iter().find_map(|scheme| {
        let origin = format!("{scheme}://{authority}");
        let (start, rest) = url.as_bytes().split_at_checked(origin.len())?;
        let ends_here = rest.first().is_none_or(|next| b"/?#".contains(next));
        (ends_here && start.eq_ignore_ascii_case(origin.as_bytes())).then_some(rest)
    })
}

fn value(bytes: impl AsRef<[u8]>) -> Result<HeaderValue> {
    HeaderValue::from_bytes(bytes.as_ref()).map_err(|error| Code::InvalidRequest.because(error))
}

#[cfg(test)]
mod tests {
    use axum::http::HeaderName;

    use super::*;

    const NAMES: Names = Names {
        scheme: "https",
        authority: "81-a.example.com",
        port: 81,
        host_header: &HostHeader::Local,
    };

    fn after(rewrite: impl Fn(&mut HeaderMap), name: HeaderName, text: &str) -> HeaderValue {
        let mut headers = HeaderMap::from_iter([(name.clone(), value(text).unwrap())]);
        rewrite(&mut headers);
        headers[name].clone()
    }

    #[test]
    fn only_the_ports_own_page_becomes_local() {
        let seen = |name, page| after(|it| NAMES.rewrite_request(it).unwrap(), name, page);
        assert_eq!(seen(ORIGIN, "https://81-A.example.com"), "http://localhost:81");
        assert_eq!(seen(REFERER, "https://81-a.example.com/b?c"), "http://localhost:81/b?c");
        for other in [
            "null",
            "http://81-a.example.com",
            "https://81-b.example.com",
            "https://81-a.example.com:8",
            "https://81-a.example.com.example.org",
            "https://81-a.example.com@example.org",
            "http://localhost:810",
        ] {
            assert_eq!(seen(ORIGIN, other), other);
        }
        for lookalike in ["http://localhost:81", "https://LOCALHOST:81"] {
            assert_eq!(seen(ORIGIN, lookalike), "null");
        }
    }

    #[test]
    fn only_a_redirect_to_the_server_itself_becomes_public() {
        let seen = |location| after(|it| NAMES.rewrite_response(it), LOCATION, location);
        assert_eq!(seen("http://localhost:81/a?b"), "https://81-a.example.com/a?b");
        for other in ["/a", "http://localhost:810/", "http://localhost:81@example.org/"] {
            assert_eq!(seen(other), other);
        }
    }
}
