//! Operations: the reply to a lifecycle call, and waiting for its end.

use std::time::Duration;

use axum::extract::Request;
use axum::http::header::LOCATION;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use utoipa::IntoResponses;
use utoipa_axum::routes;
use warren_control::Caller;
use warren_model::{GENERATION_HEADER, Operation, OperationId, Outcome};

use super::state::{Shared, Table};
use crate::base::extract::Path;
use crate::base::problem::{Result, invalid};

const LONGEST_WAIT: Duration = Duration::from_secs(600);

pub(super) fn routes() -> Table {
    Table::default().routes(routes!(get_operation))
}

/// The reply to a lifecycle call.
#[derive(IntoResponses)]
pub(super) enum Progress {
    /// The operation has ended within the time that `Prefer` gave, in success or failure.
    #[response(status = 200)]
    Ended(Operation),
    /// The operation has begun.
    #[response(status = 202, headers(("Location" = String, description = "Where to poll it.")))]
    Begun(Operation),
}

impl IntoResponse for Progress {
    fn into_response(self) -> Response {
        match self {
            Self::Ended(operation) => describe(operation),
            Self::Begun(operation) => {
                let location = [(LOCATION, format!("/v1/operations/{}", operation.id))];
                let id = Extension(operation.id.clone());
                (StatusCode::ACCEPTED, location, id, describe(operation)).into_response()
            }
        }
    }
}

fn describe(operation: Operation) -> Response {
    let generation = match &operation.result {
        Some(Outcome::Sandbox(sandbox)) => Some([(GENERATION_HEADER, sandbox.generation)]),
        _ => None,
    };
    (generation, Json(operation)).into_response()
}

/// Holds back the reply to a lifecycle call for as long as `Prefer` asks. This happens outside the
/// idempotency layer, so a retry can join the wait for an operation that is under way.
pub(super) async fn wait_if_preferred(
    api: Shared,
    Extension(caller): Extension<Caller>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let wait = preferred_wait(request.headers())?;
    let response = next.run(request).await;
    let (Some(wait), Some(id)) = (wait, response.extensions().get::<OperationId>()) else {
        return Ok(response);
    };
    // The operation has begun, so a failure to look it up must not pass for a refusal.
    Ok(match api.control.operations.get(&caller, id, wait).await {
        Ok(operation) if operation.state.has_ended() => Progress::Ended(operation).into_response(),
        _ => response,
    })
}

/// As RFC 7240 asks, other preferences are ignored and the first `wait` counts.
pub(super) fn preferred_wait(headers: &HeaderMap) -> Result<Option<Duration>> {
    let lines = headers.get_all("prefer").into_iter().filter_map(|line| line.to_str().ok());
    let preferences =
        lines.flat_map(|line| line.split(',')).filter_map(|item| item.split(';').next());
    let mut pairs =
        preferences.map(|preference| preference.split_once('=').unwrap_or((preference, "")));
    let Some((_, seconds)) = pairs.find(|(name, _)| name.trim().eq_ignore_ascii_case("wait"))
    else {
        return Ok(None);
    };
    let seconds = seconds.trim().trim_matches('"');
    if seconds.is_empty() || !seconds.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(invalid("the Prefer header must give whole seconds, like `wait=30`"));
    }
    Ok(Some(seconds.parse().map_or(LONGEST_WAIT, Duration::from_secs).min(LONGEST_WAIT)))
}

/// Get an operation
///
/// Operations are kept for a day.
#[utoipa::path(get, path = "/v1/operations/{operation}", tag = "operations", responses((status = 200, body = Operation)))]
async fn get_operation(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<OperationId>,
    headers: HeaderMap,
) -> Result<Response> {
    let wait = preferred_wait(&headers)?.unwrap_or_default();
    Ok(describe(api.control.operations.get(&caller, &id, wait).await?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(prefer: &'static str) -> Option<Option<u64>> {
        let headers = HeaderMap::from_iter([("prefer".parse().unwrap(), prefer.parse().unwrap())]);
        preferred_wait(&headers).ok().map(|wait| wait.map(|wait| wait.as_secs()))
    }

    #[test]
    fn the_wait_is_found_among_other_preferences_and_capped() {
        assert_eq!(wait("respond-async, Wait = \"7\"; x=1, wait=9"), Some(Some(7)));
        assert_eq!(["wait=601", "wait=99999999999999999999999"].map(wait), [Some(Some(600)); 2]);
        assert_eq!(wait("return=minimal"), Some(None));
        assert_eq!(["wait", "wait=-1", "wait=1.5"].map(wait), [None; 3]);
    }
}
