//! The web console: the files of `console/`, built into the program.
//!
//! They need no key and hold no data. The page is a client of the public API like any other.

use std::borrow::Cow;

use axum::Router;
use axum::http::HeaderName;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::routing::{MethodRouter, get};
use rust_embed::Embed;

/// The Content Security Policy: nothing inline, nothing from elsewhere, and no way for a script to
/// turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(HeaderName, &str); 7] = [
    (CONTENT_SECURITY_POLICY, POLICY),
    (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (REFERRER_POLICY, "no-referrer"),
    // So that a browser never runs cached modules against an upgraded server.
    (CACHE_CONTROL, "no-cache"),
    // A guest's page may be on the same site. It gets no handle on this window, and does not share
    // its process.
    (HeaderName::from_static("cross-origin-opener-policy"), "same-origin"),
    (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
    (HeaderName::from_static("origin-agent-cluster"), "?1"),
];

#[derive(Embed)]
#[folder = "../../console"]
#[include = "index.html"]
#[include = "icon.svg"]
#[include = "main.js"]
#[include = "{api,pages,sandbox,styles,ui}/*.{js,css}"]
#[include = "vendor/*"]
struct Files;

pub(crate) fn routes() -> Router {
    let files = Files::iter().filter_map(|name| Some((Files::get(&name)?.data, name)));
    files.fold(Router::new(), |router, (content, name)| {
        let path = if name == "index.html" { "/".into() } else { format!("/console/{name}") };
        router.route(&path, file(&name, content))
    })
}

fn file(name: &str, content: Cow<'static, [u8]>) -> MethodRouter {
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("js" | "mjs") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    };
    get(async move || (HEADERS, [(CONTENT_TYPE, kind)], content))
}
