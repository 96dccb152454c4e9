//! Finds a port's token in a request, and keeps our credentials and the guest apart.

use axum::http::header::{AUTHORIZATION, COOKIE, ORIGIN, SET_COOKIE};
use axum::http::{HeaderMap, HeaderValue, Uri};
use warren_control::{PORT_TOKEN_PREFIX, holds_key};

use crate::base::tokens::{ACCESS_TOKEN_PREFIX, E2B_TOKEN_HEADER, LINK_PARAMETER, bearer};

const TOKEN_HEADERS: [&str; 2] = ["warren-port-token", E2B_TOKEN_HEADER];
const COOKIE_NAME: &str = "warren_port";

/// Every token that the request offers.
pub(super) fn offered<'a>(
    headers: &'a HeaderMap,
    authority: &str,
) -> impl Iterator<Item = &'a str> {
    // Another sandbox's page is of the same site, so a browser adds the cookie to its requests.
    let is_own = |origin: &HeaderValue| {
        let host = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
        host.is_some_and(|(_, host)| host.eq_ignore_ascii_case(authority))
    };
    // A script, image or frame is fetched with no `Origin`. Following a link to the port is fine.
    let is = |name, value| headers.get(name).is_some_and(|found| found == value);
    let embedded = is("sec-fetch-site", "same-site") && !is("sec-fetch-dest", "document");
    let from_own_page = !embedded && headers.get(ORIGIN).is_none_or(is_own);
    let cookies = cookies(headers).filter(move |_| from_own_page).filter_map(|cookie| {
        str::from_utf8(cookie).ok()?.strip_prefix(COOKIE_NAME)?.strip_prefix('=')
    });
    let named = TOKEN_HEADERS.into_iter().filter_map(|name| headers.get(name)?.to_str().ok());
    named.chain(bearer(headers)).chain(cookies)
}

fn cookies(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    headers.get_all(COOKIE).into_iter().flat_map(parts)
}

fn parts(value: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    value.as_bytes().split(|byte| *byte == b';').map(<[u8]>::trim_ascii)
}

fn is_named(part: &[u8], name: &str) -> bool {
    let own = part.split(|byte| *byte == b'=').next().unwrap_or_default();
    own.trim_ascii().eq_ignore_ascii_case(name.as_bytes())
}

fn join<'a>(parts: impl Iterator<Item = &'a [u8]>) -> Option<HeaderValue> {
    let joined = parts.collect::<Vec<_>>().join(&b"; "[..]);
    HeaderValue::from_bytes(&joined).ok().filter(|value| !value.is_empty())
}

/// A link's token, and where the link leads without it.
pub(super) fn in_link(uri: &Uri) -> Option<(&str, String)> {
    let (ours, others): (Vec<_>, Vec<_>) =
        uri.query()?.split('&').partition(|pair| is_named(pair.as_bytes(), LINK_PARAMETER));
    let (_, token) = ours.first()?.split_once('=')?;
    // A second slash would name another host.
    let path = uri.path().trim_start_matches(['/', '\\']);
    Some((
        token,
        if others.is_empty() {
            format!("/{path}")
        } else {
            format!("/{path}?{}", others.join("&"))
        },
    ))
}

/// With no `Domain`, so that it goes to this host alone.
pub(super) fn cookie(token: &str, scheme: &str) -> String {
    let secure = if scheme == "https" { "; Secure" } else { "" };
    format!("{COOKIE_NAME}={token}; Path=/; HttpOnly; SameSite=Lax{secure}")
}

/// Removes every header and cookie that holds one of our tokens or has the shape of an API key.
pub(super) fn strip(headers: &mut HeaderMap) {
    let is_ours = |bytes: &[u8]| {
        let text = String::from_utf8_lossy(bytes);
        text.contains(PORT_TOKEN_PREFIX) || text.contains(ACCESS_TOKEN_PREFIX) || holds_key(&text)
    };
    // Cookies are joined, since HTTP/2 sends them separately and HTTP/1 allows only one header.
    let kept =
        join(cookies(headers).filter(|cookie| !is_named(cookie, COOKIE_NAME) && !is_ours(cookie)));
    headers.remove(COOKIE);
    TOKEN_HEADERS.into_iter().for_each(|name| drop(headers.remove(name)));
    let tainted = headers.iter().filter(|(_, value)| is_ours(value.as_bytes()));
    for name in tainted.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
        headers.remove(name);
    }
    headers.extend(kept.map(|cookies| (COOKIE, cookies)));
    // Keep only the first `Authorization` header: the caller checks only that one for an API key.
    if let Some(first) = headers.remove(AUTHORIZATION) {
        headers.insert(AUTHORIZATION, first);
    }
}

/// Makes the guest's cookies host-only, and drops any that would overwrite ours.
pub(super) fn confine(headers: &mut HeaderMap) {
    let host_only = |cookie: &HeaderValue| {
        let mut parts = parts(cookie);
        let pair = parts.next().filter(|pair| !is_named(pair, COOKIE_NAME))?;
        join([pair].into_iter().chain(parts.filter(|part| !is_named(part, "domain"))))
    };
    let cookies: Vec<_> = headers.get_all(SET_COOKIE).into_iter().filter_map(host_only).collect();
    headers.remove(SET_COOKIE);
    headers.extend(cookies.into_iter().map(|cookie| (SET_COOKIE, cookie)));
    // This header would clear the cookies of the whole domain.
    headers.remove("clear-site-data");
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(pairs: &[(&str, &str)]) -> HeaderMap {
        pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn our_credentials_are_stripped_and_the_applications_stay() {
        let key = format!("e2b_{}", "0a".repeat(20));
        let mut request = headers(&[
            ("authorization", "Bearer own"),
            ("x-api-key", &key),
            ("referer", "http://example.com/?t=warrenport_1"),
            ("warren-port-token", "x"),
            ("cookie", "a=1; warren_port=x"),
            ("cookie", "b=2"),
        ]);
        strip(&mut request);
        assert_eq!(request, headers(&[("authorization", "Bearer own"), ("cookie", "a=1; b=2")]));
    }

    #[test]
    fn a_guests_cookies_lose_their_domain_and_cannot_replace_ours() {
        let mut response = headers(&[
            ("set-cookie", "domain=1; DOMAIN =example.com; Path=/"),
            ("set-cookie", "warren_port=x"),
        ]);
        confine(&mut response);
        assert_eq!(response, headers(&[("set-cookie", "domain=1; Path=/")]));
    }

    #[test]
    fn the_cookie_does_not_count_for_another_pages_request() {
        let count = |origin| {
            offered(&headers(&[("cookie", "warren_port=t"), ("origin", origin)]), "1-a.example.com")
                .count()
        };
        assert_eq!(
            ["http://1-a.example.com", "http://1-b.example.com", "null"].map(count),
            [1, 0, 0]
        );
    }

    #[test]
    fn a_link_leads_to_its_own_host_without_the_token() {
        let uri = "//example.org/a?x=1&warren_port_token=t".parse().unwrap();
        assert_eq!(in_link(&uri), Some(("t", "/example.org/a?x=1".into())));
    }
}
