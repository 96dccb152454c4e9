//! The host's end of the agent protocol.

use std::any::Any;
use std::fmt::Display;
use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::watch;
use warren_model::{Code, Error, Interruption, Result, Subtype};
use warren_protocol::frame::{self, Header, Kind};
use warren_protocol::{Failure, FailureKind, Reply, Request, Status};

use crate::trace::{Span, Trace, variant_name};

/// The timeout for one frame. It must outlast a checkpoint's stall on a busy host under emulation.
pub(super) const TIMEOUT: Duration = Duration::from_secs(120);
/// A healthy agent gives its status in milliseconds, whatever the workload does.
const STATUS_TIMEOUT: Duration = Duration::from_secs(15);
const FREE_RANGES: usize = 100_000;
/// How much of a message from the guest is quoted in an error.
const QUOTED_CHARS: usize = 5000;

pub trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

/// What a connection to the agent is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ConnectionPurpose {
    Read,
    Change,
    /// A change that starts a command. It also consumes the sandbox's pending crash notice.
    Command,
    /// A change that starts a process outside any step.
    Service,
    Tunnel,
}

/// Opens connections to one VM's agent. A failure that is not the guest's fault wraps an [`Error`]
/// that explains it.
#[async_trait]
pub trait AgentConnector: Send + Sync {
    async fn connect(&self, purpose: ConnectionPurpose) -> io::Result<Box<dyn Stream>>;
    fn counters(&self) -> Counters;
}

/// A VM's CPU time and traffic since its launch, measured on the host.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    pub cpu: Duration,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

#[derive(Clone)]
pub struct Agent {
    connector: Arc<dyn AgentConnector>,
    interruption: watch::Sender<Option<Interruption>>,
    cause: Arc<OnceLock<Error>>,
}

impl Agent {
    pub fn new(connector: Arc<dyn AgentConnector>) -> Self {
        Self { connector, interruption: watch::Sender::new(None), cause: Arc::default() }
    }

    /// Another handle to the same agent, which is interrupted separately.
    pub fn fresh(&self) -> Self {
        Self::new(self.connector.clone())
    }

    /// Fails every current and future exchange on this handle and its clones. A dead VM closes no
    /// connections, so they would otherwise hang.
    pub fn interrupt(&self, reason: Interruption) {
        self.interruption.send_replace(Some(reason));
    }

    /// Interrupts as for a lost VM, and makes the exchanges fail with `cause`.
    pub fn interrupt_with(&self, cause: Error) {
        self.cause.get_or_init(|| cause);
        self.interrupt(Interruption::Lost);
    }

    pub(super) fn cause(&self) -> Option<Error> {
        self.cause.get().cloned()
    }

    pub(super) fn interruption(&self) -> Option<Interruption> {
        *self.interruption.borrow()
    }

    pub(super) async fn interrupted(self) {
        // This fails only once the sender is gone, and `self` has one.
        let _ = self.interruption.subscribe().wait_for(Option::is_some).await;
    }

    pub fn counters(&self) -> Counters {
        self.connector.counters()
    }

    pub async fn status(&self) -> Result<Status> {
        let asking = async { self.ask(&Request::Status).await?.reply().await };
        match tokio::time::timeout(STATUS_TIMEOUT, asking)
            .await
            .map_err(|_| silent(STATUS_TIMEOUT))??
        {
            Reply::Status(status) => Ok(status),
            _ => Err(unexpected_reply()),
        }
    }

    /// Returns the free ranges of the guest's disk, and a guard. The guest does not write to those
    /// ranges until the guard is dropped.
    pub async fn free_space(&self) -> Result<(Vec<Range<u64>>, impl Any + Send + use<>)> {
        let (mut exchange, mut free) = (self.ask(&Request::Trim).await?, Vec::new());
        while free.len() < FREE_RANGES {
            match exchange.reply().await? {
                Reply::Free(range) => free.push(range),
                Reply::Done => break,
                _ => return Err(unexpected_reply()),
            }
        }
        Ok((free, exchange))
    }

    /// Sends a request whose only reply is `Done`.
    pub async fn tell(&self, request: &Request) -> Result<()> {
        self.ask(request).await?.done().await
    }

    /// Opens a connection ahead of a request that must be quick. The agent keeps it for 30 s.
    pub async fn open_ahead(&self) -> Result<OpenConnection> {
        Ok(OpenConnection(self.open(ConnectionPurpose::Read).await?))
    }

    pub(super) async fn ask(&self, request: &Request) -> Result<Exchange> {
        self.ask_on(ConnectionPurpose::Read, request).await
    }

    pub(super) async fn connect(&self, purpose: ConnectionPurpose) -> Result<Box<dyn Stream>> {
        self.bounded(Some(TIMEOUT), self.connector.connect(purpose)).await
    }

    pub(super) async fn ask_on(
        &self,
        purpose: ConnectionPurpose,
        request: &Request,
    ) -> Result<Exchange> {
        self.open(purpose).await?.begin(request).await
    }

    async fn open(&self, purpose: ConnectionPurpose) -> Result<Exchange> {
        let stream = BufReader::new(self.connect(purpose).await?);
        Ok(Exchange { stream, agent: self.clone(), time_limit: Some(TIMEOUT), span: None })
    }

    async fn bounded<T>(
        &self,
        time_limit: Option<Duration>,
        step: impl Future<Output = io::Result<T>>,
    ) -> Result<T> {
        let time_limit = time_limit.unwrap_or(Duration::MAX);
        let outcome = self.unless_interrupted(tokio::time::timeout(time_limit, step)).await?;
        outcome.map_err(|_| silent(time_limit))?.map_err(broken)
    }

    pub(super) async fn unless_interrupted<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let mut interruption = self.interruption.subscribe();
        tokio::select! {
            biased;
            _ = interruption.wait_for(Option::is_some) => {}
            outcome = work => return Ok(outcome),
        }
        self.cause().map_or(Ok(()), Err)?;
        Err(Code::Interrupted.because(match self.interruption() {
            Some(Interruption::Paused) => "the sandbox was paused during the request",
            Some(Interruption::RolledBack) => "the sandbox was rolled back during the request",
            Some(Interruption::Deleted) => "the sandbox was deleted during the request",
            Some(Interruption::Lost) | None => "the sandbox's VM was lost during the request",
        }))
    }
}

pub(super) enum Frame {
    Reply(Reply),
    Data(Bytes),
}

/// One request's connection.
pub(super) struct Exchange {
    stream: BufReader<Box<dyn Stream>>,
    agent: Agent,
    /// The timeout to send a frame, or for the next to begin. `None` when a command sets the pace.
    pub time_limit: Option<Duration>,
    span: Option<Span>,
}

pub struct OpenConnection(Exchange);

impl OpenConnection {
    /// As [`Agent::tell`].
    pub async fn tell(self, request: &Request) -> Result<()> {
        self.0.begin(request).await?.done().await
    }
}

impl Exchange {
    async fn begin(mut self, request: &Request) -> Result<Self> {
        self.span = Some(Trace::current().span(|| format!("guest {}", variant_name(request))));
        let message = serde_json::to_vec(request).map_err(|error| Code::Internal.because(error))?;
        self.send(Kind::Message, &message).await.map(|()| self)
    }

    pub(super) async fn send(&mut self, kind: Kind, payload: &[u8]) -> Result<()> {
        let frame = [&Header { kind, length: payload.len() }.encode(), payload].concat();
        let writing = async {
            self.stream.write_all(&frame).await?;
            self.stream.flush().await
        };
        self.agent.bounded(self.time_limit, writing).await
    }

    /// Sends data frames, without the empty frame that ends the stream.
    pub(super) async fn send_data(&mut self, data: &[u8]) -> Result<()> {
        for piece in data.chunks(frame::MAX_DATA_BYTES) {
            self.send(Kind::Data, piece).await?;
        }
        Ok(())
    }

    /// Whether the agent has replied early, as it does when it aborts an upload.
    pub(super) fn has_spoken(&mut self) -> bool {
        futures_util::FutureExt::now_or_never(self.stream.fill_buf()).is_some()
    }

    pub(super) async fn frame(&mut self) -> Result<Frame> {
        let stream = &mut self.stream;
        self.agent.bounded(self.time_limit, async { stream.fill_buf().await.map(drop) }).await?;
        let reading = async {
            let mut header = [0; frame::HEADER_BYTES];
            stream.read_exact(&mut header).await?;
            let header = Header::decode(header, frame::MAX_REPLY_BYTES)?;
            let mut payload = vec![0; header.length];
            stream.read_exact(&mut payload).await?;
            Ok(match header.kind {
                Kind::Data => Frame::Data(payload.into()),
                Kind::Message => Frame::Reply(serde_json::from_slice(&payload)?),
            })
        };
        match self.agent.bounded(Some(TIMEOUT), reading).await? {
            Frame::Reply(Reply::Failed(failure)) => Err(refusal(&failure)),
            frame => Ok(frame),
        }
    }

    pub(super) async fn reply(&mut self) -> Result<Reply> {
        match self.frame().await? {
            Frame::Reply(reply) => Ok(reply),
            Frame::Data(_) => Err(unexpected_reply()),
        }
    }

    pub(super) async fn data(&mut self) -> Result<Bytes> {
        match self.frame().await? {
            Frame::Data(data) => Ok(data),
            Frame::Reply(_) => Err(unexpected_reply()),
        }
    }

    pub(super) async fn done(&mut self) -> Result<()> {
        (self.reply().await? == Reply::Done).then_some(()).ok_or_else(unexpected_reply)
    }

    pub(super) async fn ready(&mut self) -> Result<()> {
        (self.reply().await? == Reply::Ready).then_some(()).ok_or_else(unexpected_reply)
    }

    pub(super) fn into_stream(self) -> BufReader<Box<dyn Stream>> {
        self.stream
    }
}

pub(super) fn unexpected_reply() -> Error {
    misbehaved("a reply that does not fit the request")
}

fn misbehaved(what: impl Display) -> Error {
    Code::GuestError.because(format!(
        "the agent in the sandbox misbehaved ({}); roll the sandbox back or delete it",
        quote(what)
    ))
}

fn broken(error: io::Error) -> Error {
    if let Some(explained) = error.get_ref().and_then(|cause| cause.downcast_ref::<Error>()) {
        return explained.clone();
    }
    match error.raw_os_error().map(rustix::io::Errno::from_raw_os_error) {
        Some(rustix::io::Errno::MFILE | rustix::io::Errno::NFILE | rustix::io::Errno::NOMEM) => {
            Code::NoCapacity
                .because(format!("the host cannot open a connection to the sandbox: {error}"))
        }
        _ => misbehaved(error),
    }
}

fn silent(time_limit: Duration) -> Error {
    Code::GuestUnresponsive.because(format!(
        "the agent in the sandbox gave no answer in {} s; try again, or roll the sandbox back",
        time_limit.as_secs()
    ))
}

fn refusal(failure: &Failure) -> Error {
    let code = match failure.kind {
        FailureKind::FileNotFound => Code::FileNotFound,
        FailureKind::CommandNotFound => Code::CommandNotFound,
        FailureKind::FileConflict => Code::FileConflict,
        FailureKind::Changed => Code::PreconditionFailed,
        FailureKind::CommandConflict => Code::CommandConflict,
        FailureKind::Invalid | FailureKind::UnknownUser => Code::InvalidRequest,
        FailureKind::PermissionDenied => Code::Forbidden,
        FailureKind::DiskFull => Code::GuestDiskFull,
        FailureKind::TooManyCommands => Code::TooManyRequests,
        FailureKind::PortClosed => Code::PortClosed,
        FailureKind::TimedOut => Code::GuestUnresponsive,
        FailureKind::Unsupported | FailureKind::Other => Code::GuestError,
    };
    // The agent in Warren 0.1's checkpoints has no `UnknownUser`, only this message.
    let is_unknown_user = failure.kind == FailureKind::UnknownUser
        || (failure.kind == FailureKind::Invalid
            && failure.message.starts_with("there is no user "));
    let subtype = is_unknown_user.then_some(Subtype::UnknownUser);
    Error { subtype, ..code.because(quote(&failure.message)) }
}

/// Truncates the guest's text and blanks its control characters, as it reaches logs and terminals.
fn quote(words: impl Display) -> String {
    words
        .to_string()
        .chars()
        .take(QUOTED_CHARS)
        .map(|c| if c.is_control() { ' ' } else { c })
        .collect()
}
