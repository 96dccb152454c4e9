//! One exchange with the host, in frames.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use warren_protocol::frame::{HEADER_BYTES, Header, Kind, MAX_DATA_BYTES, MAX_REQUEST_BYTES};
use warren_protocol::{Failure, FailureKind, Reply, Request};

use crate::failure::{Context, Result, failure};
use crate::kernel;

/// How often a blocked request thread checks whether the host has disconnected.
pub const PEER_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The read timeout until a request has arrived, and after it has failed. Streams have no timeout.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);
/// The size of a batch of frames, and of I/O buffers.
pub const BATCH_BYTES: usize = 64 << 10;

pub struct Connection {
    pub socket: TcpStream,
    cancelled: AtomicBool,
}

impl Connection {
    pub fn new(socket: TcpStream) -> Self {
        Self { socket, cancelled: AtomicBool::new(false) }
    }

    pub fn request(&self) -> Result<Request> {
        let receive = || -> io::Result<Vec<u8>> {
            self.socket.set_read_timeout(Some(SILENCE_LIMIT))?;
            let mut body = vec![0; self.header(Kind::Message, MAX_REQUEST_BYTES)?];
            (&self.socket).read_exact(&mut body)?;
            self.socket.set_read_timeout(None)?;
            self.check_cancelled()?;
            Ok(body)
        };
        serde_json::from_slice(&receive().context("the request")?).map_err(|error| {
            let kind =
                if error.is_data() { FailureKind::Unsupported } else { FailureKind::Invalid };
            failure(kind, format_args!("the agent does not understand the request: {error}"))
        })
    }

    fn header(&self, kind: Kind, limit: usize) -> io::Result<usize> {
        let mut bytes = [0; HEADER_BYTES];
        (&self.socket).read_exact(&mut bytes)?;
        let header = Header::decode(bytes, limit)?;
        if header.kind != kind {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "a frame of the wrong kind"));
        }
        Ok(header.length)
    }

    pub fn reply(&self, reply: &Reply) -> Result<()> {
        self.batch().finish(reply)
    }

    pub fn batch(&self) -> Batch<'_> {
        Batch { socket: &self.socket, bytes: Vec::new() }
    }

    /// Sends `Ready`, and returns a reader of the data frames that the host then sends.
    pub fn receive(&self) -> Result<Incoming<'_>> {
        self.reply(&Reply::Ready)?;
        Ok(Incoming { connection: self, left_in_frame: 0, complete: false })
    }

    /// Closing with unread data would reset the connection and could lose the reply, so this
    /// discards whatever the host still sends.
    pub fn fail(&self, failure: Failure) {
        if self.reply(&Reply::Failed(failure)).is_ok() {
            let _ = self.socket.shutdown(Shutdown::Write);
            let _ = self.socket.set_read_timeout(Some(SILENCE_LIMIT));
            let _ = io::copy(&mut &self.socket, &mut io::sink());
        }
    }

    /// Makes all current and future I/O on the connection fail.
    pub fn cancel(&self) {
        self.cancelled.store(true, SeqCst);
        let _ = rustix::net::sockopt::set_socket_linger(&self.socket, Some(Duration::ZERO));
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    pub fn check_cancelled(&self) -> io::Result<()> {
        if self.cancelled.load(SeqCst) {
            Err(io::ErrorKind::ConnectionAborted.into())
        } else {
            Ok(())
        }
    }

    /// Fails once the host has closed its side.
    pub fn check_peer(&self) -> Result<()> {
        let mut socket = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        if kernel::poll(&mut socket, Some(Duration::ZERO)).context("the host")? {
            return Err(failure(FailureKind::Other, "the host closed the connection"));
        }
        Ok(())
    }
}

/// Buffers frames to send them in few writes. Its `Write` implementation emits data frames.
pub struct Batch<'a> {
    socket: &'a TcpStream,
    bytes: Vec<u8>,
}

impl Batch<'_> {
    /// Queues a message frame. Never blocks.
    pub fn message(&mut self, reply: &Reply) -> Result<()> {
        self.frame(Kind::Message, &serde_json::to_vec(reply).context("a reply")?);
        Ok(())
    }

    /// Queues a data frame. Never blocks.
    pub fn data(&mut self, bytes: &[u8]) {
        self.frame(Kind::Data, bytes);
    }

    fn frame(&mut self, kind: Kind, body: &[u8]) {
        self.bytes.extend(Header { kind, length: body.len() }.encode());
        self.bytes.extend_from_slice(body);
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() >= BATCH_BYTES
    }

    /// Queues one of many replies, and sends the batch if it is full.
    pub fn push(&mut self, reply: &Reply) -> Result<()> {
        self.message(reply)?;
        if self.is_full() { self.send() } else { Ok(()) }
    }

    pub fn send(&mut self) -> Result<()> {
        self.flush().context("the host")
    }

    pub fn finish(mut self, last: &Reply) -> Result<()> {
        self.message(last)?;
        self.send()
    }

    pub fn finish_run(mut self) -> Result<()> {
        self.data(&[]);
        self.send()
    }
}

impl Write for Batch<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = bytes.len().min(MAX_DATA_BYTES);
        if length > 0 {
            self.data(&bytes[..length]);
        }
        if self.is_full() {
            self.flush()?;
        }
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.socket.write_all(&self.bytes)?;
        self.bytes.clear();
        Ok(())
    }
}

/// Reads a sequence of data frames. Only the empty frame is EOF; a truncated sequence is an error.
pub struct Incoming<'a> {
    connection: &'a Connection,
    left_in_frame: usize,
    complete: bool,
}

impl Read for Incoming<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left_in_frame == 0 && !self.complete {
            self.left_in_frame = self.connection.header(Kind::Data, MAX_DATA_BYTES)?;
            self.complete = self.left_in_frame == 0;
        }
        // A socket that was shut down still returns the bytes that it had already received.
        self.connection.check_cancelled()?;
        let wanted = buffer.len().min(self.left_in_frame);
        if wanted == 0 {
            return Ok(0);
        }
        let length = (&self.connection.socket).read(&mut buffer[..wanted])?;
        self.left_in_frame -= length;
        if length == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(length) }
    }
}
