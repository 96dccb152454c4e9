//! PostgreSQL advisory locks. SQLite has one writer at a time, and needs none of this.
//!
//! Creating, using, pausing and deleting sandboxes take only the locks of one sandbox, project or
//! node, so no lock spans the cluster on those paths.

use ring::digest::{SHA256, digest};
use warren_model::{ProjectId, SandboxId};

/// Held until the transaction ends. Take them in the order of this list, and several of one kind in
/// order of name, to avoid deadlocks.
#[derive(Clone, Copy)]
pub(crate) enum Lock<'a> {
    /// The installation's own keys.
    Installation,
    /// Exclusive: taken when a node joins or is declared lost.
    MembershipExclusive(&'a str),
    /// Shared: keeps the node from joining or being declared lost during the transaction.
    MembershipShared(&'a str),
    /// Templates, their boots and the build cache, whose clean-ups span projects.
    Templates,
    /// The links from session keys to the keys that they are deleted with.
    Sessions,
    Webhooks,
    /// For numbering the events that have been committed. Writing one takes no lock.
    Events,
    IdempotencyKey(&'a str),
    Sandbox(&'a SandboxId),
    /// Exclusive: for hiding or removing a project's checkpoints, which reparents their children.
    CheckpointsExclusive(&'a ProjectId),
    /// Shared: for adding or updating that project's checkpoints.
    CheckpointsShared(&'a ProjectId),
    /// One object in the object store, by its name in the catalogue.
    Object(&'a str),
    /// Makes checking and consuming a project's quota atomic.
    Project(&'a ProjectId),
    /// Makes checking and reserving a node's memory atomic.
    Capacity(&'a str),
}

impl Lock<'_> {
    /// The SQL function that takes the lock, and that function's argument.
    pub(super) fn call(self) -> (&'static str, i64) {
        let (kind, name) = match self {
            Self::Installation => ("installation", ""),
            Self::MembershipExclusive(node) | Self::MembershipShared(node) => ("membership", node),
            Self::Templates => ("templates", ""),
            Self::Sessions => ("sessions", ""),
            Self::Webhooks => ("webhooks", ""),
            Self::Events => ("events", ""),
            Self::IdempotencyKey(key) => ("idempotency", key),
            Self::Sandbox(id) => ("sandbox", id.as_str()),
            Self::CheckpointsExclusive(id) | Self::CheckpointsShared(id) => {
                ("checkpoints", id.as_str())
            }
            Self::Object(name) => ("object", name),
            Self::Project(id) => ("project", id.as_str()),
            Self::Capacity(node) => ("capacity", node),
        };
        let function = match self {
            Self::MembershipShared(_) | Self::CheckpointsShared(_) => {
                "pg_advisory_xact_lock_shared"
            }
            _ => "pg_advisory_xact_lock",
        };
        let hash = digest(&SHA256, format!("{kind} {name}").as_bytes());
        let key = hash.as_ref().iter().take(7).fold(0, |key, &byte| key << 8 | i64::from(byte));
        (function, key)
    }
}
