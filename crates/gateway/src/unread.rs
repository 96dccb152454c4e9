//! Tells an HTTP/1.1 client when its connection cannot take another request.
//!
//! Hyper closes a connection whose request's body is dropped unread, and does not say so. The
//! client would send its next request there, and lose it.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::CONNECTION;
use http::{HeaderValue, Request, Response, Version};
use hyper::body::{Body, Frame, Incoming, SizeHint};

/// Whether the rest of a request's body stands in the way of the next request.
pub struct Unread(Arc<AtomicBool>);

impl Unread {
    pub fn watch(request: Request<Incoming>) -> (Request<Watched>, Self) {
        let blocks = request.version() < Version::HTTP_2 && !request.body().is_end_stream();
        let unread = Arc::new(AtomicBool::new(blocks));
        (request.map(|body| Watched { body, unread: unread.clone() }), Self(unread))
    }

    /// Adds `Connection: close` if the body is unread. A 2xx response whose request is still being
    /// read is left alone, or curl would stop sending.
    pub fn announce<B>(self, mut response: Response<B>) -> Response<B> {
        let is_dropped = Arc::strong_count(&self.0) == 1;
        let closes = match response.status().as_u16() {
            ..200 => false,
            200..300 => is_dropped,
            300.. => true,
        };
        if closes && self.0.load(Relaxed) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}

/// A request's body, which tells its [`Unread`] when it has ended.
pub struct Watched {
    body: Incoming,
    unread: Arc<AtomicBool>,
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
            self.unread.store(false, Relaxed);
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
