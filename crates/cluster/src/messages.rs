//! The messages between control and nodes. A call's comment names the `Ok` type of its reply.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use warren_gateway::NameMap;
use warren_model::{CheckpointId, Decision, OperationId, ProjectId, SandboxId, Size, VmId};
use warren_node_api::trace::{Span, Trace, TraceHeaders};
use warren_node_api::{
    BuildNetwork, CheckpointSource, CommandDefaults, ConnectionPurpose, Contents, DiskUse,
    GuestInfo, NewApproval, NewStep, Owner, Purge, Report, StateUpdate, StepRecord, Submission,
    Tenant, Used, Waking,
};

/// The join token lets a machine into the cluster, and these say which node it is. Only that node
/// and control know the pass, so each shows it to the other.
#[derive(Clone, Serialize, Deserialize)]
pub struct Credentials {
    pub node: String,
    pub pass: String,
}

impl Credentials {
    /// Compares hashes, so that timing leaks nothing.
    pub fn has_pass(&self, pass: &str) -> bool {
        crate::derive_key(self.pass.as_bytes(), "") == crate::derive_key(pass.as_bytes(), "")
    }
}

#[derive(Serialize, Deserialize)]
pub struct Envelope<Message> {
    pub credentials: Credentials,
    pub message: Message,
    #[serde(default, skip_serializing_if = "TraceHeaders::is_empty")]
    pub trace: TraceHeaders,
}

impl<Message> Envelope<Message> {
    pub fn new(credentials: Credentials, message: Message) -> Self {
        Self { credentials, message, trace: Trace::current().headers() }
    }

    /// For the work of answering it.
    pub fn span(&self, name: &str) -> Span {
        let span = Trace::from_headers(&self.trace).span(|| name.into());
        span.set("warren.node", self.credentials.node.clone());
        span
    }
}

/// From a node to any control replica.
#[derive(Serialize, Deserialize)]
pub enum ControlCall {
    /// [`Settings`].
    Settings,
    /// Begins a lease. [`Unsettled`].
    Join {
        address: String,
        lease: Duration,
        report: Report,
    },
    /// A heartbeat, which renews the lease. Whether the node has checkpoints to upload, or
    /// `Forbidden` once it is lost.
    Beat {
        report: Report,
        leaving: bool,
    },

    /// The `IpAddr`s of the replica, its database and every node.
    Addresses,

    // These mirror the methods of `RecordStore`.
    Read {
        sandbox: SandboxId,
    },
    Write(StateUpdate),
    WriteAll(Vec<StateUpdate>),
    Remove {
        sandbox: SandboxId,
        purge: Purge,
        completes: Option<OperationId>,
        #[serde(default)]
        actor: warren_model::Actor,
    },
    AdmitCheckpoint {
        sandbox: SandboxId,
    },
    ReportDisk {
        sandbox: SandboxId,
        vm: VmId,
        used: DiskUse,
    },
    AddUsage {
        sandbox: SandboxId,
        used: Used,
    },
    RecentSteps {
        sandbox: SandboxId,
    },
    SaveSteps {
        sandbox: SandboxId,
        steps: Vec<StepRecord>,
    },
    Names {
        sandbox: SandboxId,
    },
    SaveNames {
        sandbox: SandboxId,
        names: NameMap,
    },
    SaveDecisions {
        sandbox: SandboxId,
        dropped: u64,
        decisions: Vec<Decision>,
    },
    OpenApproval {
        sandbox: SandboxId,
        approval: NewApproval,
    },
    CloseApproval {
        sandbox: SandboxId,
        id: String,
    },
    Secret {
        owner: Owner,
        name: String,
    },

    /// Some [`Unreplicated`], the oldest first.
    Unreplicated,
    /// Given a checkpoint's parts and their parents, the [`Object`]s to upload.
    PlanUpload {
        parts: Vec<(String, Option<String>)>,
    },
    FinishUpload {
        checkpoint: CheckpointId,
        objects: Vec<Object>,
    },
    /// All its [`Object`]s, each before those that it needs. `None` while it is being replicated.
    Locate {
        checkpoint: CheckpointId,
    },
    /// The [`ReplicationStatus`] of each.
    ReplicationStatuses {
        checkpoints: Vec<CheckpointId>,
    },
}

/// From control to a node.
#[derive(Serialize, Deserialize)]
pub enum NodeCall {
    /// `()` once it is queued, and later the state.
    Submit {
        sandbox: SandboxId,
        submission: Submission,
    },
    SettleSteps {
        sandbox: SandboxId,
        wait: Duration,
    },
    SettleLog {
        sandbox: SandboxId,
        after: u64,
        wait: Duration,
    },
    DecideApproval {
        approval: String,
        is_approved: bool,
    },

    CreateVolume(String),
    RemoveVolume(String),

    // Each of these four returns `OpenedGuests`, valid until control closes the stream. An
    // `Interruption` follows if a VM stops serving.
    Guest {
        sandbox: SandboxId,
        waking: Waking,
        #[serde(default)]
        key_id: Option<String>,
    },
    Inspect {
        project: ProjectId,
        checkpoints: Vec<CheckpointId>,
        defaults: CommandDefaults,
    },
    OpenVolume(ProjectId, warren_model::Volume),
    BuildVm {
        tenant: Tenant,
        disk: CheckpointId,
        size: Size,
        build_network: Option<BuildNetwork>,
    },
    /// `()`, after which the stream leads to that guest's agent.
    Connect {
        handle: String,
        guest: usize,
        purpose: ConnectionPurpose,
    },
    /// The step's `n`, if it is recorded. Control then sends a `StepEnd`, which is answered with `()`.
    BeginStep {
        handle: String,
        step: NewStep,
    },
    Refusals {
        handle: String,
    },

    // Each of these two returns a `Captured`, which is held until control closes the stream.
    Capture {
        handle: String,
        contents: Contents,
    },
    Checkpoint(CheckpointSource),

    /// `()`, and then the file, in pieces.
    Export {
        project: ProjectId,
        checkpoint: CheckpointId,
        contents: Contents,
        details: serde_json::Value,
    },
    /// The file follows, in pieces. An `ImportedCheckpoint`, held until control closes the stream.
    Import {
        tenant: Tenant,
        contents: Contents,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct OpenedGuests {
    pub id: String,
    pub guests: Vec<GuestInfo>,
}

/// What is the same for every node.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    /// The gateway's certificate authority, with its private key.
    pub authority: String,
    pub object_store: String,
    pub objects_key: [u8; 32],
    pub lease: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Unreplicated {
    pub checkpoint: CheckpointId,
    /// `None` for a template's checkpoint.
    pub sandbox: Option<SandboxId>,
    /// `None` for a built-in template's checkpoint.
    pub project: Option<ProjectId>,
}

/// A part of a checkpoint, in the object store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Object {
    pub name: String,
    pub parent: Option<String>,
    /// The disk layer that this memory layer refers to.
    #[serde(default)]
    pub disk: Option<String>,
    /// New for each upload, so that nothing is ever overwritten.
    pub key: String,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReplicationStatus {
    Deleted,
    Replicated,
    Unreplicated,
}
