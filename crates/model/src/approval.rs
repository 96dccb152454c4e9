//! Approvals: what the gateway holds until a person decides.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::SandboxId;

/// A connection or request that waits. Its texts come from the guest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Held {
    pub host: String,
    pub port: u16,
    /// Null for a connection that is not HTTP, or is not inspected.
    pub method: Option<String>,
    pub path: Option<String>,
    /// Shown only to keys that can decide, as it may hold a token.
    pub query: Option<String>,
    /// Whether the request opens a WebSocket, whose messages are not checked.
    pub websocket: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Approval {
    pub id: String,
    #[schema(value_type = String)]
    pub sandbox_id: SandboxId,
    pub sandbox_name: Option<String>,
    #[serde(flatten)]
    pub held: Held,
    pub state: ApprovalState,
    pub created_at: Timestamp,
    /// It is refused then, unless a person has decided.
    pub expires_at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ApprovalState {
    Pending,
    Approved,
    Denied,
    Expired,
    /// Nothing waits any more: the client gave up, the VM stopped, or the policy changed.
    Cancelled,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DecideApproval {
    pub decision: ApprovalDecision,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ApprovalDecision {
    /// Releases this one alone.
    Once,
    /// Also changes the sandbox's policy. It allows the host or, where a `requests` rule asked, the
    /// method at and below the path.
    Always,
    Deny,
}
