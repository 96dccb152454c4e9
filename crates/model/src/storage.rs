//! What holds a project's space.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Checkpoint, SandboxId};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Storage {
    /// What counts against the quota. The items' `bytes` add up to it.
    pub used_bytes: u64,
    pub quota_bytes: Option<u64>,
    /// Largest first. Beyond 1,000, the rest are one item of the kind `other`.
    pub items: Vec<StorageItem>,
    /// Only for an admin.
    pub host: Option<HostStorage>,
}

/// Of the whole installation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct HostStorage {
    pub built_in_templates_bytes: u64,
    pub free_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum StorageKind {
    /// With its automatic checkpoints.
    Sandbox,
    /// One that was asked for, or imported.
    Checkpoint,
    Template,
    BuildCache,
    /// For its whole size, however little is in it.
    Volume,
    /// What live sandboxes still need of a deleted sandbox or template.
    Inherited,
    Other,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct StorageItem {
    pub kind: StorageKind,
    pub id: Option<String>,
    pub name: Option<String>,
    /// For a checkpoint, its sandbox. Null if that is deleted.
    #[schema(value_type = Option<String>)]
    pub sandbox_id: Option<SandboxId>,
    pub bytes: u64,
    /// The least that deleting only this would free. Whatever lies beneath another item stays.
    pub frees_bytes: u64,
}

/// The unnamed checkpoints of deleted sandboxes that no live sandbox has in its tree.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Prunable {
    /// Oldest first, and 1,000 at most.
    pub items: Vec<Checkpoint>,
    pub truncated: bool,
    /// The least that deleting all the items would free.
    pub frees_bytes: u64,
}
