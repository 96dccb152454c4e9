//! Connections to the guest's own ports.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse, FusedFuture};
use tokio::io::{AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::sync::OwnedSemaphorePermit;
use warren_model::Result;
use warren_protocol::Request;

use super::Guest;
use crate::{ConnectionPurpose, Stream};

/// A TCP connection into the guest. It keeps the sandbox from being idle, and fails once the
/// sandbox is paused, rolled back or lost.
pub struct Tunnel {
    stream: BufReader<Box<dyn Stream>>,
    /// One interruption signal for each direction, since two tasks may be waiting.
    reading: Alarm,
    writing: Alarm,
    guest: Guest,
    _permit: OwnedSemaphorePermit,
}

struct Alarm(Fuse<BoxFuture<'static, ()>>);

impl Alarm {
    fn check(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        if self.0.is_terminated() || self.0.poll_unpin(context).is_ready() {
            return Err(io::Error::new(
                io::ErrorKind::ConnectionAborted,
                "the sandbox was paused, rolled back or ended",
            ));
        }
        Ok(())
    }
}

impl Guest {
    /// Connects to a TCP port on the guest's loopback.
    pub async fn connect(&self, port: u16) -> Result<Tunnel> {
        let _permit = self.endpoint.admit_tunnel()?;
        let mut exchange = self
            .endpoint
            .agent
            .ask_on(ConnectionPurpose::Tunnel, &Request::Connect { port })
            .await?;
        exchange.ready().await?;
        let alarm = || Alarm(self.endpoint.agent.clone().interrupted().boxed().fuse());
        Ok(Tunnel {
            stream: exchange.into_stream(),
            reading: alarm(),
            writing: alarm(),
            guest: self.clone(),
            _permit,
        })
    }
}

impl Tunnel {
    /// Resolves when the tunnel is interrupted, for a holder that is neither reading nor writing.
    pub fn interrupted(&self) -> impl Future<Output = ()> + use<> {
        self.guest.endpoint.agent.clone().interrupted()
    }
}

impl AsyncRead for Tunnel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.reading.check(context)?;
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.writing.check(context)?;
        Pin::new(&mut self.stream).poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
