//! Errors, in the three forms that the SDKs parse.

use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::json;
use warren_model::{Code, Error, Subtype};

use super::connect::{self, in_connect};
use super::wording;

pub(super) async fn for_control(request: Request, next: Next) -> Response {
    rewrite(next.run(request).await, |error| {
        // E2B's clients back off and retry on a 429.
        let code = if error.code == Code::NoCapacity { Code::TooManyRequests } else { error.code };
        plain(code.status(), &error.detail)
    })
}

pub(super) async fn for_sandbox(request: Request, next: Next) -> Response {
    rewrite(next.run(request).await, |error| {
        let status = match error.code {
            Code::FileConflict => 400,
            _ if error.subtype == Some(Subtype::UnknownUser) => 401,
            code => code.status(),
        };
        stopped(error).unwrap_or_else(|| plain(status, &wording::of(error)))
    })
}

pub(super) async fn for_connect(request: Request, next: Next) -> Response {
    let streams = connect::is_stream(request.headers());
    rewrite(next.run(request).await, |error| {
        let (status, body) = in_connect(error);
        stopped(error).unwrap_or_else(|| match streams {
            true => {
                ([(CONTENT_TYPE, connect::STREAM_TYPE)], connect::end(Some(error))).into_response()
            }
            false => (status, Json(body)).into_response(),
        })
    })
}

/// Keeps the error reply's other headers, and the extensions that the request log reads.
fn rewrite(response: Response, form: impl FnOnce(&Error) -> Response) -> Response {
    let Some(error) = response.extensions().get() else { return response };
    let mut rewritten = form(error);
    let (mut old, _) = response.into_parts();
    old.headers.remove(CONTENT_TYPE);
    old.headers.remove(CONTENT_LENGTH);
    rewritten.headers_mut().extend(old.headers);
    *rewritten.extensions_mut() = old.extensions;
    rewritten
}

fn plain(code: u16, message: &str) -> Response {
    let status = StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    (status, Json(json!({"code": code, "message": message}))).into_response()
}

/// The SDKs recognise a stopped sandbox by this status, and by the words "was not found".
fn stopped(error: &Error) -> Option<Response> {
    matches!(error.code, Code::SandboxNotFound | Code::SandboxPaused | Code::SandboxFailed)
        .then(|| plain(502, &format!("a running sandbox was not found: {error}")))
}
