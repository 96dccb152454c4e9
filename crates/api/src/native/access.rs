//! Who is asking, and about which sandbox.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Request};
use axum::http::HeaderValue;
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::Response;
use parking_lot::Mutex;
use serde::Deserialize;
use warren_control::{Caller, Selected};
use warren_model::{Code, GENERATION_HEADER, STEP_HEADER};
use warren_node_api::{Guest, LastStep, Waking};

use super::state::{Api, Shared};
use crate::base::extract::{Path, number_header};
use crate::base::permissions;
use crate::base::problem::{Refusal, Result};
use crate::base::tokens::bearer;

pub(super) async fn authenticate(api: Shared, request: Request, next: Next) -> Result<Response> {
    let missing =
        || Code::Unauthenticated.because("send an API key, as `Authorization: Bearer KEY`");
    let caller =
        api.control.access.authenticate(bearer(request.headers()).ok_or_else(missing)?).await?;
    Ok(permissions::serve_for(&api.control, caller, request, next).await)
}

/// What a request has seen of its sandbox, for the reply's headers.
#[derive(Clone, Default)]
pub(super) struct Seen(Arc<Mutex<(Option<u32>, LastStep)>>);

impl Seen {
    /// The last generation that the sandbox was seen at.
    pub(super) fn get(&self) -> Option<u32> {
        self.0.lock().0
    }

    pub(super) fn set(&self, generation: u32) {
        self.0.lock().0 = Some(generation);
    }

    pub(super) fn step(&self) -> Option<u64> {
        self.0.lock().1.get()
    }
}

/// Puts the generation on every reply about a sandbox, and the step on the reply to one. Refusals
/// get them too.
pub(super) async fn report_seen(mut request: Request, next: Next) -> Response {
    let seen = Seen::default();
    request.extensions_mut().insert(seen.clone());
    let mut response = next.run(request).await;
    for (name, value) in
        [(GENERATION_HEADER, seen.get().map(u64::from)), (STEP_HEADER, seen.step())]
    {
        if let Some(value) = value {
            response.headers_mut().entry(name).or_insert(HeaderValue::from(value));
        }
    }
    response
}

/// The sandbox that the path names. The caller may use it, and it is at the demanded generation.
pub(super) struct Subject {
    pub selected: Selected,
    api: Arc<Api>,
    seen: Seen,
}

impl Subject {
    /// Wakes the sandbox if need be.
    pub(super) async fn guest(&self) -> Result<Guest> {
        self.enter(Waking::Allowed).await
    }

    pub(super) async fn enter(&self, waking: Waking) -> Result<Guest> {
        let guest = self.api.control.sandboxes.guest(&self.selected, waking).await?;
        *self.seen.0.lock() = (Some(guest.generation()), guest.last_step());
        Ok(guest)
    }
}

impl FromRequestParts<Arc<Api>> for Subject {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Named {
            sandbox: String,
        }
        let Path(Named { sandbox }) = Path::from_request_parts(parts, api).await?;
        let demanded = number_header(&parts.headers, "Warren-Generation")?;
        let (Some(caller), Some(seen)) =
            (parts.extensions.get::<Caller>(), parts.extensions.get::<Seen>())
        else {
            return Err(Code::Internal.because("a sandbox's route lacks its layers").into());
        };

        let selected = api.control.sandboxes.select(caller, &sandbox, demanded).await;
        match &selected {
            Ok(selected) => seen.set(selected.generation()),
            Err(error) if error.code == Code::GenerationMismatch => {
                seen.set(api.control.sandboxes.select(caller, &sandbox, None).await?.generation());
            }
            Err(_) => {}
        }
        Ok(Self { selected: selected?, api: api.clone(), seen: seen.clone() })
    }
}
