//! Sandboxes, and the requests that change their state.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{CheckpointId, Policy, ProjectId, SandboxId, SandboxSettings, Size, Vmm};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Starting,
    Running,
    Pausing,
    Paused,
    Failed,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Sandbox {
    #[schema(value_type = String)]
    pub id: SandboxId,
    pub name: Option<String>,
    #[serde(default)]
    #[schema(value_type = String)]
    pub project_id: ProjectId,
    pub state: State,
    /// Why the sandbox is in this state, if it paused by itself, was rolled back, crashed or failed.
    pub reason: Option<String>,
    /// Rises at each rollback, undo, promotion or recovery.
    pub generation: u32,
    pub template: String,
    #[serde(flatten)]
    pub size: Size,
    pub vmm: Vmm,
    pub node: String,
    pub metadata: BTreeMap<String, String>,
    pub network: Policy,
    #[serde(default)]
    pub volumes: Vec<crate::VolumeMount>,
    #[serde(flatten)]
    pub settings: SandboxSettings,
    /// The newest checkpoint that the present comes from, and that is not deleted. Null if that is
    /// the template.
    #[schema(value_type = Option<String>)]
    pub checkpoint_id: Option<CheckpointId>,
    /// What the last rollback or recovery left behind: the state before a rollback, the processes
    /// before a reboot, or the disk before a rewind.
    #[schema(value_type = Option<String>)]
    pub kept_checkpoint_id: Option<CheckpointId>,
    /// In a cluster, the time that it would go back to if its node were lost. Null if it would start
    /// again from its template. Only the GET of one sandbox gives it.
    #[serde(default)]
    pub replicated_at: Option<Timestamp>,
    /// The id of the key that made it.
    #[serde(default)]
    pub created_by: Option<String>,
    pub created_at: Timestamp,
    /// When `timeout_s` runs out or, for a paused sandbox, `paused_retention_s`.
    pub expires_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PauseSandbox {
    /// True by default. Without memory, the sandbox boots its disk when it resumes.
    pub memory: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ResumeSandbox {
    /// True by default. Without memory, the sandbox boots its disk, and may change its size.
    pub memory: Option<bool>,
    #[schema(minimum = 1, maximum = 32)]
    pub vcpus: Option<u32>,
    #[schema(minimum = 256, maximum = 65536)]
    pub memory_mib: Option<u32>,
    /// A disk can only grow.
    #[schema(minimum = 1024, maximum = 262144)]
    pub disk_mib: Option<u32>,
    /// Waits this long for the host to have room, in turn. 0, the default, fails at once.
    #[schema(maximum = 3600)]
    pub queue_s: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RollbackSandbox {
    /// The id or name of a checkpoint in the sandbox's tree.
    pub checkpoint: String,
    /// Whether to keep the present state as a checkpoint; true by default.
    pub keep_current: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Forked {
    pub sandboxes: Vec<Sandbox>,
}

/// CPU and network figures count from the sandbox's last launch.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SandboxMetrics {
    pub measured_at: Timestamp,
    pub vcpus: u32,
    /// Measured on the host.
    pub cpu_seconds: f64,
    pub memory_total_bytes: u64,
    pub memory_used_bytes: u64,
    pub memory_cache_bytes: u64,
    pub disk_total_bytes: u64,
    pub disk_used_bytes: u64,
    /// All that crossed the VM's network device, commands and files included.
    pub network_sent_bytes: u64,
    pub network_received_bytes: u64,
    pub running_commands: u32,
}
