//! Projects, their keys and what they have used.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{ProjectId, SandboxId};

/// A quota that is null sets no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Quotas {
    /// In any state.
    #[schema(maximum = 4294967295u32)]
    pub sandboxes: Option<u32>,
    /// Of the sandboxes that are not paused or failed.
    #[schema(maximum = 4294967295u32)]
    pub memory_mib: Option<u32>,
    /// Of checkpoints, templates, and what running sandboxes have written.
    #[schema(maximum = 4294967295u32)]
    pub storage_mib: Option<u32>,
    /// For each sandbox, whatever its own option says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(maximum = 4294967295u32)]
    pub disk_mib_per_s: Option<u32>,
    /// For each sandbox, whatever its own option says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(maximum = 4294967295u32)]
    pub network_mib_per_s: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Project {
    #[schema(value_type = String)]
    pub id: ProjectId,
    pub name: String,
    pub quotas: Quotas,
    pub created_at: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateProject {
    #[schema(max_length = 63, pattern = "^[A-Za-z0-9][A-Za-z0-9._-]*$")]
    pub name: String,
    pub quotas: Option<Quotas>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct UpdateProject {
    /// Replaces all of the project's quotas.
    pub quotas: Quotas,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Key {
    pub id: String,
    pub name: Option<String>,
    #[schema(value_type = String)]
    pub project_id: ProjectId,
    /// An admin key also manages projects, and the keys of all of them.
    pub admin: bool,
    /// The only sandbox that the key opens.
    #[schema(value_type = Option<String>)]
    pub sandbox_id: Option<SandboxId>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

/// A key can make no key that may do more, or lasts longer, than itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateKey {
    #[schema(max_length = 63, pattern = "^[A-Za-z0-9][A-Za-z0-9._-]*$")]
    pub name: Option<String>,
    /// An id or name; the caller's own by default.
    pub project: Option<String>,
    pub admin: Option<bool>,
    /// Limits the key to this sandbox.
    pub sandbox: Option<String>,
    #[schema(minimum = 1, maximum = 315360000)]
    pub expires_in_s: Option<u32>,
    /// Deletes the key along with the caller's. If that is a session too, along with the same key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CreatedKey {
    #[serde(flatten)]
    pub info: Key,
    /// Shown only this once.
    pub key: String,
}

/// Totals over a period, whose ends are widened to whole hours.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    pub from: Timestamp,
    pub to: Timestamp,
    /// How many sandboxes used anything, deleted ones included.
    pub sandboxes: u64,
    pub running_seconds: f64,
    pub cpu_seconds: f64,
    pub memory_mib_seconds: f64,
    pub storage_mib_seconds: f64,
    pub egress_bytes: u64,
}
