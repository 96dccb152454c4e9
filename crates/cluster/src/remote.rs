//! Control's end of the link: a [`NodeApi`] on another machine.
//!
//! `NodeUnavailable` means that nothing was done, so the call may be retried, there or elsewhere.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures_util::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::CancellationToken;
use warren_model::{
    CheckpointId, Code, Decision, Error, Interruption, ProjectId, Result, SandboxId, Size,
};
use warren_node_api::{
    AgentConnector, BuildNetwork, BuildVm, ByteStream, Captured, CheckpointSource, CommandDefaults,
    ConnectionPurpose, Contents, Counters, Guest, ImportedCheckpoint, NewStep, NodeApi, OpenStep,
    Pending, Progress, StepEnd, StepRecorder, Stream, Submission, Tenant, Waking,
};

use crate::messages::OpenedGuests;
use crate::{Channel, Credentials, Envelope, NodeCall, Peer};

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

    /// Fails every call, now and later. A partitioned node would never close its connections.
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

    async fn begin(&self, message: NodeCall) -> Result<Channel> {
        let sending = async {
            let mut channel = self.peer.open().await?;
            channel.send(&Envelope::new(self.credentials.clone(), message))?;
            Ok(channel)
        };
        let sent = self.unless_lost(sending).await;
        *self.failed_at.lock() = sent.is_err().then(Instant::now);
        sent.map_err(|error| self.unreachable(error))
    }

    /// Only for idempotent calls: a lost reply is reported as `NodeUnavailable`, which callers
    /// retry.
    async fn call<T: DeserializeOwned>(&self, call: NodeCall) -> Result<(T, Channel)> {
        let mut channel = self.begin(call).await?;
        let reply = self.unless_lost(channel.receive::<Result<T>>()).await;
        Ok((reply.map_err(|error| self.unreachable(error))??, channel))
    }

    async fn ask<T: DeserializeOwned>(&self, call: NodeCall) -> Result<T> {
        Ok(self.call(call).await?.0)
    }

    async fn hold(&self, call: NodeCall) -> Result<Captured> {
        let (captured, channel): (Captured, _) = self.call(call).await?;
        Ok(captured.held_by(&self.credentials.node, channel))
    }

    /// The handle's id, and its guests. The handle is released when the last guest is dropped.
    async fn open_guests(&self, call: NodeCall) -> Result<(String, Vec<Guest>)> {
        let (OpenedGuests { id, guests }, mut channel) = self.call(call).await?;
        let remote = self.clone();
        let handle = async move {
            remote.unless_lost(channel.receive()).await.unwrap_or((Interruption::Lost, None))
        };
        let handle = handle.shared();
        let guests = guests.into_iter().enumerate().map(|(guest, info)| {
            let (remote, counters) = (self.clone(), info.counters);
            let connector = Relay { remote, handle: id.clone(), guest, counters };
            Guest::remote(info, Arc::new(connector), handle.clone())
        });
        let guests = guests.collect();
        Ok((id, guests))
    }

    async fn open_guest(&self, call: NodeCall) -> Result<(String, Guest)> {
        let (handle, mut guests) = self.open_guests(call).await?;
        Ok((
            handle,
            guests.pop().ok_or_else(|| Code::Internal.because("the node returned no guest"))?,
        ))
    }
}

#[async_trait]
impl NodeApi for Remote {
    async fn submit(&self, sandbox: &SandboxId, submission: Submission) -> Result<Pending> {
        let mut channel =
            self.begin(NodeCall::Submit { sandbox: sandbox.clone(), submission }).await?;
        let queued = self.unless_lost(channel.receive::<Result<()>>()).await;
        queued.map_err(|error| self.broke_off(error))??;
        let remote = self.clone();
        let ending = async move {
            let outcome = remote.unless_lost(channel.receive()).await;
            outcome.map_err(|error| remote.broke_off(error))?
        };
        Ok(ending.boxed())
    }

    async fn guest(
        &self,
        sandbox: &SandboxId,
        waking: Waking,
        key_id: Option<&str>,
    ) -> Result<Guest> {
        let (sandbox, key_id) = (sandbox.clone(), key_id.map(Into::into));
        Ok(self.open_guest(NodeCall::Guest { sandbox, waking, key_id }).await?.1)
    }

    async fn settle_steps(&self, sandbox: &SandboxId, wait: Duration) -> Result<()> {
        self.ask(NodeCall::SettleSteps { sandbox: sandbox.clone(), wait }).await
    }

    async fn settle_log(&self, sandbox: &SandboxId, after: u64, wait: Duration) -> Result<()> {
        self.ask(NodeCall::SettleLog { sandbox: sandbox.clone(), after, wait }).await
    }

    async fn decide_approval(&self, approval: &str, is_approved: bool) -> Result<()> {
        self.ask(NodeCall::DecideApproval { approval: approval.into(), is_approved }).await
    }

    async fn inspect(
        &self,
        project: &ProjectId,
        checkpoints: &[CheckpointId],
        defaults: &CommandDefaults,
    ) -> Result<Vec<Guest>> {
        let call = NodeCall::Inspect {
            project: project.clone(),
            checkpoints: checkpoints.into(),
            defaults: defaults.clone(),
        };
        Ok(self.open_guests(call).await?.1)
    }

    async fn build_vm(
        &self,
        tenant: Tenant,
        disk: &CheckpointId,
        size: Size,
        build_network: Option<BuildNetwork>,
    ) -> Result<Box<dyn BuildVm>> {
        let call = NodeCall::BuildVm { tenant, disk: disk.clone(), size, build_network };
        let (handle, guest) = self.open_guest(call).await?;
        Ok(Box::new(RemoteBuildVm { remote: self.clone(), handle, guest }))
    }

    /// Progress goes to the node's own log.
    async fn obtain_checkpoint(
        &self,
        wanted: CheckpointSource,
        _: Option<Progress>,
    ) -> Result<Captured> {
        self.hold(NodeCall::Checkpoint(wanted)).await
    }

    async fn create_volume(&self, id: &str) -> Result<()> {
        self.ask(NodeCall::CreateVolume(id.into())).await
    }

    async fn remove_volume(&self, id: &str) -> Result<()> {
        self.ask(NodeCall::RemoveVolume(id.into())).await
    }

    async fn open_volume(
        &self,
        project: &ProjectId,
        volume: &warren_model::Volume,
    ) -> Result<Guest> {
        Ok(self.open_guest(NodeCall::OpenVolume(project.clone(), volume.clone())).await?.1)
    }

    async fn export(
        &self,
        project: &ProjectId,
        checkpoint: &CheckpointId,
        contents: Contents,
        details: serde_json::Value,
    ) -> Result<ByteStream> {
        let (project, checkpoint) = (project.clone(), checkpoint.clone());
        let ((), channel) =
            self.call(NodeCall::Export { project, checkpoint, contents, details }).await?;
        let pieces = stream::try_unfold((self.clone(), channel), async |(remote, mut channel)| {
            let piece = remote.unless_lost(channel.receive_piece()).await;
            let piece = piece.map_err(|error| remote.broke_off(error))??;
            Ok(piece.map(|piece| (piece, (remote, channel))))
        });
        Ok(pieces.boxed())
    }

    async fn import(
        &self,
        tenant: Tenant,
        contents: Contents,
        file: ByteStream,
    ) -> Result<ImportedCheckpoint> {
        let mut channel = self.begin(NodeCall::Import { tenant, contents }).await?;
        // This fails if the node refuses the file early, and its reply then says why.
        let _ = self.unless_lost(channel.send_pieces(file)).await;
        let reply = self.unless_lost(channel.receive::<Result<_>>()).await;
        let ImportedCheckpoint { captured, details } =
            reply.map_err(|error| self.broke_off(error))??;
        Ok(ImportedCheckpoint {
            captured: captured.held_by(&self.credentials.node, channel),
            details,
        })
    }
}

struct RemoteBuildVm {
    remote: Remote,
    handle: String,
    guest: Guest,
}

#[async_trait]
impl BuildVm for RemoteBuildVm {
    fn guest(&self) -> &Guest {
        &self.guest
    }

    async fn capture(&self, contents: Contents) -> Result<Captured> {
        self.remote.hold(NodeCall::Capture { handle: self.handle.clone(), contents }).await
    }

    async fn refusals(&self) -> Result<Vec<Decision>> {
        self.remote.ask(NodeCall::Refusals { handle: self.handle.clone() }).await
    }
}

/// Connects to a remote guest's agent, through its node.
struct Relay {
    remote: Remote,
    handle: String,
    guest: usize,
    /// As they were when the guest was opened.
    counters: Counters,
}

#[async_trait]
impl AgentConnector for Relay {
    async fn connect(&self, purpose: ConnectionPurpose) -> io::Result<Box<dyn Stream>> {
        let call = NodeCall::Connect { handle: self.handle.clone(), guest: self.guest, purpose };
        let ((), channel) = self.remote.call(call).await.map_err(io::Error::other)?;
        Ok(Box::new(Relayed { channel, remote: self.remote.clone() }))
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}

#[async_trait]
impl StepRecorder for Relay {
    async fn begin(&self, step: NewStep) -> Result<Option<Box<dyn OpenStep>>> {
        let call = NodeCall::BeginStep { handle: self.handle.clone(), step };
        let (n, channel): (Option<u64>, _) = self.remote.call(call).await?;
        Ok(n.map(|n| Box::new(RemoteStep { n, channel, remote: self.remote.clone() }) as _))
    }
}

struct RemoteStep {
    n: u64,
    channel: Channel,
    remote: Remote,
}

#[async_trait]
impl OpenStep for RemoteStep {
    fn n(&self) -> u64 {
        self.n
    }

    /// If the link has broken, the node finds out for itself how the step ended.
    async fn end(mut self: Box<Self>, end: StepEnd) {
        if self.channel.send(&end).is_ok() {
            let _ = self.remote.unless_lost(self.channel.receive::<Result<()>>()).await;
        }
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
        let poll = Pin::new(&mut self.channel).poll_read(context, buffer);
        self.explain(poll)
    }
}

impl AsyncWrite for Relayed {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.channel).poll_write(context, data);
        self.explain(poll)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.channel).poll_flush(context);
        self.explain(poll)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.channel).poll_shutdown(context);
        self.explain(poll)
    }
}
