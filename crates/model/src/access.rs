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
    /// Given by the list, and the GET of one project, but not to a key for one sandbox.
    #[serde(default)]
    pub used: Option<ProjectUse>,
    pub created_at: Timestamp,
}

/// What counts against each quota now.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct ProjectUse {
    pub sandboxes: u64,
    pub memory_mib: u64,
    pub storage_mib: u64,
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

/// An owner may do anything in its project. A member sees the project, but uses and changes only
/// what it made. A viewer changes nothing, and reads no files, variables or output.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum KeyRole {
    Viewer,
    Member,
    #[default]
    Owner,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Key {
    pub id: String,
    pub name: Option<String>,
    #[schema(value_type = String)]
    pub project_id: ProjectId,
    /// An admin key also manages projects, and can act in any of them.
    pub admin: bool,
    #[serde(default)]
    pub role: KeyRole,
    /// The only sandbox that the key opens.
    #[schema(value_type = Option<String>)]
    pub sandbox_id: Option<SandboxId>,
    /// The id of the key that made it.
    #[serde(default)]
    pub created_by: Option<String>,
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
    /// `owner` by default or, for a session, the caller's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<KeyRole>,
    /// Limits the key to this sandbox.
    pub sandbox: Option<String>,
    #[schema(minimum = 1, maximum = 315360000)]
    pub expires_in_s: Option<u32>,
    /// A session acts as the key that signed in, and is deleted along with it. Members and viewers
    /// can make no other kind.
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
