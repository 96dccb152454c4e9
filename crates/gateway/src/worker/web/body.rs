//! A request's body on its way out. Its start, or all of it, may have been read to be checked.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, SizeHint};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use crate::limits;
use crate::unread::Watched;
use crate::verdict::{Reason, Verdict};
use crate::worker::opening::Version;
use crate::worker::sandbox::Sandbox;

/// How long a refusal waits for the rest of its request.
const REFUSAL_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Outgoing {
    read: Vec<u8>,
    /// `None` once it has ended.
    rest: Option<Watched>,
    room: Option<OwnedSemaphorePermit>,
}

/// Keeps the sandbox's room taken until hyper has written the bytes.
struct Reserved {
    bytes: Vec<u8>,
    _room: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Reserved {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

fn cut_off() -> Verdict {
    Verdict::new(Reason::UnsupportedRequest, "the request's body was cut off")
}

impl Outgoing {
    pub(super) fn new(body: Watched) -> Self {
        Self { read: Vec::new(), rest: Some(body).filter(|it| !it.is_end_stream()), room: None }
    }

    pub(super) fn read(&self) -> &[u8] {
        &self.read
    }

    /// Reads until `is_enough`, or to the end. Returns whether it was enough.
    pub(super) async fn read_until(
        &mut self,
        sandbox: &Sandbox,
        most_bytes: usize,
        mut is_enough: impl FnMut(&[u8]) -> Result<bool, Verdict>,
    ) -> Result<bool, Verdict> {
        self.reserve(sandbox, most_bytes).await?;
        while !is_enough(&self.read)? {
            if self.read.len() > most_bytes {
                let detail = format!(
                    "the gateway must read this body, and it is over {} MiB",
                    most_bytes >> 20
                );
                return Err(Verdict::new(Reason::UnsupportedRequest, detail));
            }
            let Some(data) = self.next_data().await? else { return Ok(false) };
            self.read.extend_from_slice(&data);
        }
        Ok(true)
    }

    /// Reads the start of a request that waits, however slowly it comes. It may be cancelled.
    pub(super) async fn read_ahead(&mut self, sandbox: &Sandbox) -> Result<(), Verdict> {
        self.reserve(sandbox, limits::HELD_BODY_BYTES).await?;
        while self.read.len() < limits::HELD_BODY_BYTES
            && let Some(data) = self.await_data().await?
        {
            self.read.extend_from_slice(&data);
        }
        Ok(())
    }

    /// All at once, and holding none meanwhile, or two requests could each wait for the other's room.
    async fn reserve(&mut self, sandbox: &Sandbox, most_bytes: usize) -> Result<(), Verdict> {
        let bytes =
            self.size_hint().upper().map_or(most_bytes, |length| most_bytes.min(length as usize));
        if self.rest.is_some() && self.room.as_ref().is_none_or(|room| room.num_permits() < bytes) {
            self.room = None;
            self.room = Some(sandbox.reserve(bytes).await?);
        }
        Ok(())
    }

    /// Some clients read no reply until they have sent everything.
    pub(super) async fn discard(mut self) {
        (self.read, self.room) = (Vec::new(), None);
        while let Ok(Some(_)) = self.next_data().await {}
    }

    /// Call it before a refusal. HTTP/2 resets a stream whose body is dropped unread, and curl then
    /// reports that reset in place of the reply.
    pub(super) async fn let_end(self, version: Version) {
        if version == Version::Http2 {
            let _ = timeout(REFUSAL_WAIT, self.discard()).await;
        }
    }

    async fn next_data(&mut self) -> Result<Option<Bytes>, Verdict> {
        timeout(limits::BODY_TIME, self.await_data()).await.map_err(|_| cut_off())?
    }

    async fn await_data(&mut self) -> Result<Option<Bytes>, Verdict> {
        let Some(rest) = &mut self.rest else { return Ok(None) };
        let frame = rest.frame().await.transpose().map_err(|_| cut_off())?;
        let data = frame.and_then(|it| it.into_data().ok());
        self.rest.take_if(|_| data.is_none());
        Ok(data)
    }
}

impl Body for Outgoing {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if !self.read.is_empty() {
            let read = Reserved { bytes: std::mem::take(&mut self.read), _room: self.room.take() };
            return Poll::Ready(Some(Ok(Frame::data(Bytes::from_owner(read)))));
        }
        self.rest.as_mut().map_or(Poll::Ready(None), |rest| Pin::new(rest).poll_frame(cx))
    }

    fn is_end_stream(&self) -> bool {
        self.read.is_empty() && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact());
        rest.map_or_else(SizeHint::new, |rest| SizeHint::with_exact(rest + self.read.len() as u64))
    }
}
