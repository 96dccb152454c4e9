//! Checkpoints, and the differences between them.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{CheckpointId, SandboxId};

/// Why a checkpoint was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Request,
    Step,
    Interval,
    Pause,
    Fork,
    Rollback,
    Promote,
    Crash,
    Template,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Checkpoint {
    #[schema(value_type = String)]
    pub id: CheckpointId,
    pub name: Option<String>,
    #[serde(default)]
    pub note: Option<String>,
    /// The nearest earlier checkpoint that is still kept. Null if that is the template.
    #[schema(value_type = Option<String>)]
    pub parent_id: Option<CheckpointId>,
    #[schema(value_type = String)]
    pub sandbox_id: SandboxId,
    /// Automatic checkpoints are thinned with age, and go with their sandbox.
    pub automatic: bool,
    pub cause: Cause,
    pub has_memory: bool,
    /// What it adds to the checkpoints before it.
    pub stored_bytes: u64,
    /// Only in a cluster: whether it is in the object store yet, and so would outlive its node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replicated: Option<bool>,
    /// The id of the key that asked for it, or else of the one that made its sandbox.
    #[serde(default)]
    pub created_by: Option<String>,
    pub created_at: Timestamp,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateCheckpoint {
    /// Unique among the sandbox's checkpoints.
    #[schema(max_length = 63, pattern = "^[A-Za-z0-9][A-Za-z0-9._-]*$")]
    pub name: Option<String>,
    /// What it is for, in up to 1 KiB.
    #[schema(max_length = 1024)]
    pub note: Option<String>,
    /// True by default. Without memory, the checkpoint boots its disk when it is launched.
    pub memory: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Diff {
    pub added: Vec<String>,
    pub changed: Vec<String>,
    pub removed: Vec<String>,
    /// There are more differences than the limit; narrow them with `path`.
    pub truncated: bool,
}
