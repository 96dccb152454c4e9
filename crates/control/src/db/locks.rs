//! What a transaction locks in PostgreSQL. SQLite has one writer at a time, and needs none of this.
//!
//! Creating, using, pausing and deleting sandboxes take only the locks of one sandbox, project or
//! node, so no lock spans the cluster on those paths.

use ring::digest::{SHA256, digest};
use warren_model::{ProjectId, SandboxId};

/// Held until the transaction ends. Take them in the order of this list, and several of one kind in
/// order of name, so that no two transactions wait for each other.
#[derive(Clone, Copy)]
pub(crate) enum Lock<'a> {
    /// The installation's own keys.
    Installation,
    /// For a node's joining and its loss. Waits for all who rely on its membership.
    ChangeMembership(&'a str),
    /// Shared by all who act on whether that node is lost, such as the node itself.
    KeepMembership(&'a str),
    /// Templates, their boots and the build cache, whose clean-ups span projects.
    Templates,
    /// Which keys end with which.
    Sessions,
    IdempotencyKey(&'a str),
    Sandbox(&'a SandboxId),
    /// For hiding or removing a project's checkpoints, which gives their children new parents.
    RemoveCheckpoints(&'a ProjectId),
    /// Shared by all who add to that project's checkpoints, or update them.
    KeepCheckpoints(&'a ProjectId),
    /// By its name in the catalogue.
    Object(&'a str),
    /// For checking a project's limit and taking from it in one step.
    Project(&'a ProjectId),
    /// The same for a node's memory.
    Capacity(&'a str),
}

impl Lock<'_> {
    /// The SQL function that takes it, and that function's argument.
    pub(super) fn call(self) -> (&'static str, i64) {
        let (kind, name) = match self {
            Self::Installation => ("installation", ""),
            Self::ChangeMembership(node) | Self::KeepMembership(node) => ("membership", node),
            Self::Templates => ("templates", ""),
            Self::Sessions => ("sessions", ""),
            Self::IdempotencyKey(key) => ("idempotency", key),
            Self::Sandbox(id) => ("sandbox", id.as_str()),
            Self::RemoveCheckpoints(id) | Self::KeepCheckpoints(id) => ("checkpoints", id.as_str()),
            Self::Object(name) => ("object", name),
            Self::Project(id) => ("project", id.as_str()),
            Self::Capacity(node) => ("capacity", node),
        };
        let function = match self {
            Self::KeepMembership(_) | Self::KeepCheckpoints(_) => "pg_advisory_xact_lock_shared",
            _ => "pg_advisory_xact_lock",
        };
        let hash = digest(&SHA256, format!("{kind} {name}").as_bytes());
        let key = hash.as_ref().iter().take(7).fold(0, |key, &byte| key << 8 | i64::from(byte));
        (function, key)
    }
}
