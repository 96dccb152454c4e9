//! A client's socket, which closes without destroying the last reply.
//!
//! Closing a socket with unread input resets it, and the client, still sending the upload that we
//! have just refused, would see a broken pipe in place of the reason. So shutting down goes on
//! reading for a while (RFC 9112, section 9.6).

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

const LINGER_TIME: Duration = Duration::from_secs(30);
/// TCP keepalive probes find a client that vanished during a long, silent request, and keep NATs
/// from forgetting one that did not.
const PROBE_AFTER: Duration = Duration::from_secs(60);

pub(super) struct Socket {
    stream: TcpStream,
    stop: CancellationToken,
    /// Set once our side is shut down. It resolves when the linger time is over.
    lingering: Option<BoxFuture<'static, Option<()>>>,
    /// Kept here so that an upgraded connection still counts against the limit.
    _place: OwnedSemaphorePermit,
}

impl Socket {
    pub(super) fn new(
        stream: TcpStream,
        place: OwnedSemaphorePermit,
        stop: CancellationToken,
    ) -> Self {
        // These fail only on a socket that is already dead, which the first read reports.
        let _ = stream.set_nodelay(true);
        let _ = sockopt::set_socket_keepalive(&stream, true);
        let _ = sockopt::set_tcp_keepidle(&stream, PROBE_AFTER);
        Self { stream, stop, lingering: None, _place: place }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, data)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { stream, stop, lingering, .. } = self.get_mut();
        if lingering.is_none() {
            ready!(Pin::new(&mut *stream).poll_shutdown(cx))?;
        }
        let lingering = lingering.get_or_insert_with(|| {
            stop.clone().run_until_cancelled_owned(tokio::time::sleep(LINGER_TIME)).fuse().boxed()
        });
        let mut scratch = [MaybeUninit::uninit(); 32 << 10];
        while lingering.poll_unpin(cx).is_pending() {
            let mut unwanted = ReadBuf::uninit(&mut scratch);
            let read = ready!(Pin::new(&mut *stream).poll_read(cx, &mut unwanted));
            if read.is_err() || unwanted.filled().is_empty() {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}
