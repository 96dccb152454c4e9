//! A node's client for control, which fails over between replicas. It is the node's record store
//! too.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use backon::{ConstantBuilder, Retryable};
use futures_util::future::join_all;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::time::timeout;
use warren_gateway::NameMap;
use warren_model::{Code, Decision, Error, OperationId, Result, SandboxId, VmId};
use warren_node_api::{
    DiskUse, NewApproval, Owner, PlainSecret, Purge, RecentSteps, Record, RecordStore, StateUpdate,
    StepRecord, Used,
};

use crate::{ControlCall, Credentials, Envelope, Link, Peer, resolve};

/// Longer than control waits for its database.
const TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct ControlClient {
    peers: Vec<Peer>,
    /// The replica to try first.
    current: AtomicUsize,
    pub credentials: Credentials,
    /// Notified when control may know of a new checkpoint for this node to upload.
    pub new_checkpoints: Notify,
}

impl ControlClient {
    pub(super) fn new(link: &Link, addresses: &[String], credentials: Credentials) -> Self {
        Self {
            peers: addresses.iter().map(|address| link.peer(address)).collect(),
            current: AtomicUsize::new(warren_model::random_bytes::<1>()[0].into()),
            credentials,
            new_checkpoints: Notify::new(),
        }
    }

    /// The address from which this machine reaches control.
    pub(super) async fn own_address(&self) -> Result<IpAddr> {
        let find = async |peer: &Peer| Ok(Ok(peer.local_address().await?));
        let (index, peer) = self.next();
        self.fail_over_on_error(index, peer, find(peer).await)
    }

    /// The replicas' own addresses, and every address that each of them reports.
    pub(super) async fn cluster_addresses(&self, limit: Duration) -> Vec<IpAddr> {
        let ask = self.envelope(ControlCall::Addresses);
        let known_to = async |peer: &Peer| {
            let reply = timeout(limit, peer.call::<Result<Vec<IpAddr>>>(&ask)).await;
            let told = reply.ok().and_then(|reply| reply.ok()?.ok());
            [resolve(peer.address()).await, told.unwrap_or_default()].concat()
        };
        join_all(self.peers.iter().map(known_to)).await.concat()
    }

    pub(super) async fn ask<T: DeserializeOwned>(&self, ask: ControlCall) -> Result<T> {
        self.ask_within(TIMEOUT, ask).await
    }

    pub(super) async fn ask_within<T: DeserializeOwned>(
        &self,
        limit: Duration,
        ask: ControlCall,
    ) -> Result<T> {
        self.deliver(limit, &self.envelope(ask)).await
    }

    /// Retries until control answers, however long that takes: after a lost reply the lifecycle
    /// could not tell whether its update was stored.
    async fn ask_until_answered<T: DeserializeOwned>(&self, ask: ControlCall) -> Result<T> {
        let envelope = self.envelope(ask);
        let forever = ConstantBuilder::new().with_delay(RETRY_INTERVAL).without_max_times();
        let deliver = || self.deliver(TIMEOUT, &envelope);
        deliver.retry(forever).when(|error| error.code == Code::StorageUnavailable).await
    }

    fn envelope(&self, message: ControlCall) -> Envelope<ControlCall> {
        Envelope::new(self.credentials.clone(), message)
    }

    /// Tries each replica once.
    async fn deliver<T: DeserializeOwned>(
        &self,
        limit: Duration,
        ask: &Envelope<ControlCall>,
    ) -> Result<T> {
        let mut others = 1..self.peers.len();
        loop {
            let (index, peer) = self.next();
            let reply = timeout(limit, peer.call(ask)).await.map_err(io::Error::from).flatten();
            match self.fail_over_on_error(index, peer, reply) {
                Err(error) if error.code == Code::StorageUnavailable && others.next().is_some() => {
                }
                answer => return answer,
            }
        }
    }

    fn next(&self) -> (usize, &Peer) {
        let index = self.current.load(Relaxed);
        (index, &self.peers[index % self.peers.len()])
    }

    /// Fails over to the next replica if this one was unavailable.
    fn fail_over_on_error<T>(
        &self,
        index: usize,
        peer: &Peer,
        reply: io::Result<Result<T>>,
    ) -> Result<T> {
        let answer = reply.unwrap_or_else(|error| Err(unreachable(peer, &error)));
        if answer.as_ref().is_err_and(|error| error.code == Code::StorageUnavailable) {
            peer.disconnect();
            let _ = self.current.compare_exchange(index, index + 1, Relaxed, Relaxed);
        }
        answer
    }
}

fn unreachable(peer: &Peer, error: &io::Error) -> Error {
    let hint = match error.kind() {
        ErrorKind::InvalidData => "; check the join token, and that this is its cluster listener",
        _ => "",
    };
    let address = peer.address();
    Code::StorageUnavailable.because(format!("control at {address} gave no answer ({error}){hint}"))
}

#[async_trait]
impl RecordStore for ControlClient {
    async fn read(&self, sandbox: &SandboxId) -> Result<Record> {
        self.ask_until_answered(ControlCall::Read { sandbox: sandbox.clone() }).await
    }

    async fn write(&self, update: StateUpdate) -> Result<()> {
        let has_checkpoint = update.checkpoint.is_some();
        self.ask_until_answered::<()>(ControlCall::Write(update)).await?;
        if has_checkpoint {
            self.new_checkpoints.notify_one();
        }
        Ok(())
    }

    async fn write_all(&self, updates: Vec<StateUpdate>) -> Result<()> {
        self.ask_until_answered(ControlCall::WriteAll(updates)).await
    }

    async fn remove(
        &self,
        sandbox: &SandboxId,
        purge: Purge,
        completes: Option<&OperationId>,
        actor: &warren_model::Actor,
    ) -> Result<()> {
        let (sandbox, completes, actor) = (sandbox.clone(), completes.cloned(), actor.clone());
        self.ask_until_answered(ControlCall::Remove { sandbox, purge, completes, actor }).await
    }

    async fn admit_checkpoint(&self, sandbox: &SandboxId) -> Result<()> {
        self.ask(ControlCall::AdmitCheckpoint { sandbox: sandbox.clone() }).await
    }

    async fn report_disk(&self, sandbox: &SandboxId, vm: &VmId, used: DiskUse) -> Result<u64> {
        self.ask(ControlCall::ReportDisk { sandbox: sandbox.clone(), vm: vm.clone(), used }).await
    }

    async fn add_usage(&self, sandbox: &SandboxId, used: Used) -> Result<()> {
        self.ask(ControlCall::AddUsage { sandbox: sandbox.clone(), used }).await
    }

    async fn recent_steps(&self, sandbox: &SandboxId) -> Result<RecentSteps> {
        self.ask(ControlCall::RecentSteps { sandbox: sandbox.clone() }).await
    }

    async fn save_steps(&self, sandbox: &SandboxId, steps: Vec<StepRecord>) -> Result<()> {
        self.ask_until_answered(ControlCall::SaveSteps { sandbox: sandbox.clone(), steps }).await
    }

    async fn names(&self, sandbox: &SandboxId) -> Result<NameMap> {
        self.ask_until_answered(ControlCall::Names { sandbox: sandbox.clone() }).await
    }

    async fn save_names(&self, sandbox: &SandboxId, names: NameMap) -> Result<()> {
        self.ask(ControlCall::SaveNames { sandbox: sandbox.clone(), names }).await
    }

    async fn save_decisions(
        &self,
        sandbox: &SandboxId,
        dropped: u64,
        decisions: Vec<Decision>,
    ) -> Result<u64> {
        self.ask(ControlCall::SaveDecisions { sandbox: sandbox.clone(), dropped, decisions }).await
    }

    async fn open_approval(&self, sandbox: &SandboxId, approval: NewApproval) -> Result<()> {
        self.ask(ControlCall::OpenApproval { sandbox: sandbox.clone(), approval }).await
    }

    async fn close_approval(&self, sandbox: &SandboxId, id: &str) -> Result<()> {
        self.ask(ControlCall::CloseApproval { sandbox: sandbox.clone(), id: id.into() }).await
    }

    async fn secret(&self, owner: &Owner, name: &str) -> Result<Option<PlainSecret>> {
        self.ask(ControlCall::Secret { owner: owner.clone(), name: name.into() }).await
    }
}
