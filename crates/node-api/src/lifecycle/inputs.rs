//! The transition function's inputs, and the effects that it asks for.

use jiff::Timestamp;
use warren_model::{CheckpointId, Error, Size, Trigger, VmId};

use super::state::{PauseKind, Phase};
use crate::requests::{Contents, Label, Purge, Request};

#[derive(Clone, Debug)]
pub enum Input {
    /// Sent before each request that would not stop the sandbox, to launch one that is moving.
    ResumeIfMoving,
    Request(Request),

    // Timers and limits.
    /// The sandbox's `timeout_s` or, if it is paused, its `paused_retention_s` has run out.
    Expired,
    Idle,
    OverQuota,
    UnsafeVmm,
    /// Sets `reason`: to a running sandbox's current problem, or back to its earlier value.
    SetReason(Option<String>),
    /// The checkpoint that a new sandbox starts from, if that was made after the sandbox was stored.
    OriginMade(CheckpointId),

    // The outcomes of effects.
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
    Switched {
        checkpoint: CheckpointId,
        vm: VmId,
        size: Size,
        /// The checkpoint that the old VM is to be saved as.
        kept: Option<(CheckpointId, Contents)>,
    },
    /// The state that a rollback left has been saved, as far as it still could be.
    LeftBehindSaved(Kept),
    /// The sandbox cannot launch on the node that it has moved to.
    MoveFailed(Error),

    // Crashes and lost leases.
    /// A restarted server has found the sandbox's VM alive.
    Adopted,
    /// The VM has died, and its disk is now a checkpoint. `disk` is `None` if that was lost too.
    DiskSaved {
        why: String,
        disk: Option<CrashedDisk>,
        /// When the sandbox's newest checkpoint was taken.
        taken_at: Option<Timestamp>,
        recent_crashes: usize,
        /// Whether it died of a damaged page, which another launch would reach again.
        is_damaged: bool,
    },
    DiskNotSaved {
        why: String,
        error: Error,
    },
    /// Asks for a launch after `DiskSaved`.
    Recover {
        why: String,
        contents: Contents,
    },
    RecoveryFailed {
        why: String,
        error: Error,
    },
    /// The sandbox's node is lost. `checkpoint` is the newest that other nodes can fetch, and
    /// `taken_at` is `None` if that is the template.
    NodeLost {
        node: String,
        checkpoint: CheckpointId,
        taken_at: Option<Timestamp>,
    },
}

impl Input {
    /// The cause of whatever this leads to, if the input itself is that cause.
    pub fn trigger(&self, phase: &Phase) -> Option<Trigger> {
        Some(match self {
            Self::ResumeIfMoving => Trigger::Move,
            Self::Expired if phase.vm().is_some() => Trigger::Timeout,
            Self::Expired => Trigger::Retention,
            Self::Idle => Trigger::Idle,
            Self::OverQuota => Trigger::Quota,
            Self::UnsafeVmm => Trigger::VmmFlaw,
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kept {
    Whole,
    /// The VM died first.
    DiskOnly,
    Nothing,
}

#[derive(Clone, Debug)]
pub struct CrashedDisk {
    pub checkpoint: CheckpointId,
    /// Whether the disk differs from the sandbox's newest checkpoint.
    pub has_changed: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Ends in [`Input::Launched`].
    Launch(LaunchPlan),
    /// Ends in [`Input::Paused`].
    Pause(PausePlan),
    /// Ends in [`Input::Checkpointed`], as does `CheckpointForFork`.
    Checkpoint {
        label: Label,
        contents: Contents,
    },
    CheckpointForFork,
    /// Copies a paused sandbox's checkpoint. The sandbox still resumes from the original.
    CopyCheckpoint {
        label: Label,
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
    /// Unless its timeout starts again.
    pub(super) since: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PausePlan {
    pub contents: Contents,
    pub(super) kind: PauseKind,
    pub(super) reason: Option<String>,
}
