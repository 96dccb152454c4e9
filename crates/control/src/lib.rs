//! The control plane: all that is decided above a single node, kept in SQL.
//!
//! [`Control`] holds seven parts. Each may use those above it in this table, and no others.
//!
//! | Part | Decides | Its tables |
//! |---|---|---|
//! | [`Access`] | Who may ask | `projects`, `keys`, `grants`, `secrets`, `idempotency`, `notes` |
//! | [`Fleet`] | Which node does the work | `nodes`, `replicas`, `objects`, sandbox states |
//! | [`Operations`] | What became of a request | `operations` |
//! | [`Templates`] | What sandboxes start from | `template_*`, `boots`, `build_*`, `uploads` |
//! | [`Volumes`] | The folders that sandboxes share | `volumes`, `volume_mounts` |
//! | [`Sandboxes`] | Everything about one sandbox | `sandboxes`, `checkpoints`, `steps`, `history`, `ports` |
//! | [`Events`] | Who hears of each change | `events`, `webhooks` |
//!
//! A method takes the [`Caller`], who has the route's [`Permission`], or a sandbox that the caller
//! has [`Selected`], and returns one of the API's objects. SQL that several parts need is in
//! `tables`. It suits both SQLite, with which [`Standalone`] starts, and PostgreSQL.

mod access;
mod backup;
mod caller;
mod control;
mod data_dir;
mod database;
mod db;
mod events;
mod fleet;
mod import;
mod installation;
mod operations;
mod policy;
mod replica;
mod sandboxes;
mod selected;
mod standalone;
mod tables;
mod tasks;
mod templates;
mod tickets;
mod upkeep;
mod vault;
mod volumes;

pub use access::Access;
pub use access::grants::{Grant, Principal};
pub use access::idempotency::Claim;
pub use access::keys::holds_key;
pub use backup::{backup, restore};
pub use caller::{Caller, Permission};
pub use control::{Control, Totals};
pub use data_dir::{DataDir, Role};
pub use events::{E2bQuery, E2bWebhook, EventCounts, EventQuery, EventReader, Events};
pub use fleet::Fleet;
pub use import::import;
pub use operations::Operations;
pub use policy::policy_tag;
pub use replica::ReplicaConfig;
pub use sandboxes::Sandboxes;
pub use sandboxes::diff::Span;
pub use sandboxes::ports::{Exposed, PORT_TOKEN_PREFIX, PortSettings};
pub use selected::Selected;
pub use standalone::{Standalone, host_name};
pub use tables::sandboxes::Filter;
pub use tables::template_version::{BASE, E2B_BASE, INTERPRETER};
pub use tables::usage::UsageStep;
pub use templates::Templates;
pub use templates::is_built_in;
pub use volumes::Volumes;
