//! An upstream's response on its way to the guest. A body that is cut off, or that cannot be
//! scrubbed, ends in an error, which the guest sees as a reset connection or stream.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::{
    ACCEPT_RANGES, CONTENT_ENCODING, CONTENT_TYPE, SEC_WEBSOCKET_EXTENSIONS, UPGRADE,
};
use http::response::Parts;
use http::{HeaderMap, StatusCode};
use hyper::body::{Body, Frame, Incoming};
use hyper::ext::ReasonPhrase;

use super::request::{is_chunked, lists, mark_websocket, remove_hop_by_hop};
use crate::verdict::Kind;
use crate::verdict::{Reason, Verdict};
use crate::worker::admitted::Connection;
use crate::worker::scrub::{BodyScrubber, Needles, unscrubbable};

fn failed(why: impl std::fmt::Display) -> Verdict {
    Verdict::new(Reason::UpstreamFailed, why)
}

/// What to do with a response in which a secret might not be recognised.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Strictness {
    Refuse,
    /// For AWS, whose clients need ranges, objects as they were stored, and each event at once. It
    /// echoes a request only in an error, which is still refused if it cannot be scrubbed.
    PassSuccess,
}

/// Rewrites `head` for forwarding, and returns the scrubber that its body needs.
pub(super) fn rebuild(
    head: &mut Parts,
    asked_for_websocket: bool,
    needles: Option<&Arc<Needles>>,
    strictness: Strictness,
) -> Result<Option<BodyScrubber>, Verdict> {
    let headers = &mut head.headers;
    let is_upgrade = head.status == StatusCode::SWITCHING_PROTOCOLS;
    if is_upgrade && !(asked_for_websocket && lists(headers, UPGRADE, "websocket")) {
        return Err(failed("it switched to a protocol that was not asked for"));
    }
    is_chunked(headers).map_err(failed)?;

    let mut scrubber = None;
    if let Some(needles) = needles {
        let passes = strictness == Strictness::PassSuccess && head.status.is_success();
        if head.status == StatusCode::PARTIAL_CONTENT && !passes {
            return Err(unscrubbable("it is partial"));
        }
        if headers.contains_key(SEC_WEBSOCKET_EXTENSIONS) {
            return Err(unscrubbable("it uses a WebSocket extension"));
        }
        let is_opaque = headers.contains_key(CONTENT_ENCODING)
            || lists(headers, CONTENT_TYPE, "application/vnd.amazon.eventstream");
        if !(passes && is_opaque) {
            scrubber = Some(BodyScrubber::new(needles.clone(), headers)?);
        }
        if !passes {
            headers.remove(ACCEPT_RANGES);
        }
        needles.scrub_headers(headers);
        head.extensions.remove::<ReasonPhrase>();
    }
    remove_hop_by_hop(headers);
    if is_upgrade {
        mark_websocket(headers);
    }
    // An HTTP/1.0 response cannot be chunked, so a truncated body would look complete.
    head.version = http::Version::HTTP_11;
    Ok(scrubber)
}

pub(super) struct Forwarded {
    connection: Arc<Connection>,
    /// `None` once the upstream's body has ended.
    upstream: Option<Incoming>,
    scrubber: Option<BodyScrubber>,
    unscrubbed: Bytes,
    /// Held until all the data has been forwarded.
    trailers: Option<HeaderMap>,
}

impl Forwarded {
    pub(super) fn new(
        connection: Arc<Connection>,
        body: Incoming,
        scrubber: Option<BodyScrubber>,
    ) -> Self {
        let upstream = Some(body).filter(|body| !body.is_end_stream());
        Self { connection, upstream, scrubber, unscrubbed: Bytes::new(), trailers: None }
    }

    /// Takes one step, which may yield no bytes. `None` is the end of the data.
    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Verdict>> {
        if let Some(scrubber) = self.scrubber.as_mut().filter(|_| !self.unscrubbed.is_empty()) {
            // Decompression does no I/O, so nothing else would make this task yield.
            ready!(tokio::task::coop::poll_proceed(cx)).made_progress();
            return Poll::Ready(Ok(Some(scrubber.step(&mut self.unscrubbed)?.into())));
        }
        let Some(upstream) = &mut self.upstream else { return Poll::Ready(Ok(None)) };
        let frame = ready!(Pin::new(upstream).poll_frame(cx)).transpose();
        let frame = frame.map_err(|_| failed("the response was cut off"))?;
        let data = match (frame.map(Frame::into_data), &mut self.scrubber) {
            (Some(Ok(data)), None) => data,
            (Some(Ok(data)), Some(_)) => std::mem::replace(&mut self.unscrubbed, data),
            (end, scrubber) => {
                self.upstream = None;
                self.trailers = end.and_then(|frame| frame.err()?.into_trailers().ok());
                let Some(scrubber) = scrubber else { return Poll::Ready(Ok(None)) };
                self.trailers.iter_mut().for_each(|trailers| scrubber.scrub_trailers(trailers));
                scrubber.finish()?.into()
            }
        };
        Poll::Ready(Ok(Some(data)))
    }
}

impl Body for Forwarded {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        loop {
            return Poll::Ready(match ready!(self.poll_data(cx)) {
                Ok(Some(data)) if data.is_empty() => continue,
                Ok(Some(data)) => Some(Ok(Frame::data(data))),
                Ok(None) => self.trailers.take().map(|trailers| Ok(Frame::trailers(trailers))),
                Err(verdict) => {
                    self.connection.record(Kind::Request, &verdict);
                    Some(Err(io::Error::other(verdict.to_string())))
                }
            });
        }
    }

    /// A gRPC trailers-only response must end the stream with its headers.
    fn is_end_stream(&self) -> bool {
        self.upstream.is_none() && self.trailers.is_none()
    }
}
