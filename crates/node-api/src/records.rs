//! The records that a node reads and writes. A node has no database, so control implements
//! [`RecordStore`].

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use warren_gateway::NameMap;
use warren_model::{
    Actor, Cause, CheckpointId, Decision, Held, OperationId, Policy, ProjectId, Quotas, Result,
    SandboxId, SandboxSettings, Size, StartCommand, VmId,
};

use crate::lifecycle::{Effect, Input, Phase, SandboxState, next};
use crate::{Purge, RecentSteps, StepRecord};

#[async_trait]
pub trait RecordStore: Send + Sync {
    async fn read(&self, sandbox: &SandboxId) -> Result<Record>;

    /// Stores the update durably and atomically. Fails if the sandbox would need more memory than
    /// its project or the node has left.
    async fn write(&self, update: StateUpdate) -> Result<()>;

    /// Stores all the updates in one commit, or none. They are of different sandboxes in one project.
    async fn write_all(&self, updates: Vec<StateUpdate>) -> Result<()>;

    async fn remove(
        &self,
        sandbox: &SandboxId,
        purge: Purge,
        completes: Option<&OperationId>,
        actor: &Actor,
    ) -> Result<()>;

    /// Fails unless the project's storage quota has room for an optional checkpoint.
    async fn admit_checkpoint(&self, sandbox: &SandboxId) -> Result<()>;

    /// Returns by how many bytes the project is now over its storage quota.
    async fn report_disk(&self, sandbox: &SandboxId, vm: &VmId, used: DiskUse) -> Result<u64>;

    async fn add_usage(&self, sandbox: &SandboxId, used: Used) -> Result<()>;

    async fn recent_steps(&self, sandbox: &SandboxId) -> Result<RecentSteps>;

    /// Adds or replaces steps of the sandbox's history. They are in order of `n`.
    async fn save_steps(&self, sandbox: &SandboxId, steps: Vec<StepRecord>) -> Result<()>;

    /// What `save_names` last stored, or else an empty map.
    async fn names(&self, sandbox: &SandboxId) -> Result<NameMap>;

    async fn save_names(&self, sandbox: &SandboxId, names: NameMap) -> Result<()>;

    /// Adds to the sandbox's network log, after `dropped` decisions that were lost. Returns the
    /// number that the last one got.
    async fn save_decisions(
        &self,
        sandbox: &SandboxId,
        dropped: u64,
        decisions: Vec<Decision>,
    ) -> Result<u64>;

    async fn open_approval(&self, sandbox: &SandboxId, approval: NewApproval) -> Result<()>;

    /// Records that nothing waits for it any more.
    async fn close_approval(&self, sandbox: &SandboxId, id: &str) -> Result<()>;

    /// The current value of a secret in the owner's project.
    async fn secret(&self, owner: &Owner, name: &str) -> Result<Option<PlainSecret>>;
}

/// The sandboxes that a node must take over when it starts, once for each VM that they have.
pub type Unsettled = Vec<(SandboxId, Option<VmId>)>;

/// The sandbox or build that a VM belongs to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Owner {
    Sandbox(SandboxId),
    /// A build, identified by the ticket that control issued for it.
    Build(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewApproval {
    pub id: String,
    pub held: Held,
    pub expires_at: Timestamp,
}

/// A decrypted secret, for the gateway. It has no `Debug`, so that it cannot be logged.
#[derive(Serialize, Deserialize)]
pub struct PlainSecret {
    pub value: String,
    pub hosts: Option<Vec<String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub state: SandboxState,
    /// The revision of the last [`StateUpdate`] that was stored.
    pub revision: u64,
    pub settings: SandboxSettings,
    /// When `settings.timeout_s` was last set.
    pub timeout_set_at: Timestamp,
    pub defaults: CommandDefaults,
    pub network: Policy,
    #[serde(default)]
    pub volumes: Vec<MountedVolume>,
    pub project: ProjectId,
    pub ceilings: Ceilings,
    /// Whether the checkpoint that the state's `saving` names has been deleted.
    #[serde(default)]
    pub is_saving_unwanted: bool,
}

/// Stored as JSON, so a new field needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MountedVolume {
    pub id: String,
    pub size_mib: u32,
    pub mount: warren_model::VolumeMount,
}

/// What a node must know of a project's quotas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ceilings {
    pub storage_mib: Option<u32>,
    pub disk_mib_per_s: Option<u32>,
    pub network_mib_per_s: Option<u32>,
}

impl From<Quotas> for Ceilings {
    fn from(Quotas { storage_mib, disk_mib_per_s, network_mib_per_s, .. }: Quotas) -> Self {
        Self { storage_mib, disk_mib_per_s, network_mib_per_s }
    }
}

/// The lower of a sandbox's own rate limit (0 is unlimited) and its project's ceiling.
pub fn bytes_per_s(chosen_mib: u32, ceiling_mib: Option<u32>) -> Option<u64> {
    let lowest = Some(chosen_mib).filter(|mib| *mib > 0).into_iter().chain(ceiling_mib).min()?;
    Some(u64::from(lowest.max(1)) << 20)
}

/// What commands and file calls get unless they say otherwise.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CommandDefaults {
    pub user: String,
    pub cwd: Option<String>,
    pub env: BTreeMap<String, String>,
    /// The template's start command, which runs again whenever the sandbox boots.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<StartCommand>,
}

impl CommandDefaults {
    /// Resolves a relative path against `cwd`. Without one, the agent uses the user's home.
    pub fn locate(&self, path: String) -> String {
        match (&self.cwd, path.split('/').next()) {
            (None, _) | (_, Some("" | "~")) => path,
            (Some(cwd), _) => format!("{cwd}/{path}"),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StateUpdate {
    pub sandbox: SandboxId,
    /// Increases with each update, so that a duplicate or late delivery changes nothing.
    pub revision: u64,
    pub state: SandboxState,
    /// A checkpoint to record. Its parent is the sandbox's checkpoint before this update. The one
    /// that a rollback keeps is recorded twice: at the switch, and again once it is saved.
    pub checkpoint: Option<NewCheckpoint>,
    /// An operation to mark as succeeded in the same commit, so that no crash makes it look failed.
    pub completes: Option<OperationId>,
    /// For the events that the update makes.
    #[serde(default)]
    pub actor: Actor,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewCheckpoint {
    pub id: CheckpointId,
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// The `n` of the first step that came too late for it. `None` if it has them all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_step: Option<u64>,
    pub cause: Cause,
    pub size: Size,
    /// The [`Platform`](crate::Platform) that saved its memory, as text. `None` without memory.
    pub series: Option<String>,
    pub stored_bytes: u64,
    /// In a cluster, the node that has it.
    pub holder: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Used {
    pub running: Duration,
    pub cpu: Duration,
    pub egress_bytes: u64,
}

/// The space that a running VM's disk takes on the host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DiskUse {
    /// The checkpoint that the VM was last launched from or captured as.
    pub checkpoint: CheckpointId,
    /// Bytes written since that checkpoint.
    pub written_bytes: u64,
    /// The bytes of that checkpoint, and of its deleted ancestors, that the disk still uses.
    pub kept_bytes: u64,
    /// The allocated size of the disk's file, which, unlike a checkpoint, is not compressed.
    pub expanded_bytes: u64,
}

impl Record {
    /// When a running sandbox's timeout, or a paused sandbox's retention, runs out.
    pub fn expires_at(&self) -> Option<Timestamp> {
        let since = self.state.since;
        let (from, seconds) = match &self.state.phase {
            Phase::Running { .. } | Phase::Pausing { .. } => {
                (since.max(self.timeout_set_at), self.settings.timeout_s)
            }
            phase if phase.retention_is_running() => (since, self.settings.paused_retention_s),
            _ => return None,
        };
        from.checked_add(SignedDuration::from_secs(seconds.into())).ok().filter(|_| seconds > 0)
    }

    /// [`next`], with the sandbox's settings and the present time.
    pub fn next(&self, input: Input) -> Result<(SandboxState, Option<Effect>)> {
        next(&self.state, input, &self.settings, Timestamp::now())
    }

    pub fn has_expired(&self) -> bool {
        self.expires_at().is_some_and(|deadline| deadline <= Timestamp::now())
    }
}
