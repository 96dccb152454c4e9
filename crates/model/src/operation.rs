//! Lifecycle calls, which go on after their request has been answered.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Checkpoint, Forked, OperationId, Problem, Sandbox, SandboxId, Template, Undone};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OperationKind {
    Create,
    Delete,
    Pause,
    Resume,
    Checkpoint,
    Rollback,
    Undo,
    Promote,
    Fork,
    Build,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OperationState {
    Pending,
    Running,
    Succeeded,
    Failed,
}

impl OperationState {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Outcome {
    Sandbox(Box<Sandbox>),
    Checkpoint(Checkpoint),
    Forked(Forked),
    Undone(Box<Undone>),
    Template(Box<Template>),
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Operation {
    #[schema(value_type = String)]
    pub id: OperationId,
    pub kind: OperationKind,
    pub state: OperationState,
    /// Absent for a build.
    #[serde(default, skip_serializing_if = "str::is_empty")]
    #[schema(value_type = String)]
    pub sandbox_id: SandboxId,
    /// Set once it has succeeded, but for a delete.
    pub result: Option<Outcome>,
    /// Set once it has failed.
    pub error: Option<Problem>,
    pub created_at: Timestamp,
}
