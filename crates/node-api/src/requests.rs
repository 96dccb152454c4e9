//! What control can ask of a sandbox.

use serde::{Deserialize, Serialize};
use warren_model::{Actor, CheckpointId, Code, OperationId, Result, Size, Trigger};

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
        #[serde(flatten)]
        label: Label,
        contents: Contents,
    },
    /// Makes the sandbox's newest checkpoint hold its present state, for copies to launch from.
    Fork,
    Rollback {
        checkpoint: CheckpointId,
        keep: Option<Contents>,
    },
    Delete(Purge),
    /// Succeeds if the sandbox is then running, for a command or a file call.
    Access(Waking),
    /// Reads the settings again, and acts on a deadline that has passed.
    Refresh,
    /// Finishes or undoes what an earlier server left half done.
    Reconcile,
    /// Pauses the sandbox, since the server is stopping.
    Shutdown,
    /// Pauses the sandbox, so that it can resume on another node.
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

/// What a user calls a checkpoint, and says of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Label {
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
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

/// Which checkpoints are deleted along with a sandbox.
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
    /// Like `Never`, and the access does not keep the sandbox from being idle.
    NeverAndUncounted,
}

/// A request, with what control attaches to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submission {
    pub request: Request,
    /// The operation to complete, in the update that makes the request take effect.
    pub operation: Option<OperationId>,
    /// Refuses the request unless the sandbox is at this generation when it is dequeued.
    pub generation: Option<u32>,
    #[serde(default)]
    pub actor: Actor,
}

impl From<Request> for Submission {
    fn from(request: Request) -> Self {
        let cause = match request {
            Request::Access(_) => Some(Trigger::AutoResume),
            Request::Shutdown => Some(Trigger::Shutdown),
            Request::Evict => Some(Trigger::Drain),
            Request::Preempt => Some(Trigger::MemoryPressure),
            _ => None,
        };
        Self { request, operation: None, generation: None, actor: Actor { key_id: None, cause } }
    }
}

impl Submission {
    pub fn for_key(self, key_id: Option<&str>) -> Self {
        Self { actor: Actor { key_id: key_id.map(Into::into), ..self.actor }, ..self }
    }

    pub fn check_generation(demanded: Option<u32>, actual: u32) -> Result<()> {
        match demanded {
            Some(demanded) if demanded != actual => Err(Code::GenerationMismatch.because(format!(
                "the sandbox is at generation {actual}, not {demanded}; its `reason` says how it was last rewound"
            ))),
            _ => Ok(()),
        }
    }
}
