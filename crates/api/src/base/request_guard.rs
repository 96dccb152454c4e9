//! Ties a request to the key on whose authority it is served. When that key is deleted or expires,
//! the request ends, and so does the stream or WebSocket that it began.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::Extensions;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use warren_admission::{FairSemaphore, OPEN_REQUESTS, Permit};
use warren_control::{Control, Principal};
use warren_model::{Code, Error, ProjectId, Result};

use super::problem::Refusal;

/// In the extensions of each request that comes from a listener.
#[derive(Clone, Default)]
pub(crate) struct RequestGuard {
    revoked: Arc<CancellationToken>,
    tied: Arc<OnceLock<Tie>>,
}

struct Tie {
    project: ProjectId,
    bodies: FairSemaphore,
    _place: Permit,
}

impl RequestGuard {
    /// An in-process request, such as an MCP tool's, gets a guard that is never cancelled.
    pub(crate) fn of(extensions: &Extensions) -> Self {
        extensions.get().cloned().unwrap_or_default()
    }

    pub(crate) fn bind_to(&self, control: &Control, principal: &Principal) -> Result<()> {
        let _place = control.admission.requests.try_take(&principal.project).ok_or_else(|| {
            Code::TooManyRequests.because(format!(
                "the project has {OPEN_REQUESTS} requests and streams open; close some"
            ))
        })?;
        let (project, bodies) = (principal.project.clone(), control.admission.bodies.clone());
        self.tied.get_or_init(|| Tie { project, bodies, _place });
        control.access.end_with(principal, &self.revoked);
        Ok(())
    }

    /// Waits until the project may have this much more of request bodies in memory.
    pub(crate) async fn room_for(&self, bytes: u64) -> Option<Permit> {
        let Tie { project, bodies, .. } = self.tied.get()?;
        Some(bodies.take_many(project, bytes).await)
    }

    pub(crate) async fn revoked(&self) {
        self.revoked.cancelled().await;
    }

    pub(crate) async fn until_revoked<T>(self, work: impl Future<Output = T>) -> Option<T> {
        self.revoked.run_until_cancelled(work).await
    }
}

pub(crate) fn key_ended() -> Error {
    Code::Unauthenticated.because("the key behind this request has been deleted, or has expired")
}

pub(crate) async fn attach(mut request: Request, next: Next) -> Response {
    let request_guard = RequestGuard::default();
    request.extensions_mut().insert(request_guard.clone());
    match request_guard.clone().until_revoked(next.run(request)).await {
        Some(response) => response.map(|body| {
            let revoked = Box::pin((*request_guard.revoked).clone().cancelled_owned());
            Body::new(TiedBody { body, revoked, _request_guard: request_guard })
        }),
        None => Refusal(key_ended()).into_response(),
    }
}

struct TiedBody {
    body: Body,
    revoked: Pin<Box<WaitForCancellationFutureOwned>>,
    _request_guard: RequestGuard,
}

impl HttpBody for TiedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if self.revoked.as_mut().poll(context).is_ready() {
            return Poll::Ready(Some(Err(axum::Error::new(key_ended()))));
        }
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
