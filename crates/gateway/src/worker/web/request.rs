//! Validates the head of a guest's request, and rewrites it for forwarding. Pure.

use http::header::{
    ACCEPT_ENCODING, CONNECTION, CONTENT_LENGTH, EXPECT, HOST, SEC_WEBSOCKET_EXTENSIONS, TE,
    TRANSFER_ENCODING, UPGRADE,
};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};

use crate::name::{Host, Target, split_port};
use crate::verdict::{Reason, Verdict};
use crate::worker::opening::Version;

const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "http2-settings",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// Frameworks let these replace the method or path that a rule was matched against.
const OVERRIDES: [&str; 5] = [
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];
/// And these the host, or the start of the path. Proxies in the guest add them innocently.
const FORWARDED: [&str; 3] = ["forwarded", "x-forwarded-host", "x-forwarded-prefix"];

fn unsupported(why: impl std::fmt::Display) -> Verdict {
    Verdict::new(Reason::UnsupportedRequest, why)
}

/// Returns whether the request asks for a WebSocket. No other upgrade is forwarded: `h2c`, for one,
/// would carry unchecked requests.
pub(crate) fn rebuild(
    head: &mut Parts,
    target: &Target,
    scheme: Scheme,
    version: Version,
) -> Result<bool, Verdict> {
    if head.method == Method::CONNECT {
        return Err(unsupported("CONNECT is not forwarded"));
    }
    let (scheme, default_port) = match scheme {
        Scheme::Http => ("http", 80),
        Scheme::Https => ("https", 443),
    };
    // Keep an explicit port, since a request's signature may cover it.
    let authority = if check_hosts(head, target)? || target.port != default_port {
        target.to_string()
    } else {
        target.host.to_string()
    };
    let path = match (head.uri.path(), head.uri.query()) {
        ("*", None) if head.method == Method::OPTIONS => "*".to_owned(),
        (path, _) if !path.starts_with('/') => return Err(unsupported("the path is not absolute")),
        (path, Some(query)) => format!("{path}?{query}"),
        (path, None) => path.to_owned(),
    };

    let headers = &mut head.headers;
    let is_websocket = version == Version::Http1
        && head.method == Method::GET
        && lists(headers, UPGRADE, "websocket");
    let wants_trailers = lists(headers, TE, "trailers");
    let is_chunked = is_chunked(headers).map_err(unsupported)?;
    remove_hop_by_hop(headers);
    // hyper sends the guest its 100 Continue as soon as the body is wanted.
    headers.remove(EXPECT);
    if is_chunked {
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if wants_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if is_websocket {
        mark_websocket(headers);
    }

    let uri = Uri::builder().path_and_query(path);
    let uri = match version {
        Version::Http1 => {
            head.version = http::Version::HTTP_11;
            headers.insert(HOST, authority.try_into().map_err(unsupported)?);
            uri
        }
        Version::Http2 => {
            headers.remove(HOST);
            uri.scheme(scheme).authority(authority)
        }
    };
    head.uri = uri.build().map_err(unsupported)?;
    Ok(is_websocket)
}

/// The site that the request names, if it names one.
pub(super) fn site(head: &Parts, port: u16) -> Result<Option<Target>, Verdict> {
    let in_uri = head.uri.authority().map(|authority| authority.as_str().as_bytes());
    let Some(bytes) = in_uri.or(head.headers.get(HOST).map(HeaderValue::as_bytes)) else {
        return Ok(None);
    };
    let (host, named_port) = str::from_utf8(bytes).ok().and_then(split_port).unwrap_or_default();
    let host =
        host.parse().map_err(|_| unsupported("its Host is not a name or an IPv4 address"))?;
    Ok(Some(Target { host, port: named_port.unwrap_or(port) }))
}

/// CGI and its heirs read `_` in a header's name as `-`.
fn headers_among(head: &Parts, names: &[&str]) -> Vec<HeaderName> {
    let is_among = |name: &&HeaderName| names.contains(&&*name.as_str().replace('_', "-"));
    head.headers.keys().filter(is_among).cloned().collect()
}

pub(super) fn remove_overrides(head: &mut Parts) {
    for name in headers_among(head, &[&OVERRIDES[..], &FORWARDED].concat()) {
        head.headers.remove(name);
    }
}

/// For a request that a rule or a person decides about.
pub(super) fn refuse_overrides(head: &mut Parts) -> Result<(), Verdict> {
    // Some parsers also split at `;`, and drop spaces.
    let query = head.uri.query().unwrap_or_default().split(';');
    let query = query.flat_map(|part| form_urlencoded::parse(part.as_bytes()));
    let is_override = |name: &str| {
        let name = name.trim().to_lowercase();
        matches!(&*name, "_method" | ".method" | "$httpmethod") || OVERRIDES.contains(&&*name)
    };
    let mut in_query = query.map(|(name, _)| name.into_owned()).filter(|name| is_override(name));
    match headers_among(head, &OVERRIDES).pop().map(|name| name.to_string()).or(in_query.next()) {
        Some(name) => Err(unsupported(format!("{name} could override the method or the path"))),
        None => {
            remove_overrides(head);
            Ok(())
        }
    }
}

/// Every host that the request names must be the target. Returns whether any had an explicit port.
fn check_hosts(head: &Parts, target: &Target) -> Result<bool, Verdict> {
    let in_uri = head.uri.authority().map(|authority| authority.as_str().as_bytes());
    let mut has_port = false;
    for bytes in head.headers.get_all(HOST).iter().map(HeaderValue::as_bytes).chain(in_uri) {
        let text = String::from_utf8_lossy(bytes);
        let agrees = |(host, port): &(&str, Option<u16>)| {
            host.parse::<Host>().as_ref() == Ok(&target.host)
                && port.is_none_or(|it| it == target.port)
        };
        let mismatch = || Verdict::new(Reason::HostMismatch, format!("the request is for {text}"));
        has_port |= split_port(&text).filter(agrees).ok_or_else(mismatch)?.1.is_some();
    }
    Ok(has_port)
}

/// Asks for a response in which a secret can be recognised: whole, and not compressed.
pub(super) fn keep_scrubbable(head: &mut Parts) -> Result<(), Verdict> {
    if ["TRACE", "TRACK"].iter().any(|echo| head.method.as_str().eq_ignore_ascii_case(echo)) {
        return Err(unsupported("TRACE is not forwarded to a host that has a secret"));
    }
    let headers = &mut head.headers;
    for name in
        ["range", "if-range", "request-range", "grpc-accept-encoding", "connect-accept-encoding"]
    {
        headers.remove(name);
    }
    headers.remove(SEC_WEBSOCKET_EXTENSIONS);
    headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    Ok(())
}

fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(name).into_iter();
    values.flat_map(|value| value.as_bytes().split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

pub(super) fn lists(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|listed| listed.eq_ignore_ascii_case(token.as_bytes()))
}

/// hyper undoes chunking only, so any other transfer coding would be passed on unlabelled.
pub(super) fn is_chunked(headers: &HeaderMap) -> Result<bool, &'static str> {
    match tokens(headers, TRANSFER_ENCODING).collect::<Vec<_>>()[..] {
        [] => Ok(false),
        [coding] if coding.eq_ignore_ascii_case(b"chunked") => Ok(true),
        _ => Err("its Transfer-Encoding is not chunked"),
    }
}

pub(super) fn remove_hop_by_hop(headers: &mut HeaderMap) {
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    let listed = tokens(headers, CONNECTION).filter_map(|name| HeaderName::from_bytes(name).ok());
    for name in listed.chain(HOP_BY_HOP.map(HeaderName::from_static)).collect::<Vec<_>>() {
        headers.remove(name);
    }
}

pub(super) fn mark_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scheme {
    Http,
    Https,
}
