//! How a step gets into a sandbox's history. Control's [`Guest`](crate::Guest) tells the node when
//! each begins and ends, and the node sends a [`StepRecord`] to the record store.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use warren_model::{CheckpointId, Outside, Result, StepId, StepKind};
use warren_protocol::Outcome;

#[async_trait]
pub trait StepRecorder: Send + Sync {
    /// Returns once the state before the step is safe, so that it may run. `None` if it cannot be
    /// recorded, which is no reason to refuse it.
    async fn begin(&self, step: NewStep) -> Result<Option<Box<dyn OpenStep>>>;
}

/// Dropping it is like [`StepEnd::Unseen`].
#[async_trait]
pub trait OpenStep: Send + Sync {
    fn n(&self) -> u64;

    async fn end(self: Box<Self>, end: StepEnd);
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewStep {
    pub kind: StepKind,
    pub summary: String,
    pub key_id: Option<String>,
    pub command_id: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum StepEnd {
    /// A command has ended, and this is what the agent says of it.
    Reported(Box<Outcome>),
    /// A command did not start, for this reason.
    Refused(String),
    /// The request is over, and the node asks the agent what it changed.
    Done { exit_code: Option<i32>, output: String },
    /// The request is over, but a command runs on. The node waits for it.
    Unseen,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepRecord {
    /// The same in every history that has the step.
    pub id: StepId,
    pub n: u64,
    /// The sandbox's, when it began.
    pub generation: u32,
    /// The checkpoints with the files that it found, and that it left.
    pub before: Option<CheckpointId>,
    pub after: Option<CheckpointId>,
    /// Whether undo counts it: it runs, changed files, left a process, or is code.
    pub is_change: bool,
    pub details: StepDetails,
    pub output: String,
}

/// Stored as JSON, so a new field needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepDetails {
    #[serde(flatten)]
    pub request: NewStep,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub exit_code: Option<i32>,
    pub timed_out: bool,
    pub changed: bool,
    /// Each with the `n` of the newest step when it was last seen. That is later than this step's
    /// own if this one is a background job.
    pub outside: Vec<(Outside, u64)>,
    pub outside_truncated: bool,
}

/// Where a sandbox's history stands.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RecentSteps {
    /// The highest `n` that has been used.
    pub last_n: u64,
    /// Those of its own that have not ended, and the newest that is not undone.
    pub steps: Vec<StepRecord>,
}

/// The `n` of the newest step that a guest has begun, for the reply to name.
#[derive(Clone, Default)]
pub struct LastStep(Arc<AtomicU64>);

impl LastStep {
    pub fn get(&self) -> Option<u64> {
        Some(self.0.load(Relaxed)).filter(|n| *n > 0)
    }

    pub(crate) fn set(&self, n: u64) {
        self.0.store(n, Relaxed);
    }
}
