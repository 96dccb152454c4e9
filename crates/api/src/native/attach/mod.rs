//! A command's output, for the holder of a token.
//!
//! This is the data plane: it takes no API key, wakes no sandbox, and outlasts a failure of the
//! database while the sandbox runs.

mod event_stream;
mod output;
mod terminal;

use std::sync::Arc;

use axum::Extension;
use axum::extract::ws::WebSocketUpgrade;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::{FromRequestParts, Request};
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, UPGRADE,
};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;
use warren_control::Caller;
use warren_model::{Attach, Code, GENERATION_HEADER, Interruption, Key, SandboxId};
use warren_node_api::{Event, Waking};

use self::output::output;
use self::terminal::Keyboard;
use super::attach_tokens::{Token, expired};
use super::openapi::GuestProblems;
use super::state::{Api, Shared, Table};
use crate::base::extract::{Path, Query, number_header};
use crate::base::problem::{Refusal, Result, invalid};
use crate::base::request_guard::RequestGuard;
use crate::base::tokens::bearer;

const TOKEN_LIFE: SignedDuration = SignedDuration::from_mins(10);

pub(super) fn routes() -> Table {
    Table::default().routes(routes!(attach, preflight_attach))
}

/// Makes tokens for a request. It is extracted before the command starts, since it can fail.
pub(super) struct Issuer {
    api: Arc<Api>,
    base_url: String,
    key: Key,
}

impl FromRequestParts<Arc<Api>> for Issuer {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self> {
        let key = parts.extensions.get::<Caller>().map(|caller| caller.key.clone());
        let key = key.ok_or_else(|| Code::Internal.because("a route lacks its layers"))?;
        Ok(Self { api: api.clone(), base_url: api.origin.base_url(parts)?, key })
    }
}

impl Issuer {
    /// The token does not outlast the key that asked for it.
    pub(super) fn issue(&self, sandbox: &str, command: &str) -> Attach {
        let usual = Timestamp::now().checked_add(TOKEN_LIFE).ok();
        let expiry =
            usual.into_iter().chain(self.key.expires_at).min().unwrap_or_default().as_second();
        let token = Token {
            expiry,
            key_id: &self.key.id,
            key_created_ms: self.key.created_at.as_millisecond(),
        };
        Attach {
            url: format!("{}/v1/attach/{sandbox}/{command}", self.base_url),
            token: self.api.tokens.sign(sandbox, command, token),
            expires_at: Timestamp::from_second(expiry).unwrap_or_default(),
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Opening {
    /// The attach token, for a client that cannot set `Authorization`.
    token: Option<String>,
    /// Skips this many bytes of output. `Last-Event-ID` overrides it.
    offset: Option<u64>,
}

/// Read a command's output
///
/// A server-sent event stream of `stdout` and `stderr` (Output) and `gap` (Gap), which ends with
/// `exit` (Exit) or `interrupted` (Interrupted). For a terminal it is also a WebSocket.
#[utoipa::path(
    get, path = "/v1/attach/{sandbox}/{command}", tag = "commands",
    security(("token" = []), ("token_in_query" = [])),
    params(Opening, ("Last-Event-ID" = Option<u64>, Header, nullable = false, description = "Resumes after this event.")),
    responses(
        (status = 101, description = "The terminal's WebSocket."),
        (status = 200, content(("text/event-stream")), headers(("Warren-Generation" = u32, description = "Sent if the sandbox is running."))),
        (status = 401), (status = 500), GuestProblems,
    )
)]
async fn attach(
    api: Shared,
    Path((sandbox, command)): Path<(SandboxId, String)>,
    Query(opening): Query<Opening>,
    headers: HeaderMap,
    Extension(request_guard): Extension<RequestGuard>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response> {
    let token = opening.token.as_deref().or(bearer(&headers)).unwrap_or_default();
    let token = api.tokens.check(token, &sandbox, &command, Timestamp::now().as_second())?;
    let key = api.control.access.key_in_force(token.key_id, token.key_created_ms).await?;
    request_guard.bind_to(&api.control, &key.ok_or_else(expired)?)?;
    let offset = number_header(&headers, "Last-Event-ID")?.or(opening.offset).unwrap_or(0);
    let wants_websocket =
        headers.get(UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
    let upgrade = wants_websocket
        .then_some(upgrade)
        .transpose()
        .map_err(|rejection| invalid(rejection.body_text()))?;

    let (generation, output, keyboard) = match api
        .control
        .sandboxes
        .guest_by_id(&sandbox, Waking::Never, None)
        .await
    {
        Ok(guest) => {
            let events = guest.attach(&command, offset).await?;
            if upgrade.is_some() && !events.command.pty {
                return Err(Code::CommandConflict.because("only a command with a `pty` has a WebSocket; read this one as an event stream").into());
            }
            (
                Some([(GENERATION_HEADER, guest.generation())]),
                output(events),
                Some(Keyboard { guest, command }),
            )
        }
        Err(error) => {
            let reason = match error.code {
                Code::SandboxPaused => Interruption::Paused,
                Code::SandboxNotFound => Interruption::Deleted,
                Code::SandboxFailed => Interruption::Lost,
                _ => return Err(error.into()),
            };
            (None, stream::iter([Event::Interrupted(reason)]).boxed(), None)
        }
    };
    let response = match upgrade {
        Some(upgrade) => {
            terminal::respond(upgrade, output, keyboard, api.stop.clone(), request_guard)
        }
        None => event_stream::respond(output),
    };
    Ok((generation, response).into_response())
}

/// Answer a browser's CORS preflight
#[utoipa::path(options, path = "/v1/attach/{sandbox}/{command}", tag = "commands", security(()), params(Opening), responses((status = 204)))]
async fn preflight_attach() -> impl IntoResponse {
    let allowed = [
        (ACCESS_CONTROL_ALLOW_METHODS, "GET"),
        (ACCESS_CONTROL_ALLOW_HEADERS, "Authorization, Last-Event-ID, Cache-Control"),
        (ACCESS_CONTROL_MAX_AGE, "600"),
    ];
    (StatusCode::NO_CONTENT, allowed)
}

/// Any origin is safe: a stream needs a token, which a browser never sends by itself.
pub(super) async fn allow_any_origin(request: Request, next: Next) -> impl IntoResponse {
    (
        [(ACCESS_CONTROL_ALLOW_ORIGIN, "*"), (ACCESS_CONTROL_EXPOSE_HEADERS, GENERATION_HEADER)],
        next.run(request).await,
    )
}
