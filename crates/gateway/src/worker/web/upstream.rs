//! The upstream half of a guest's HTTP connection, dialled again if the server closes it.
//! A request is sent a second time only if none of it was written the first.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper_util::rt::TokioIo;
use tokio::sync::Mutex;

use super::body::Outgoing;
use super::request::Scheme;
use crate::limits::{self, SEND_BUFFER_BYTES};
use crate::verdict::{Reason, Verdict};
use crate::worker::admitted::Connection;
use crate::worker::opening::Version;
use crate::worker::stream::Stream;
use crate::worker::tasks::{Executor, spawn_until};

/// HTTP/2 flow-control windows: how far a server may run ahead of a slow guest.
const STREAM_WINDOW: u32 = 512 * 1024;
const CONNECTION_WINDOW: u32 = 4 * STREAM_WINDOW;

pub(super) struct Upstream {
    connection: Arc<Connection>,
    scheme: Scheme,
    version: Version,
    /// `None` until it is first dialled.
    sender: Mutex<Option<Sender>>,
}

enum Sender {
    Http1(http1::SendRequest<Outgoing>),
    Http2(http2::SendRequest<Outgoing>),
}

/// hyper's own text names the kind of failure, and quotes nothing that the server sent.
fn failed(error: hyper::Error) -> Verdict {
    Verdict::new(Reason::UpstreamFailed, error)
}

impl Upstream {
    pub(super) async fn new(
        connection: Arc<Connection>,
        scheme: Scheme,
        version: Version,
        stream: Option<Stream>,
    ) -> Result<Self, Verdict> {
        let handshake = stream.map(|stream| Sender::handshake(&connection, version, stream));
        let sender = OptionFuture::from(handshake).await.transpose().map_err(failed)?.into();
        Ok(Self { connection, scheme, version, sender })
    }

    pub(super) async fn send(
        &self,
        request: Request<Outgoing>,
    ) -> Result<Response<Incoming>, Verdict> {
        let mut error = match self.try_send(request).await? {
            Ok(response) => return Ok(response),
            Err(error) => error,
        };
        match error.take_message() {
            Some(unsent) => {
                self.try_send(unsent).await?.map_err(|error| failed(error.into_error()))
            }
            None => Err(failed(error.into_error())),
        }
    }

    async fn try_send(
        &self,
        request: Request<Outgoing>,
    ) -> Result<Result<Response<Incoming>, TrySendError<Request<Outgoing>>>, Verdict> {
        let mut sender = self.sender.lock().await;
        let is_open =
            matches!(OptionFuture::from(sender.as_mut().map(Sender::ready)).await, Some(Ok(())));
        let open = match sender.take() {
            Some(open) if is_open => open,
            _ => self.redial().await?,
        };
        Ok(match sender.insert(open) {
            Sender::Http1(sender) => sender.try_send_request(request).await,
            Sender::Http2(shared) => {
                let response = shared.try_send_request(request);
                drop(sender);
                response.await
            }
        })
    }

    async fn redial(&self) -> Result<Sender, Verdict> {
        let Connection { sandbox, target, .. } = &*self.connection;
        let (mut stream, _) = self.connection.dial().await?;
        if self.scheme == Scheme::Https {
            (stream, _) =
                sandbox.tls.connect(stream, &target.host, vec![self.version.alpn()]).await?;
        }
        let mut sender =
            Sender::handshake(&self.connection, self.version, stream).await.map_err(failed)?;
        sender.ready().await.map_err(failed)?;
        Ok(sender)
    }
}

impl Sender {
    async fn handshake(
        connection: &Connection,
        version: Version,
        stream: Stream,
    ) -> hyper::Result<Self> {
        let (closing, io) = (&connection.closing, TokioIo::new(stream));
        match version {
            Version::Http1 => {
                let (sender, driver) = http1::Builder::new()
                    .max_buf_size(limits::HEAD_BYTES)
                    .preserve_header_case(true)
                    .handshake(io)
                    .await?;
                spawn_until(closing, driver.with_upgrades());
                Ok(Self::Http1(sender))
            }
            Version::Http2 => {
                let (sender, driver) = http2::Builder::new(Executor(closing.clone()))
                    .initial_stream_window_size(STREAM_WINDOW)
                    .initial_connection_window_size(CONNECTION_WINDOW)
                    .max_header_list_size(limits::HEAD_BYTES as u32)
                    .max_send_buf_size(SEND_BUFFER_BYTES)
                    .handshake(io)
                    .await?;
                spawn_until(closing, driver);
                Ok(Self::Http2(sender))
            }
        }
    }

    async fn ready(&mut self) -> hyper::Result<()> {
        match self {
            Self::Http1(sender) => sender.ready().await,
            Self::Http2(sender) => sender.ready().await,
        }
    }
}
