//! The code interpreter's routes. Each request is rebuilt, and only a reply's body is passed on.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::Method;
use axum::http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use warren_model::{Code, EVERY_PORT};

use super::access::{ACCESS_TOKEN_HEADER, AuthorizedGuest, addressed};
use super::state::{E2b, Routes};
use crate::base::extract::{Input, Path, header};
use crate::base::interpreter::{self, Cell};
use crate::base::problem::{Refusal, Result};
use crate::base::tokens::E2B_TOKEN_HEADER;

pub(super) fn routes() -> Routes {
    Routes::new()
        .route("/execute", post(execute))
        .route("/contexts", get(list).post(create))
        .route("/contexts/{id}", delete(remove))
        .route("/contexts/{id}/restart", post(restart))
}

/// For contexts the SDKs send no access token, but they do send the token of the sandbox's ports.
struct Visitor(AuthorizedGuest);

impl FromRequestParts<Arc<E2b>> for Visitor {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, e2b: &Arc<E2b>) -> Result<Self> {
        if parts.headers.contains_key(ACCESS_TOKEN_HEADER) {
            return AuthorizedGuest::from_request_parts(parts, e2b).await.map(Self);
        }
        let token = header(&parts.headers, E2B_TOKEN_HEADER)?.unwrap_or_default();
        let sandbox = &addressed(parts)?.unwrap_or_default();
        let authority = match e2b.control.sandboxes.exposed(sandbox, EVERY_PORT).await {
            Err(error) if error.code == Code::NotFound => None,
            ports => e2b.control.sandboxes.port_opened_by(&ports?, &[token]).await?,
        };
        let refused = || {
            Code::Unauthenticated.because("send one of the sandbox's tokens, if it still exists")
        };
        AuthorizedGuest::of(e2b, parts, sandbox, &authority.ok_or_else(refused)?, None)
            .await
            .map(Self)
    }
}

impl Visitor {
    async fn call(self, method: Method, path: &str, body: &impl Serialize) -> Result<Response> {
        Ok(reply(interpreter::call(&self.0.guest, method, path, body).await?))
    }
}

fn reply(body: Body) -> Response {
    ([(CONTENT_TYPE, "application/json"), (X_CONTENT_TYPE_OPTIONS, "nosniff")], body)
        .into_response()
}

async fn execute(inside: AuthorizedGuest, Input(mut cell): Input<Cell>) -> Result<Response> {
    cell.env_vars = Some(inside.env(cell.env_vars.unwrap_or_default()));
    cell.for_e2b = true;
    Ok(reply(interpreter::execute(&inside.guest, cell).await?))
}

#[derive(Serialize, Deserialize)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

async fn create(visitor: Visitor, Input(context): Input<NewContext>) -> Result<Response> {
    visitor.call(Method::POST, "/contexts", &context).await
}

async fn list(visitor: Visitor) -> Result<Response> {
    visitor.call(Method::GET, "/contexts", &()).await
}

fn path_of(context: &str) -> String {
    format!("/contexts/{}", utf8_percent_encode(context, NON_ALPHANUMERIC))
}

async fn remove(visitor: Visitor, Path(id): Path<String>) -> Result<Response> {
    visitor.call(Method::DELETE, &path_of(&id), &()).await
}

async fn restart(visitor: Visitor, Path(id): Path<String>) -> Result<Response> {
    visitor.call(Method::POST, &format!("{}/restart", path_of(&id)), &()).await
}
