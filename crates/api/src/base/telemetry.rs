//! A span, a count and a log line for each request.
//!
//! Query strings and headers are never recorded, since tokens travel in them.

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::{MatchedPath, Request, State};
use axum::http::Uri;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use warren_model::{Error, word};
use warren_node_api::trace::{Span, Trace, TraceHeaders};

use super::metrics::Metrics;
use crate::serving::Peer;

/// Stands for the status of a request whose client left before the reply, as in nginx.
const ABANDONED: u16 = 499;
const LOGGED_PATH_CHARS: usize = 256;

/// In a reply's extensions, the id of the key that asked for it.
#[derive(Clone)]
pub(crate) struct KeyId(pub String);

impl Metrics {
    /// Traces, counts and logs each request to `router`.
    pub(crate) fn observe(self: &Arc<Self>, router: Router) -> Router {
        router.layer(from_fn_with_state(self.clone(), observe))
    }
}

async fn observe(State(metrics): State<Arc<Metrics>>, request: Request, next: Next) -> Response {
    let known = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
    let method = known.into_iter().find(|known| request.method() == known).unwrap_or("other");
    let route = request.extensions().get().map_or("unknown", MatchedPath::as_str).to_owned();
    let carried =
        |name: &str| Some((name.into(), request.headers().get(name)?.to_str().ok()?.into()));
    let carried =
        TraceHeaders::from_iter(["traceparent", "tracestate"].into_iter().filter_map(carried));
    // The requests of an MCP tool are within the span of its own.
    let trace = if carried.is_empty() { Trace::current() } else { Trace::from_headers(&carried) };
    let mut record = Record {
        metrics,
        span: trace.serve(format!("{method} {route}")),
        began: Instant::now(),
        peer: request.extensions().get().copied(),
        method,
        uri: request.uri().clone(),
        route,
        status: ABANDONED,
        key: None,
        error: None,
    };
    let mut response = record.span.enter(next.run(request)).await;
    record.status = response.status().as_u16();
    record.key = response.extensions_mut().remove();
    record.error = response.extensions_mut().remove();
    response
}

/// Written when it is dropped, which also happens if the client leaves.
struct Record {
    metrics: Arc<Metrics>,
    span: Span,
    began: Instant,
    peer: Option<Peer>,
    method: &'static str,
    uri: Uri,
    route: String,
    status: u16,
    key: Option<KeyId>,
    error: Option<Error>,
}

impl Drop for Record {
    fn drop(&mut self) {
        let (took, method, span) = (self.began.elapsed(), self.method, &self.span);
        self.metrics.count_request(method, &self.route, self.status, took);
        span.set("http.request.method", method);
        span.set("http.route", self.route.clone());
        span.set("http.response.status_code", i64::from(self.status));
        self.key.iter().for_each(|key| span.set("warren.key.id", key.0.clone()));
        self.error.iter().filter(|_| self.status >= 500).for_each(|error| span.fail(error.code));

        tracing::info!(
            method,
            path = self.uri.path().chars().take(LOGGED_PATH_CHARS).collect::<String>(),
            status = self.status,
            ms = took.as_millis() as u64,
            peer = self.peer.map(|peer| tracing::field::display(peer.0)),
            key = self.key.as_ref().map(|key| key.0.as_str()),
            code = self.error.as_ref().map(|error| word(&error.code)),
            // The detail of a client's own error may quote what it sent.
            error = self
                .error
                .as_ref()
                .filter(|_| self.status >= 500)
                .map(|error| error.detail.as_str()),
            "request"
        );
    }
}
