//! A node as control sees it, whether it is in the same process or on another machine.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use warren_model::{Cause, CheckpointId, Decision, Policy, ProjectId, Result, SandboxId, Size};
use warren_store::{Checkpoint, Manifest};

use crate::{
    ByteStream, Ceilings, CommandDefaults, Contents, Guest, NewCheckpoint, Platform, SandboxState,
    Submission, Waking,
};

/// A queued submission, which resolves to the sandbox's state after it. The node carries it out
/// whether or not this future is awaited.
pub type Pending = BoxFuture<'static, Result<SandboxState>>;

/// A callback that receives a message at each step of slow work.
pub type Progress = Arc<dyn Fn(&str) + Send + Sync>;

#[async_trait]
pub trait NodeApi: Send + Sync {
    async fn submit(&self, sandbox: &SandboxId, submission: Submission) -> Result<Pending>;

    async fn guest(
        &self,
        sandbox: &SandboxId,
        waking: Waking,
        key_id: Option<&str>,
    ) -> Result<Guest>;

    /// Waits up to `wait` until the record store has all that has happened to the sandbox's steps,
    /// and their checkpoints.
    async fn settle_steps(&self, sandbox: &SandboxId, wait: Duration) -> Result<()>;

    /// Returns once the record store has all the gateway's decisions about the sandbox. If none of
    /// them is numbered above `after`, it first waits up to `wait` for one.
    async fn settle_log(&self, sandbox: &SandboxId, after: u64, wait: Duration) -> Result<()>;

    /// Releases or refuses what waits for this approval, if anything still does.
    async fn decide_approval(&self, approval: &str, is_approved: bool) -> Result<()>;

    /// Launches a throwaway VM for each checkpoint, to read its files. The VMs have no network, and
    /// their workloads stay frozen.
    async fn inspect(
        &self,
        project: &ProjectId,
        checkpoints: &[CheckpointId],
        defaults: &CommandDefaults,
    ) -> Result<Vec<Guest>>;

    /// Boots a checkpoint's disk. Without `build_network`, the VM has no network.
    async fn build_vm(
        &self,
        tenant: Tenant,
        disk: &CheckpointId,
        size: Size,
        build_network: Option<BuildNetwork>,
    ) -> Result<Box<dyn BuildVm>>;

    async fn obtain_checkpoint(
        &self,
        wanted: CheckpointSource,
        progress: Option<Progress>,
    ) -> Result<Captured>;

    /// The checkpoint as an export file, which carries `details` for the importing control.
    async fn export(
        &self,
        project: &ProjectId,
        checkpoint: &CheckpointId,
        contents: Contents,
        details: serde_json::Value,
    ) -> Result<ByteStream>;

    /// Stores an export file as a new checkpoint. It leaves out memory that the node cannot load.
    async fn import(
        &self,
        tenant: Tenant,
        contents: Contents,
        file: ByteStream,
    ) -> Result<ImportedCheckpoint>;

    /// Any node will do for these three. The first two may be repeated.
    async fn create_volume(&self, id: &str) -> Result<()>;

    async fn remove_volume(&self, id: &str) -> Result<()>;

    /// The volume's files, as a guest that has nothing else.
    async fn open_volume(
        &self,
        project: &ProjectId,
        volume: &warren_model::Volume,
    ) -> Result<Guest>;
}

#[derive(Serialize, Deserialize)]
pub struct ImportedCheckpoint {
    pub captured: Captured,
    /// As the file gave them, unchecked.
    pub details: serde_json::Value,
}

/// A VM in which a template is built or booted. Dropping it ends the VM, also during a call.
#[async_trait]
pub trait BuildVm: Send + Sync {
    fn guest(&self) -> &Guest;

    /// With memory, it warms the VM first and ends it afterwards. Without, the VM keeps running.
    async fn capture(&self, contents: Contents) -> Result<Captured>;

    /// The requests from this VM that the gateway has refused so far.
    async fn refusals(&self) -> Result<Vec<Decision>>;
}

/// The project for which a build VM works.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tenant {
    pub project: ProjectId,
    pub ceilings: Ceilings,
}

/// What a build's VM may reach.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BuildNetwork {
    pub policy: Policy,
    /// Presented to the record store, to get access to the project's secrets.
    pub ticket: String,
}

/// A checkpoint that a node can provide without running a VM.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CheckpointSource {
    /// A checkpoint that is stored already. Its `stored_bytes` is reported as 0.
    Existing(CheckpointId),
    CopyOf(CheckpointId, Contents),
    EmptyDisk,
    BaseDisk,
}

/// A durable checkpoint, safe from the garbage collector until this is dropped.
#[derive(Serialize, Deserialize)]
pub struct Captured {
    pub id: CheckpointId,
    pub size: Size,
    /// The [`Platform`] that saved its memory, as text. `None` if it has no memory.
    pub series: Option<String>,
    pub stored_bytes: u64,
    #[serde(skip)]
    pub holder: Option<String>,
    #[serde(skip)]
    pub hold: Option<Box<dyn Any + Send + Sync>>,
}

impl Captured {
    pub fn new(checkpoint: Checkpoint, manifest: &Manifest, stored_bytes: u64) -> Self {
        Self {
            id: checkpoint.id().into(),
            size: manifest.size,
            series: manifest.machine.as_ref().map(|it| Platform::of(it).to_string()),
            stored_bytes,
            holder: None,
            hold: Some(Box::new(checkpoint)),
        }
    }

    /// Marks the checkpoint as held by another node, for as long as `hold` exists.
    pub fn held_by(self, node: &str, hold: impl Any + Send + Sync) -> Self {
        Self { holder: Some(node.into()), hold: Some(Box::new(hold)), ..self }
    }

    pub fn id(&self) -> &CheckpointId {
        &self.id
    }

    pub fn has_memory(&self) -> bool {
        self.series.is_some()
    }

    pub fn describe(&self, cause: Cause, name: Option<String>) -> NewCheckpoint {
        NewCheckpoint {
            id: self.id.clone(),
            name,
            note: None,
            next_step: None,
            cause,
            size: self.size,
            series: self.series.clone(),
            stored_bytes: self.stored_bytes,
            holder: self.holder.clone(),
        }
    }
}
