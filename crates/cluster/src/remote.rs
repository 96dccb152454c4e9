//! Control's end of the link: a [`Runner`] on another machine.
//!
//! `NodeUnavailable` means that nothing was done, so the call may be made again, there or elsewhere.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures_util::FutureExt;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::CancellationToken;
use warren_model::{Code, Decision, Error, Interruption, NetworkLog, Result, Size};
use warren_node::{
    Allowance, Captured, Contents, Counters, Defaults, Errand, Guest, Order, Pending, Progress,
    Runner, Stream, Tenant, Waking, Wanted, Wire, Workshop,
};

use crate::messages::Loan;
use crate::{Call, Channel, Credentials, Envelope, Peer};

/// For this long after a failure to connect, other nodes are preferred.
const DOUBT_TIME: Duration = Duration::from_secs(10);

/// Clones share its connections.
#[derive(Clone)]
pub struct Remote {
    peer: Arc<Peer>,
    credentials: Credentials,
    lost: CancellationToken,
    /// When a connection last failed, unless one has been made since.
    failed_at: Arc<Mutex<Option<Instant>>>,
}

impl Remote {
    pub fn new(peer: Peer, credentials: Credentials) -> Self {
        Self {
            peer: Arc::new(peer),
            credentials,
            lost: CancellationToken::new(),
            failed_at: Arc::default(),
        }
    }

    /// Ends every call, now and later. A node that is cut off closes no connections.
    pub fn give_up(&self) {
        self.lost.cancel();
    }

    pub fn is_reachable(&self) -> bool {
        self.failed_at.lock().is_none_or(|failed| failed.elapsed() > DOUBT_TIME)
    }

    async fn unless_lost<T>(&self, step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let lost = || Err(io::Error::other("its lease has ended"));
        self.lost.run_until_cancelled(step).await.unwrap_or_else(lost)
    }

    fn unreachable(&self, error: io::Error) -> Error {
        let node = &self.credentials.node;
        Code::NodeUnavailable.because(format!("node {node} cannot be reached ({error}); try again"))
    }

    fn broke_off(&self, error: io::Error) -> Error {
        let node = &self.credentials.node;
        Code::Interrupted.because(format!("node {node} went away during the request ({error})"))
    }

    async fn begin(&self, message: Call) -> Result<Channel> {
        let sending = async {
            let mut channel = self.peer.open().await?;
            channel.send(&Envelope { credentials: self.credentials.clone(), message }).await?;
            Ok(channel)
        };
        let sent = self.unless_lost(sending).await;
        *self.failed_at.lock() = sent.is_err().then(Instant::now);
        sent.map_err(|error| self.unreachable(error))
    }

    /// For a call that does no harm if it is made twice.
    async fn call<T: DeserializeOwned>(&self, call: Call) -> Result<(T, Channel)> {
        let mut channel = self.begin(call).await?;
        let reply = self.unless_lost(channel.receive::<Result<T>>()).await;
        Ok((reply.map_err(|error| self.unreachable(error))??, channel))
    }

    async fn ask<T: DeserializeOwned>(&self, call: Call) -> Result<T> {
        let (reply, channel) = self.call(call).await?;
        self.peer.release(channel);
        Ok(reply)
    }

    async fn hold(&self, call: Call) -> Result<Captured> {
        let (captured, channel): (Captured, _) = self.call(call).await?;
        Ok(captured.held_by(&self.credentials.node, channel))
    }

    /// The loan's id, and its guests. It ends when the last of them is dropped.
    async fn borrow(&self, call: Call) -> Result<(String, Vec<Guest>)> {
        let (Loan { id, guests }, mut channel) = self.call(call).await?;
        let remote = self.clone();
        let loan = async move {
            remote.unless_lost(channel.receive()).await.unwrap_or((Interruption::Lost, None))
        };
        let loan = loan.shared();
        let guests = guests.into_iter().enumerate().map(|(guest, terms)| {
            let (remote, counters) = (self.clone(), terms.counters);
            let wire = Relay { remote, loan: id.clone(), guest, counters };
            Guest::borrowed(terms, Arc::new(wire), loan.clone())
        });
        let guests = guests.collect();
        Ok((id, guests))
    }

    async fn borrow_one(&self, call: Call) -> Result<(String, Guest)> {
        let (loan, mut guests) = self.borrow(call).await?;
        Ok((loan, guests.pop().ok_or_else(|| Code::Internal.because("the node lent no guest"))?))
    }
}

#[async_trait]
impl Runner for Remote {
    async fn submit(&self, sandbox: &str, order: Order) -> Result<Pending> {
        let mut channel = self.begin(Call::Submit { sandbox: sandbox.into(), order }).await?;
        let queued = self.unless_lost(channel.receive::<Result<()>>()).await;
        queued.map_err(|error| self.broke_off(error))??;
        let remote = self.clone();
        let ending = async move {
            let outcome = remote.unless_lost(channel.receive()).await;
            let outcome = outcome.map_err(|error| remote.broke_off(error))?;
            remote.peer.release(channel);
            outcome
        };
        Ok(ending.boxed())
    }

    async fn guest(&self, sandbox: &str, waking: Waking) -> Result<Guest> {
        Ok(self.borrow_one(Call::Guest { sandbox: sandbox.into(), waking }).await?.1)
    }

    async fn network_log(
        &self,
        sandbox: &str,
        after: u64,
        limit: usize,
        wait: Duration,
    ) -> Result<NetworkLog> {
        self.ask(Call::NetworkLog { sandbox: sandbox.into(), after, limit, wait }).await
    }

    async fn inspect(
        &self,
        project: &str,
        checkpoints: &[String],
        defaults: &Defaults,
    ) -> Result<Vec<Guest>> {
        let call = Call::Inspect {
            project: project.into(),
            checkpoints: checkpoints.into(),
            defaults: defaults.clone(),
        };
        Ok(self.borrow(call).await?.1)
    }

    async fn workshop(
        &self,
        tenant: Tenant,
        disk: &str,
        size: Size,
        allowance: Option<Allowance>,
    ) -> Result<Box<dyn Workshop>> {
        let call = Call::Workshop { tenant, disk: disk.into(), size, allowance };
        let (loan, guest) = self.borrow_one(call).await?;
        Ok(Box::new(RemoteWorkshop { remote: self.clone(), loan, guest }))
    }

    /// Progress goes to the node's own log.
    async fn checkpoint(&self, wanted: Wanted, _: Option<Progress>) -> Result<Captured> {
        self.hold(Call::Checkpoint(wanted)).await
    }
}

struct RemoteWorkshop {
    remote: Remote,
    loan: String,
    guest: Guest,
}

#[async_trait]
impl Workshop for RemoteWorkshop {
    fn guest(&self) -> &Guest {
        &self.guest
    }

    async fn capture(&self, contents: Contents) -> Result<Captured> {
        self.remote.hold(Call::Capture { loan: self.loan.clone(), contents }).await
    }

    async fn refusals(&self) -> Result<Vec<Decision>> {
        self.remote.ask(Call::Refusals { loan: self.loan.clone() }).await
    }
}

/// The way to a borrowed guest's agent.
struct Relay {
    remote: Remote,
    loan: String,
    guest: usize,
    /// As they were when the loan began.
    counters: Counters,
}

#[async_trait]
impl Wire for Relay {
    async fn connect(&self, errand: Errand) -> io::Result<Box<dyn Stream>> {
        let call = Call::Wire { loan: self.loan.clone(), guest: self.guest, errand };
        let ((), channel) = self.remote.call(call).await.map_err(io::Error::other)?;
        Ok(Box::new(Relayed { channel, remote: self.remote.clone() }))
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}

/// The node passes on the agent's failures as an orderly end, so any error here is the link's.
struct Relayed {
    channel: Channel,
    remote: Remote,
}

impl Relayed {
    fn explain<T>(&self, poll: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        poll.map_err(|error| io::Error::other(self.remote.broke_off(error)))
    }
}

impl AsyncRead for Relayed {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let poll = self.channel.stream().poll_read(context, buffer);
        self.explain(poll)
    }
}

impl AsyncWrite for Relayed {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let poll = self.channel.stream().poll_write(context, data);
        self.explain(poll)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = self.channel.stream().poll_flush(context);
        self.explain(poll)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = self.channel.stream().poll_shutdown(context);
        self.explain(poll)
    }
}
