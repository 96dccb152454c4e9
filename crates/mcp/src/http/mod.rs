//! The transport at `/mcp`. Each request brings its key, and its scope in its URL, and gets a
//! server of its own, so any replica can answer it.

mod query;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, ORIGIN};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Json, Router};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use warren_client::{Client, Endpoint};
use warren_model::{Code, Error, PROJECT_HEADER, Problem, Result};

use crate::MESSAGE_BYTES;
use crate::api::Api;
use crate::server::Server;

/// `api` has the `/v1` routes, which check the key of each call. The caller adds a check of its
/// own, for the messages that call nothing.
pub fn routes(api: Router) -> anyhow::Result<Router> {
    // The tools call the router in-process, with no socket.
    let api = Endpoint::in_process(Arc::new(move |request| {
        let answering = TowerToHyperService::new(api.clone()).call(request);
        Box::pin(async {
            let Ok(response) = answering.await;
            response.map(|body: Body| reqwest::Body::wrap_stream(body.into_data_stream()))
        })
    }))?;
    Ok(Router::new().route("/mcp", post(answer).fallback(wrong_method)).with_state(api))
}

async fn answer(State(api): State<Endpoint>, request: Request) -> Response {
    let server = match server_for(api, &request) {
        Ok(server) => server,
        Err(error) => return refuse(error),
    };
    // The SDK's host allowlist guards against DNS rebinding; our `Origin` check does that here.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(MESSAGE_BYTES);
    let sessions = Arc::new(NeverSessionManager::default());
    let service = StreamableHttpService::new(move || Ok(server.clone()), sessions, config);
    service.handle(request).await.map(Body::new)
}

fn server_for(api: Endpoint, request: &Request) -> Result<Server> {
    // Browsers send `Origin` on every POST. No web page may call this, least of all a guest's.
    if request.headers().contains_key(ORIGIN) {
        return Err(Code::Forbidden
            .because("/mcp does not serve web pages; use a client that sends no Origin header"));
    }
    let scope = query::scope(request.uri().query().unwrap_or_default())?;
    let authorization = request.headers().get(AUTHORIZATION).cloned();
    let endpoint = authorization.map_or_else(|| api.clone(), |header| api.authorized_by(header));
    let client = Client::new(endpoint).in_project(request.headers().get(PROJECT_HEADER).cloned());
    Ok(Server::new(Api { client, prepare: None }, scope))
}

/// The router adds `Allow`.
async fn wrong_method() -> Response {
    refuse(
        Code::MethodNotAllowed.because("/mcp has no sessions or event stream; POST each message"),
    )
}

/// Builds a problem response like the API's. Its request log reads the error from the extensions.
fn refuse(error: Error) -> Response {
    let status = StatusCode::from_u16(error.code.status()).unwrap_or(StatusCode::BAD_REQUEST);
    let problem = Json(Problem::from(error.clone()));
    (status, [(CONTENT_TYPE, "application/problem+json")], Extension(error), problem)
        .into_response()
}
