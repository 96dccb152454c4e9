//! One server's address and key.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Method, Url, redirect};
use warren_model::{Attach, PROJECT_HEADER};

use crate::{InProcess, Request};

const CONNECT_LIMIT: Duration = Duration::from_secs(15);

pub fn parse_url(text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.with_context(|| format!("{text:?} is not a URL like https://warren.example.com"))
}

#[derive(Clone)]
pub struct Endpoint {
    http: reqwest::Client,
    base: Url,
    authorization: HeaderValue,
    /// The project that an admin acts in.
    project: Option<HeaderValue>,
    is_local: bool,
    in_process: Option<InProcess>,
}

impl Endpoint {
    pub fn remote(base: Url, key: &str) -> Result<Self> {
        let (http, authorization) = (http_for(&base)?, bearer(key)?);
        Ok(Self { http, base, authorization, project: None, is_local: false, in_process: None })
    }

    /// For a server whose process is known to hold the port. Its certificate is not checked, since
    /// that names the host as others see it.
    pub fn local(base: Url, key: &str) -> Result<Self> {
        let http = builder().no_proxy().tls_danger_accept_invalid_certs(true).build()?;
        Ok(Self {
            http,
            base,
            authorization: bearer(key)?,
            project: None,
            is_local: true,
            in_process: None,
        })
    }

    pub fn in_process(server: InProcess) -> Result<Self> {
        Ok(Self { in_process: Some(server), ..Self::remote(parse_url("http://localhost")?, "")? })
    }

    /// The same server, with this `Authorization` header.
    pub fn authorized_by(&self, authorization: HeaderValue) -> Self {
        Self { authorization, ..self.clone() }
    }

    pub(crate) fn in_project(self, project: Option<HeaderValue>) -> Self {
        Self { project, ..self }
    }

    pub fn url_and_key(&self) -> Result<(&Url, &str)> {
        Ok((&self.base, self.authorization.to_str()?.trim_start_matches("Bearer ")))
    }

    pub fn request(&self, method: Method, path: &[&str]) -> Result<Request> {
        for segment in path {
            // URL normalisation would drop these segments, and the path would name something else.
            ensure!(!matches!(*segment, "" | "." | ".."), "{segment:?} is not a name or an id");
        }
        let mut url = self.base.clone();
        url.path_segments_mut()
            .map_err(|()| anyhow!("the server's URL has no path"))?
            .pop_if_empty()
            .push("v1")
            .extend(path);
        let builder = self.http.request(method, url).header(AUTHORIZATION, &self.authorization);
        let builder = self.project.iter().fold(builder, |it, name| it.header(PROJECT_HEADER, name));
        Ok(Request { builder, in_process: self.in_process.clone() })
    }

    /// The URL may be another listener's, and gets only the command's token.
    pub fn attach(&self, attach: &Attach) -> Result<Request> {
        let url = parse_url(&attach.url)?;
        let is_ours = url.origin() == self.base.origin() || (self.is_local && is_loopback(&url));
        let http = if is_ours { self.http.clone() } else { http_for(&url)? };
        let builder = http.get(url).header(AUTHORIZATION, bearer(&attach.token)?);
        Ok(Request { builder, in_process: None })
    }
}

fn bearer(secret: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("Bearer {secret}"))
        .context("the API key holds a control character")?;
    value.set_sensitive(true);
    Ok(value)
}

fn builder() -> reqwest::ClientBuilder {
    // Only HTTP/1 can be upgraded to a WebSocket.
    let builder = reqwest::Client::builder().http1_only().redirect(redirect::Policy::none());
    builder.connect_timeout(CONNECT_LIMIT).user_agent(concat!("warren/", env!("CARGO_PKG_VERSION")))
}

fn http_for(url: &Url) -> Result<reqwest::Client> {
    let builder = match (is_loopback(url), url.scheme()) {
        // Loading the system's certificates would take longer than the request.
        (true, "http") => builder().no_proxy().tls_certs_only([]),
        (true, _) => builder().no_proxy(),
        (false, _) => builder(),
    };
    builder.build().context("cannot set up TLS")
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => host.trim_end_matches('.').rsplit('.').next() == Some("localhost"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_known_in_all_its_spellings() {
        let check = |host: &str| is_loopback(&parse_url(&format!("http://{host}:1")).unwrap());
        assert_eq!(
            ["127.0.0.1", "127.9.9.9", "[::1]", "[::ffff:127.0.0.1]", "LOCALHOST", "a.localhost."]
                .map(check),
            [true; 6]
        );
        assert_eq!(["192.0.2.1", "localhost.example.com", "notlocalhost"].map(check), [false; 3]);
    }

    #[test]
    fn a_name_stays_one_segment_of_the_path() {
        #[allow(deprecated, reason = "it is the provider that the program uses")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let endpoint =
            Endpoint::remote(parse_url("http://127.0.0.1:1/warren/").unwrap(), "key").unwrap();
        let path = |name| {
            let request = endpoint.request(Method::GET, &["sandboxes", name]).ok()?;
            Some(request.builder.build().unwrap().url().path().to_owned())
        };
        assert_eq!(path("../keys?a#b").unwrap(), "/warren/v1/sandboxes/..%2Fkeys%3Fa%23b");
        assert_eq!([path(""), path("..")], [None, None]);
    }
}
