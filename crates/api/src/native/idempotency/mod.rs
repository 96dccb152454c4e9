//! `Idempotency-Key`: a POST that carries one takes effect at most once.
//!
//! The first request runs to its end whether or not its client stays. If it was refused before it
//! did anything, the key is free again. Otherwise a repeat gets the same reply, or is told why it
//! cannot.

mod seal;

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use warren_control::{Caller, Claim};
use warren_model::{Code, Error, GENERATION_HEADER, OperationId, PROJECT_HEADER, STEP_HEADER};

use self::seal::Seal;
use super::access::Seen;
use super::operations::Progress;
use super::state::{Api, Shared};
use crate::base::extract::{header, whole_body};
use crate::base::problem::{Refusal, Result, invalid};
use crate::base::tokens::bearer;

pub(super) const HEADER: &str = "Idempotency-Key";
pub(super) const KEY_BYTES: usize = 255;
/// The one POST whose body is too large to compare with a repeat's.
pub(super) const STREAMED: &str = "/v1/checkpoints/import";

#[derive(Serialize, Deserialize)]
struct Remembered {
    generation: Option<u32>,
    #[serde(default)]
    step: Option<u64>,
    reply: Reply,
}

#[derive(Serialize, Deserialize)]
enum Reply {
    /// Looked up again at each repeat, so that it is current.
    Operation {
        id: OperationId,
    },
    Json {
        status: u16,
        body: String,
    },
    TooLarge,
    /// Failed at a point where it may have taken effect.
    Uncertain {
        detail: String,
    },
}

pub(super) async fn once(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Extension(seen): Extension<Seen>,
    request: Request,
    next: Next,
) -> Result<Response> {
    if request.method() != Method::POST {
        return Ok(next.run(request).await);
    }
    let Some(key) = header(request.headers(), HEADER)?.map(str::to_owned) else {
        return Ok(next.run(request).await);
    };
    if !(1..=KEY_BYTES).contains(&key.len()) {
        return Err(invalid(format!("the {HEADER} header must have 1 to {KEY_BYTES} characters")));
    }
    if request.uri().path() == STREAMED {
        return Err(invalid(format!(
            "an import's body is streamed, so it takes no {HEADER} header"
        )));
    }
    let seal = Seal::new(bearer(request.headers()).unwrap_or_default(), &key)?;
    let (head, body) = whole_body(request).await?;
    let attempt = Attempt { api, caller, seen, key, seal };

    // In a task of its own, so that a client who hangs up cannot leave the claim open.
    let running = tokio::spawn(async move {
        match attempt
            .api
            .control
            .access
            .claim(&attempt.caller, &attempt.key, &identity(&head, &body))
            .await?
        {
            Claim::First => {
                attempt.conclude(next.run(Request::from_parts(head, body.into())).await).await
            }
            Claim::Replay(sealed) => attempt.replay(sealed).await,
        }
    });
    running.await.map_err(|error| Code::Internal.because(error))?
}

/// What makes two requests the same. `Prefer` is no part of it.
fn identity(head: &Parts, body: &[u8]) -> Vec<u8> {
    let target = head.uri.path_and_query().map_or("", |target| target.as_str());
    let given = |name| head.headers.get(name).map(|value| value.as_bytes());
    let generation = given(GENERATION_HEADER).unwrap_or_default();
    let parts = given(PROJECT_HEADER).into_iter().chain([target.as_bytes(), generation, body]);
    Vec::from_iter(parts).join(&b'\n')
}

struct Attempt {
    api: Arc<Api>,
    caller: Caller,
    seen: Seen,
    key: String,
    seal: Seal,
}

impl Attempt {
    async fn conclude(&self, response: Response) -> Result<Response> {
        let (head, mut body) = response.into_parts();
        let affordable = |bytes| self.api.reply_budgets.take(&self.caller.key.project_id, bytes);
        let reply = if let Some(Error { code, detail, .. }) = head.extensions.get() {
            let midway = matches!(
                code,
                Code::Interrupted | Code::GuestError | Code::GuestUnresponsive | Code::Internal
            );
            midway.then(|| Reply::Uncertain { detail: detail.clone() })
        } else if let Some(id) = head.extensions.get::<OperationId>() {
            Some(Reply::Operation { id: id.clone() })
        } else if body.size_hint().exact().is_some_and(affordable) {
            let json = axum::body::to_bytes(body, usize::MAX)
                .await
                .map_err(|error| Code::Internal.because(error))?;
            body = json.clone().into();
            Some(Reply::Json {
                status: head.status.as_u16(),
                body: String::from_utf8_lossy(&json).into_owned(),
            })
        } else {
            Some(Reply::TooLarge)
        };

        let recorded = match reply {
            Some(reply) => self.remember(reply).await,
            None => self.api.control.access.release_claim(&self.caller, &self.key).await,
        };
        if let Err(error) = recorded {
            // The claim stays open, so a repeat is refused rather than run.
            tracing::warn!(%error, "cannot record the end of a request with an idempotency key");
        }
        Ok(Response::from_parts(head, body))
    }

    async fn remember(&self, reply: Reply) -> warren_model::Result<()> {
        let plain = serde_json::to_vec(&Remembered {
            generation: self.seen.get(),
            step: self.seen.step(),
            reply,
        });
        let sealed = self.seal.close(plain.map_err(|error| Code::Internal.because(error))?)?;
        self.api.control.access.remember_reply(&self.caller, &self.key, &sealed).await
    }

    async fn replay(&self, sealed: Vec<u8>) -> Result<Response> {
        let spent = |what: &str| {
            Refusal(
                Code::IdempotencyKeyReused
                    .because(format!("the first request with this {HEADER} {what}")),
            )
        };
        let remembered =
            self.seal.open(sealed).and_then(|plain| serde_json::from_slice(&plain).ok());
        let Remembered { generation, step, reply } = remembered
            .ok_or_else(|| spent("has a reply that this API key cannot read; use a new one"))?;
        if let Some(generation) = generation {
            self.seen.set(generation);
        }
        match reply {
            Reply::Operation { id } => Ok(Progress::Begun(
                self.api.control.operations.get(&self.caller, &id, Duration::ZERO).await?,
            )
            .into_response()),
            Reply::Json { status, body } => {
                let status = StatusCode::from_u16(status).unwrap_or_default();
                let media_type = (!body.is_empty()).then_some([(CONTENT_TYPE, "application/json")]);
                let step = step.map(|n| [(STEP_HEADER, n)]);
                Ok((status, media_type, step, Body::from(body)).into_response())
            }
            Reply::TooLarge => Err(spent(
                "succeeded, but its reply was too large to keep; a command's output can still be attached to",
            )),
            Reply::Uncertain { detail } => Err(spent(&format!(
                "failed midway ({detail}); check whether it took effect, then use a new key"
            ))),
        }
    }
}
