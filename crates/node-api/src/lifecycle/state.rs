//! The states that a sandbox can be in.

use std::ops::Deref;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use warren_model::{CheckpointId, Size, State, VmId};

use crate::requests::Contents;

/// The part of a sandbox's record that its lifecycle changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SandboxState(pub(super) StateFields);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StateFields {
    pub phase: Phase,
    pub reason: Option<String>,
    /// When it began to run or stopped, from which its timeout or retention counts. A rollback or a
    /// crash that it runs on from does not change that.
    pub since: Timestamp,
    /// Rises whenever work may have been lost or rewound.
    pub generation: u32,
    pub size: Size,
    /// The newest durable checkpoint that its present state descends from.
    pub checkpoint: CheckpointId,
    /// What the last rollback or recovery left behind.
    pub kept_checkpoint: Option<CheckpointId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub saving: Option<Saving>,
}

/// The state that a rollback has left, until it is saved. It is in a stopped VM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Saving {
    pub vm: VmId,
    /// The checkpoint that it will be, and the one that it descends from.
    pub checkpoint: CheckpointId,
    pub base: CheckpointId,
    pub size: Size,
    pub contents: Contents,
}

/// In a phase with a `vm`, that VM holds the sandbox's newest state. It may have died unnoticed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    /// Memory is reserved for a launch. If the server dies, the sandbox goes back to this pause.
    Starting(Pause),
    Running {
        vm: VmId,
    },
    Pausing {
        vm: VmId,
    },
    Paused(Pause),
    /// The VM is dead, and its disk could not be saved yet.
    Crashed {
        vm: VmId,
    },
    /// The sandbox keeps crashing, does not launch, or has reached a damaged page.
    Failed {
        after_loss: bool,
        #[serde(default)]
        is_damaged: bool,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    pub kind: PauseKind,
    /// The VM was lost, so the next launch keeps `reason` and reports it to the next command.
    pub after_loss: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PauseKind {
    /// By a request or a timer, or for any cause that is not below. Its settings say what wakes it.
    #[default]
    Ordinary,
    /// The host was short of resources. Any request resumes the sandbox, and no timer deletes it.
    Pressure,
    /// The sandbox had to leave its node, and is to run again as soon as it can.
    Move,
}

impl SandboxState {
    pub fn new(checkpoint: CheckpointId, size: Size, now: Timestamp) -> Self {
        Self(StateFields {
            phase: Phase::Starting(Pause::default()),
            reason: None,
            since: now,
            generation: 1,
            size,
            checkpoint,
            kept_checkpoint: None,
            saving: None,
        })
    }

    /// Only for reading a state back from the database.
    pub fn from_stored(fields: StateFields) -> Self {
        Self(fields)
    }

    /// Every VM that must not be ended.
    pub fn vms(&self) -> impl Iterator<Item = &VmId> {
        self.phase.vm().into_iter().chain(self.saving.as_ref().map(|saving| &saving.vm))
    }
}

impl Deref for SandboxState {
    type Target = StateFields;

    fn deref(&self) -> &StateFields {
        &self.0
    }
}

impl Phase {
    /// What users see.
    pub fn public(&self) -> State {
        match self {
            Self::Starting(_) => State::Starting,
            Self::Running { .. } => State::Running,
            Self::Pausing { .. } => State::Pausing,
            Self::Paused(_) => State::Paused,
            Self::Crashed { .. } | Self::Failed { .. } => State::Failed,
        }
    }

    pub fn vm(&self) -> Option<&VmId> {
        match self {
            Self::Running { vm } | Self::Pausing { vm } | Self::Crashed { vm } => Some(vm),
            Self::Starting(_) | Self::Paused(_) | Self::Failed { .. } => None,
        }
    }

    /// Why the sandbox has no VM. Returns the default if it has one.
    pub fn pause(&self) -> Pause {
        match *self {
            Self::Starting(pause) | Self::Paused(pause) => pause,
            Self::Failed { after_loss, .. } => Pause { kind: PauseKind::Ordinary, after_loss },
            _ => Pause::default(),
        }
    }

    /// Whether its `paused_retention_s` is running.
    pub fn retention_is_running(&self) -> bool {
        matches!(self, Self::Paused(Pause { kind: PauseKind::Ordinary, .. }))
    }

    /// Whether the sandbox is moving to another node.
    pub fn is_moving(&self) -> bool {
        self.pause().kind == PauseKind::Move
    }
}
