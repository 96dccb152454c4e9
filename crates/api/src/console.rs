//! The web console: the files of `console/`, built into the program.
//!
//! They need no key and hold no data. The page is a client of the public API like any other.

use axum::Router;
use axum::http::HeaderName;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::routing::{MethodRouter, get};

/// Nothing inline, nothing from elsewhere, and no way for a script to turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(HeaderName, &str); 7] = [
    (CONTENT_SECURITY_POLICY, POLICY),
    (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (REFERRER_POLICY, "no-referrer"),
    // So that an upgraded server is never shown through its old modules.
    (CACHE_CONTROL, "no-cache"),
    // A guest's page may be on the same site. It gets no handle on this window, and none of its
    // process.
    (HeaderName::from_static("cross-origin-opener-policy"), "same-origin"),
    (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
    (HeaderName::from_static("origin-agent-cluster"), "?1"),
];

macro_rules! embed {
    ($($name:literal,)*) => {
        &[$(($name, include_bytes!(concat!("../../../console/", $name)))),*]
    };
}

const PAGE: &[u8] = include_bytes!("../../../console/index.html");
const FILES: &[(&str, &[u8])] = embed![
    "icon.svg",
    "main.js",
    "api/client.js",
    "api/poll.js",
    "api/session.js",
    "pages/build.js",
    "pages/nodes.js",
    "pages/reference.js",
    "pages/sandboxes.js",
    "pages/schema.js",
    "pages/secrets.js",
    "pages/sign-in.js",
    "pages/templates.js",
    "sandbox/awake.js",
    "sandbox/checkpoint-actions.js",
    "sandbox/checkpoints.js",
    "sandbox/commands.js",
    "sandbox/details.js",
    "sandbox/diff.js",
    "sandbox/file.js",
    "sandbox/files.js",
    "sandbox/graph.js",
    "sandbox/lifecycle.js",
    "sandbox/network.js",
    "sandbox/page.js",
    "sandbox/screen-styles.js",
    "sandbox/screen.js",
    "sandbox/shell.js",
    "sandbox/terminal.js",
    "sandbox/upload.js",
    "sandbox/usage.js",
    "styles/controls.css",
    "styles/data.css",
    "styles/layout.css",
    "styles/theme.css",
    "ui/controls.js",
    "ui/dialog.js",
    "ui/dom.js",
    "ui/format.js",
    "ui/notices.js",
    "ui/output.js",
    "ui/page.js",
    "ui/plot.js",
    "ui/route.js",
    "ui/table.js",
    "vendor/addon-fit/LICENSE",
    "vendor/addon-fit/addon-fit.mjs",
    "vendor/xterm/LICENSE",
    "vendor/xterm/xterm.css",
    "vendor/xterm/xterm.mjs",
];

pub(crate) fn routes() -> Router {
    let page = Router::new().route("/", file("index.html", PAGE));
    FILES.iter().fold(page, |router, (name, content)| {
        router.route(&format!("/console/{name}"), file(name, content))
    })
}

fn file(name: &str, content: &'static [u8]) -> MethodRouter {
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("js" | "mjs") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    };
    get(async move || (HEADERS, [(CONTENT_TYPE, kind)], content))
}
