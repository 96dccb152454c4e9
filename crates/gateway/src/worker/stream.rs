//! A byte stream that supports peeking.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// TCP keepalive frees the slot of a connection whose upstream vanished without closing.
const KEEPALIVE: Duration = Duration::from_secs(60);

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

pub(crate) struct Stream {
    peeked: BytesMut,
    io: Box<dyn Io>,
}

impl Stream {
    pub(crate) fn new(io: impl Io) -> Self {
        Self { peeked: BytesMut::new(), io: Box::new(io) }
    }

    /// `greeting` is what has been read from the socket already.
    pub(crate) fn upstream(socket: OwnedFd, greeting: &[u8]) -> io::Result<Self> {
        let socket = TcpStream::from_std(socket.into())?;
        socket.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
        Ok(Self { peeked: greeting.into(), io: Box::new(socket) })
    }

    pub(crate) fn peeked(&self) -> &[u8] {
        &self.peeked
    }

    /// Waits until something has been peeked at, or the stream has ended. Safe to cancel.
    pub(crate) async fn peek_some(&mut self) {
        if self.peeked.is_empty() {
            // The next read fails in the same way.
            let _ = self.peek_more().await;
        }
    }

    /// Appends to [`Stream::peeked`], or returns `false` at EOF. Safe to cancel.
    pub(crate) async fn peek_more(&mut self) -> io::Result<bool> {
        self.peeked.reserve(4096);
        Ok(self.io.read_buf(&mut self.peeked).await? > 0)
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.peeked.is_empty() {
            return Pin::new(&mut self.io).poll_read(cx, buf);
        }
        let count = self.peeked.len().min(buf.remaining());
        buf.put_slice(&self.peeked[..count]);
        self.peeked.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
