//! What each request means in each state. No I/O.
//!
//! A sandbox's task takes one request at a time, so the states seen here are settled ones:
//! `Starting` means that the sandbox has never been launched.

use serde::{Deserialize, Serialize};
use warren_model::{Code, Error, Size, State};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Launches a new sandbox.
    Start,
    Pause(Contents),
    Resume {
        contents: Contents,
        size: Option<Size>,
    },
    Checkpoint {
        name: Option<String>,
        contents: Contents,
    },
    /// Makes the sandbox's newest checkpoint hold its present state, for copies to launch from.
    Fork,
    Rollback {
        checkpoint: String,
        keep: Option<Contents>,
    },
    Delete(Purge),
    /// Succeeds if the sandbox is then running, for a command or a file call.
    Access(Waking),
    /// Reads the settings again, and acts on a deadline that has passed.
    Refresh,
    /// Settles what a server that stopped left half done.
    Reconcile,
    /// Pauses the sandbox, since the server is stopping.
    Shutdown,
    /// Pauses the sandbox, so that it can go on at another node.
    Evict,
    /// Pauses the sandbox, since its host is short of memory.
    Preempt,
}

impl Request {
    /// Whether it is meant to leave the sandbox without a VM.
    pub fn stops(&self) -> bool {
        matches!(
            self,
            Self::Pause(_) | Self::Delete(_) | Self::Shutdown | Self::Evict | Self::Preempt
        )
    }
}

/// How much of a VM is saved or loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Contents {
    DiskAndMemory,
    DiskOnly,
}

impl Contents {
    /// From a request's `memory` field.
    pub fn with_memory(memory: Option<bool>) -> Self {
        if memory == Some(false) { Self::DiskOnly } else { Self::DiskAndMemory }
    }
}

/// Which checkpoints go with a deleted sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purge {
    Automatic,
    All,
}

/// Whether an access may resume a paused sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Waking {
    Allowed,
    Never,
    /// As `Never`, and it does not keep the sandbox from being idle.
    Unnoticed,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Decision {
    Accept,
    NoOp,
    Refuse(Error),
}

pub(crate) fn decide(state: State, request: &Request) -> Decision {
    use Decision::{Accept, NoOp};
    use Request as R;
    use State::{Failed, Paused, Pausing, Running, Starting};
    let refuse = |code: Code, detail| Decision::Refuse(code.because(detail));

    match (state, request) {
        (_, R::Delete(_) | R::Refresh | R::Reconcile) | (Starting, R::Start) => Accept,
        (Running | Pausing, R::Shutdown | R::Evict | R::Preempt) => Accept,
        (_, R::Start | R::Shutdown | R::Evict | R::Preempt) => NoOp,
        (Starting, _) => refuse(
            Code::SandboxStarting,
            "the sandbox is still being created; wait for that operation",
        ),

        (_, R::Rollback { .. }) | (Paused | Failed, R::Resume { .. }) => Accept,
        (Failed, _) => refuse(
            Code::SandboxFailed,
            "the sandbox has failed, and its `reason` says why; resume it, roll it back or delete it",
        ),

        (Running | Pausing, R::Pause(_) | R::Checkpoint { .. } | R::Fork) => Accept,
        (Running | Pausing, R::Access(_) | R::Resume { contents: Contents::DiskAndMemory, .. }) => {
            NoOp
        }
        (Running | Pausing, R::Resume { .. }) => refuse(
            Code::SandboxRunning,
            "the sandbox is running; pause it before you resume it without its memory",
        ),

        (Paused, R::Checkpoint { .. } | R::Access(Waking::Allowed)) => Accept,
        (Paused, R::Pause(_) | R::Fork) => NoOp,
        (Paused, R::Access(_)) => {
            refuse(Code::SandboxPaused, "the sandbox is paused; resume it first")
        }
    }
}
