//! Steps: the requests that can change a sandbox, and taking them back.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{CheckpointId, Sandbox, SandboxId, describe_exit};

/// On the reply to a request that was recorded as a step: the step's `n`.
pub const STEP_HEADER: &str = "warren-step";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum StepKind {
    Command,
    Code,
    File,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Step {
    /// Counts from 1, and is never used again.
    pub n: u64,
    pub kind: StepKind,
    /// The first 1 KiB of the command line, the code, or the file's path.
    pub summary: String,
    /// The key that asked for it.
    pub key_id: Option<String>,
    /// The sandbox that it ran in: this one, one that it was forked from, or a promoted fork.
    #[schema(value_type = String)]
    pub sandbox_id: SandboxId,
    pub command_id: Option<String>,
    pub started_at: Timestamp,
    /// Null while it runs.
    pub ended_at: Option<Timestamp>,
    /// For code and files, 1 if it failed. Null if it runs, was refused or was cut off.
    pub exit_code: Option<i32>,
    pub timed_out: bool,
    /// Whether files were written while it ran. False until it ends.
    pub changed: bool,
    /// The state that it left, if it changed something and that is still kept.
    #[schema(value_type = Option<String>)]
    pub checkpoint_id: Option<CheckpointId>,
    /// Whether the state before it is still kept.
    pub can_undo: bool,
    pub outside: Vec<Outside>,
    /// More left the sandbox than `outside` can list.
    pub outside_truncated: bool,
    /// The sandbox has gone back to a state that lacks this step.
    pub undone: bool,
    /// The last 4 KiB of its output, or its error. Only the GET of one step gives it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
}

impl Step {
    /// Whether undo counts it.
    pub fn is_change(&self) -> bool {
        let Self { changed, kind, checkpoint_id, ended_at, .. } = self;
        *changed || *kind == StepKind::Code || checkpoint_id.is_some() || ended_at.is_none()
    }

    /// How it ended, in a few words.
    pub fn ending(&self) -> String {
        match (self.exit_code, self.kind) {
            (None, _) if self.ended_at.is_none() => "running".into(),
            (None, _) => "unfinished".into(),
            (Some(0), _) => "ok".into(),
            (Some(code), StepKind::Command) => describe_exit(code, self.timed_out),
            (Some(_), _) => "failed".into(),
        }
    }
}

/// Something that left the sandbox, and that no undo takes back: an HTTP request that may write,
/// a connection that the gateway does not inspect, or a write to a volume.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct Outside {
    pub host: String,
    pub port: u16,
    /// Null for a connection.
    pub method: Option<String>,
    /// Without the query. Null for a connection.
    pub path: Option<String>,
    /// The name of the volume that was written to. `host` is then empty, and `port` 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume: Option<String>,
}

impl std::fmt::Display for Outside {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { host, port, method, path, volume } = self;
        if let Some(volume) = volume {
            return write!(formatter, "write to volume {volume}");
        }
        let (method, path) = (method.as_deref(), path.as_deref().unwrap_or_default());
        write!(formatter, "{} {host}:{port}{path}", method.unwrap_or("connection to"))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct UndoSteps {
    /// How many of the newest steps that changed something; 1 by default.
    #[schema(minimum = 1, maximum = 10000)]
    pub steps: Option<u32>,
    /// In place of `steps`: goes back to before the step with this `n`.
    #[schema(minimum = 1)]
    pub before: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Undone {
    /// Roll it back to its `kept_checkpoint_id` to undo the undo.
    pub sandbox: Sandbox,
    /// The `n` of every step that was rewound, oldest first.
    pub undone: Vec<u64>,
    /// What has left the sandbox since the first of them began, and stays done.
    pub outside: Vec<Outside>,
    pub outside_truncated: bool,
    /// When the memory that the sandbox now has was saved.
    pub memory_at: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PromoteFork {
    /// The id or name of the sandbox whose state to take over. It runs on.
    pub from: String,
}
