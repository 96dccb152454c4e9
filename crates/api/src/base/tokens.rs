//! The forms of credentials that more than one front end must recognise.

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;

/// Lets an access token be recognised, and stripped from requests to a guest.
pub(crate) const ACCESS_TOKEN_PREFIX: &str = "warrenaccess_";
pub(crate) const LINK_PARAMETER: &str = "warren_port_token";
pub(crate) const E2B_TOKEN_HEADER: &str = "e2b-traffic-access-token";

pub(crate) fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
