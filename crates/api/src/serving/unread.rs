//! Tells an HTTP/1.1 client when its connection cannot take another request.
//!
//! Hyper closes a connection whose request was answered before its body had all been read, and does
//! not say so. The client would send its next request there, and lose it.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use axum::body::Bytes;
use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, Request, StatusCode, Version};
use axum::response::Response;
use hyper::body::{Body, Frame, Incoming, SizeHint};

/// Whether a request's body would stand in the way of the next request.
#[derive(Clone)]
pub(super) struct Unread(Arc<AtomicBool>);

impl Unread {
    pub(super) fn watch(request: Request<Incoming>) -> (Request<Watched>, Self) {
        let blocks = request.version() < Version::HTTP_2 && !request.body().is_end_stream();
        let unread = Self(Arc::new(blocks.into()));
        (request.map(|body| Watched { body, unread: unread.clone() }), unread)
    }

    pub(super) fn announce(self, mut response: Response) -> Response {
        if self.0.load(Relaxed) && response.status() != StatusCode::SWITCHING_PROTOCOLS {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}

pub(super) struct Watched {
    body: Incoming,
    unread: Unread,
}

impl Body for Watched {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if frame.is_none() || self.body.is_end_stream() {
            self.unread.0.store(false, Relaxed);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
