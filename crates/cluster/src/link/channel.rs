//! One call: an HTTP/2 stream that carries length-prefixed JSON messages, and may then turn into a
//! plain stream of bytes.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use h2::client::ResponseFuture;
use h2::{Reason, RecvStream, SendStream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use warren_node_api::ByteStream;

const MESSAGE_BYTES: u32 = 32 << 20;
/// What a stream may have in flight. A reader that stalls holds up no other stream.
pub(super) const STREAM_WINDOW: u32 = 256 << 10;
/// The most concurrent streams on one connection.
pub(super) const STREAMS: u32 = 4096;
pub(super) const CONNECTION_WINDOW: u32 = STREAMS * STREAM_WINDOW;
pub(super) const FRAME_BYTES: u32 = 64 << 10;

/// Dropping it resets the stream.
pub struct Channel {
    outbound: SendStream<Bytes>,
    inbound: Inbound,
    unread: Bytes,
    /// Counts the stream against its connection.
    _slot: Option<Arc<()>>,
}

enum Inbound {
    Awaited(ResponseFuture),
    Open(RecvStream),
}

impl Channel {
    pub(super) fn calling(
        outbound: SendStream<Bytes>,
        response: ResponseFuture,
        slot: Arc<()>,
    ) -> Self {
        Self {
            outbound,
            inbound: Inbound::Awaited(response),
            unread: Bytes::new(),
            _slot: Some(slot),
        }
    }

    pub(super) fn answering(outbound: SendStream<Bytes>, request: RecvStream) -> Self {
        Self { outbound, inbound: Inbound::Open(request), unread: Bytes::new(), _slot: None }
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.outbound.send_data(encode(message)?, false).map_err(broken)
    }

    /// Ends this side of the stream too.
    pub fn send_last(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.outbound.send_data(encode(message)?, true).map_err(broken)
    }

    pub fn reply<T: Serialize>(mut self, reply: warren_model::Result<T>) -> io::Result<()> {
        self.send_last(&reply)
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let length = self.read_u32().await?;
        if length > MESSAGE_BYTES {
            return Err(too_long());
        }
        let mut json = vec![0; length as usize];
        self.read_exact(&mut json).await?;
        Ok(serde_json::from_slice(&json)?)
    }

    /// Sends each piece after its length, and then 0, or the error that ends the stream.
    pub async fn send_pieces(&mut self, mut pieces: ByteStream) -> io::Result<()> {
        while let Some(piece) = pieces.next().await {
            let piece = match piece {
                Ok(piece) => piece,
                Err(error) => return self.send(&warren_model::Result::<usize>::Err(error)),
            };
            for part in piece.chunks(STREAM_WINDOW as usize) {
                self.send(&warren_model::Result::<usize>::Ok(part.len()))?;
                self.write_all(part).await?;
            }
        }
        self.send(&warren_model::Result::<usize>::Ok(0))
    }

    /// The next of what [`Channel::send_pieces`] sends. `None` at its end.
    pub async fn receive_piece(&mut self) -> io::Result<warren_model::Result<Option<Bytes>>> {
        match self.receive::<warren_model::Result<u32>>().await? {
            Ok(length @ 1..=STREAM_WINDOW) => {
                let mut piece = vec![0; length as usize];
                self.read_exact(&mut piece).await.map(|_| Ok(Some(piece.into())))
            }
            Ok(0) => Ok(Ok(None)),
            Ok(_) => Err(too_long()),
            Err(error) => Ok(Err(error)),
        }
    }

    /// Resolves when the peer hangs up. The peer must have no more data to send.
    pub async fn closed(&mut self) {
        let _ = self.read_u8().await;
    }

    /// `None` at the end of the stream.
    fn poll_data(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Option<Bytes>>> {
        let stream = loop {
            match &mut self.inbound {
                Inbound::Open(stream) => break stream,
                Inbound::Awaited(response) => {
                    let response = ready!(response.poll_unpin(context)).map_err(broken)?;
                    if !response.status().is_success() {
                        return Poll::Ready(Err(io::Error::other(
                            "it speaks another version of the node API; upgrade the older end",
                        )));
                    }
                    self.inbound = Inbound::Open(response.into_body());
                }
            }
        };
        Poll::Ready(match ready!(stream.poll_data(context)) {
            // This is how a server says that it has finished, and wants no more of the request.
            Some(Err(error)) if error.is_reset() && error.reason() == Some(Reason::NO_ERROR) => {
                Ok(None)
            }
            Some(Ok(data)) => {
                let _ = stream.flow_control().release_capacity(data.len());
                Ok(Some(data))
            }
            ended => ended.transpose().map_err(broken),
        })
    }
}

impl AsyncRead for Channel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            let Some(data) = ready!(self.poll_data(context))? else { break };
            self.unread = data;
        }
        let count = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Channel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.outbound.reserve_capacity(data.len());
        while self.outbound.capacity() == 0 && !data.is_empty() {
            ready!(self.outbound.poll_capacity(context))
                .ok_or(io::ErrorKind::BrokenPipe)?
                .map_err(broken)?;
        }
        let count = self.outbound.capacity().min(data.len());
        self.outbound.send_data(Bytes::copy_from_slice(&data[..count]), false).map_err(broken)?;
        Poll::Ready(Ok(count))
    }

    /// The connection's task sends whatever has been written.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        // This fails only if the stream has ended already.
        let _ = self.outbound.send_data(Bytes::new(), true);
        Poll::Ready(Ok(()))
    }
}

fn encode(message: &impl Serialize) -> io::Result<Bytes> {
    let json = serde_json::to_vec(message)?;
    let length = u32::try_from(json.len()).ok().filter(|length| *length <= MESSAGE_BYTES);
    Ok([&length.ok_or_else(too_long)?.to_be_bytes()[..], &json].concat().into())
}

fn too_long() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a message is too long")
}

pub(super) fn broken(error: h2::Error) -> io::Error {
    io::Error::other(error)
}

pub(super) fn path() -> String {
    format!("/node-api/{}", warren_node_api::VERSION)
}
