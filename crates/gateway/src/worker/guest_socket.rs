//! The guest's end of a connection: metered, rate-limited, and reset unless it shuts down cleanly.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use crate::worker::rate_limit::Delay;
use crate::worker::sandbox::Sandbox;
use crate::worker::stream::Stream;

impl Stream {
    /// Wraps the guest's socket. Dropping it without a clean shutdown sends a reset, so that a
    /// truncated stream never looks complete.
    pub(crate) fn guest(
        socket: TcpStream,
        sandbox: Arc<Sandbox>,
        closing: CancellationToken,
    ) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        let (closing, (reading, writing)) = (Arc::new(closing), Default::default());
        Ok(Self::new(GuestSocket { socket, sandbox, closing, reading, writing }))
    }
}

struct GuestSocket {
    socket: TcpStream,
    sandbox: Arc<Sandbox>,
    closing: Arc<CancellationToken>,
    reading: Delay,
    writing: Delay,
}

impl AsyncRead for GuestSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (Self { socket, sandbox, closing, reading, .. }, room) = (&mut *self, buf.remaining());
        ready!(reading.poll_paid(cx));
        ready!(Pin::new(socket).poll_read(cx, buf))?;
        let count = room - buf.remaining();
        if count == 0 && room > 0 {
            sandbox.slots.note_half_closed(closing);
        }
        sandbox.reporter.sent(count);
        reading.incur(&sandbox.rate_limiter, count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for GuestSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { socket, sandbox, writing, .. } = &mut *self;
        ready!(writing.poll_paid(cx));
        let count = ready!(Pin::new(socket).poll_write(cx, buf))?;
        writing.incur(&sandbox.rate_limiter, count);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        sockopt::set_socket_linger(&self.socket, None)?;
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
