//! What goes into the transition function, and what it asks to be done.

use jiff::Timestamp;
use warren_model::{CheckpointId, Error, Size, VmId};

use super::state::PausedBy;
use crate::requests::{Contents, Purge, Request};

#[derive(Clone, Debug)]
pub enum Input {
    /// Comes before each request that would not stop the sandbox.
    Needed,
    Request(Request),

    // Timers and limits.
    /// Its `timeout_s` or, if it is paused, its `paused_retention_s` has run out.
    Expired,
    Idle,
    OverQuota,
    UnsafeVmm,
    /// What is wrong with a running sandbox, or the reason from before that.
    Explained(Option<String>),

    // What came of an effect.
    Launched {
        plan: LaunchPlan,
        vm: VmId,
        size: Size,
    },
    Paused {
        plan: PausePlan,
        checkpoint: CheckpointId,
    },
    Checkpointed(CheckpointId),
    /// A rollback's new VM is about to serve requests.
    SwitchBegun,
    Switched {
        checkpoint: CheckpointId,
        vm: VmId,
        size: Size,
        kept: Option<CheckpointId>,
    },
    SwitchUndone,
    /// It cannot run at the node that it has moved to.
    MoveFailed(Error),

    // Crashes and lost leases.
    /// A new server has found its VM alive.
    Adopted,
    /// Its VM has died. `disk` is absent if that is gone too.
    DiskSaved {
        why: String,
        disk: Option<CrashedDisk>,
        /// When its newest checkpoint was taken.
        taken_at: Option<Timestamp>,
        recent_crashes: usize,
    },
    DiskNotSaved {
        why: String,
        error: Error,
    },
    /// Follows `DiskSaved`.
    Recover {
        why: String,
        contents: Contents,
    },
    RecoveryFailed {
        why: String,
        error: Error,
    },
    /// `checkpoint` is the best that other nodes can get. A template's has no `taken_at`.
    NodeLost {
        node: String,
        checkpoint: CheckpointId,
        taken_at: Option<Timestamp>,
    },
}

#[derive(Clone, Debug)]
pub struct CrashedDisk {
    pub checkpoint: CheckpointId,
    /// Since the sandbox's newest checkpoint.
    pub has_changed: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Ends in [`Input::Launched`].
    Launch(LaunchPlan),
    /// Ends in [`Input::Paused`].
    Pause(PausePlan),
    /// Ends in [`Input::Checkpointed`], as the next does.
    Checkpoint {
        name: Option<String>,
        contents: Contents,
    },
    CheckpointForFork,
    /// Of a paused sandbox, which still resumes from its pause.
    CopyCheckpoint {
        name: Option<String>,
        contents: Contents,
    },
    /// Replaces the VM with one from `checkpoint`. Ends in [`Input::Switched`].
    Switch {
        checkpoint: CheckpointId,
        keep: Option<Contents>,
    },
    Delete(Purge),
    ReadSettings,
    /// Tells the next command what has been lost.
    Notify(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct LaunchPlan {
    pub checkpoint: CheckpointId,
    pub contents: Contents,
    pub size: Size,
    pub(super) reason: Option<String>,
    pub(super) generation: u32,
    pub(super) kept_checkpoint: Option<CheckpointId>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PausePlan {
    pub contents: Contents,
    pub(super) by: PausedBy,
    pub(super) reason: Option<String>,
}
