//! Carries bytes between the host and a port on the guest's loopback.
//!
//! Either side may finish sending and go on receiving. The relay ends when both have finished, or
//! when the host's connection breaks.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, TcpStream};
use std::ops::Range;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::net::sockopt;
use warren_files::connection::Connection;
use warren_files::failure::{Result, failure};
use warren_protocol::{FailureKind, Reply};

use crate::kernel;

/// Loopback answers at once, unless the server's backlog is full.
const CONNECT_LIMIT: Duration = Duration::from_secs(10);
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);

pub(crate) fn connect(host: &Connection, port: u16) -> Result<()> {
    let dial = |address: IpAddr| TcpStream::connect_timeout(&(address, port).into(), CONNECT_LIMIT);
    let server = dial(Ipv4Addr::LOCALHOST.into())
        .or_else(|_| dial(Ipv6Addr::LOCALHOST.into()))
        .map_err(|_| failure(FailureKind::PortClosed, format!("nothing answers on port {port}")))?;
    host.reply(&Reply::Ready)?;
    // The stream is no longer framed, so only a reset can signal a failure.
    if relay(&host.socket, &server).is_err() {
        host.cancel();
    }
    Ok(())
}

fn relay(host: &TcpStream, server: &TcpStream) -> io::Result<()> {
    // Only a keepalive probe can tell a closed connection from a half-closed one.
    sockopt::set_socket_keepalive(host, true)?;
    sockopt::set_tcp_keepidle(host, KEEPALIVE_IDLE)?;
    server.set_nodelay(true)?;
    host.set_nonblocking(true)?;
    server.set_nonblocking(true)?;

    let (mut inward, mut outward) = (Flow::new(host, server), Flow::new(server, host));
    while !(inward.finished && outward.finished) {
        // With no events asked for, this reports only a broken connection.
        let watch = (!outward.finished).then(|| PollFd::new(host, PollFlags::empty()));
        let watching = watch.is_some();
        let mut waits: Vec<_> =
            [watch, inward.wait(), outward.wait()].into_iter().flatten().collect();
        kernel::poll(&mut waits, None)?;
        if watching && !waits[0].revents().is_empty() {
            return Err(ErrorKind::ConnectionReset.into());
        }
        // A server may answer and close without reading all it was sent. Its answer still counts.
        if inward.advance().is_err() {
            inward.discarding = true;
        }
        outward.advance()?;
    }
    Ok(())
}

struct Flow<'a> {
    from: &'a TcpStream,
    to: &'a TcpStream,
    buffer: Vec<u8>,
    unsent: Range<usize>,
    discarding: bool,
    finished: bool,
}

impl<'a> Flow<'a> {
    fn new(from: &'a TcpStream, to: &'a TcpStream) -> Self {
        let buffer = vec![0; 32 << 10];
        Self { from, to, buffer, unsent: 0..0, discarding: false, finished: false }
    }

    fn wait(&self) -> Option<PollFd<'a>> {
        match (self.finished, self.unsent.is_empty()) {
            (true, _) => None,
            (false, true) => Some(PollFd::new(self.from, PollFlags::IN)),
            (false, false) => Some(PollFd::new(self.to, PollFlags::OUT)),
        }
    }

    fn advance(&mut self) -> io::Result<()> {
        match self.step() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            result => result,
        }
    }

    fn step(&mut self) -> io::Result<()> {
        if !self.finished && self.unsent.is_empty() {
            self.unsent = 0..self.from.read(&mut self.buffer)?;
            if self.unsent.is_empty() {
                self.finished = true;
                return self.to.shutdown(Shutdown::Write);
            }
        }
        if self.discarding {
            self.unsent = 0..0;
        } else if !self.unsent.is_empty() {
            self.unsent.start += self.to.write(&self.buffer[self.unsent.clone()])?;
        }
        Ok(())
    }
}
