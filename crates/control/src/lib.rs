//! Projects, keys, operations and quotas.
//!
//! [`Control`] is all that an API needs: each method takes the caller, or a sandbox that the
//! caller was found to own, and returns one of the API's objects. Intent is stored before it is
//! acted on. The SQL lives in `tables`, and suits both SQLite and PostgreSQL. Nodes are reached
//! through `fleet`, whether there is one in this process or a `cluster` of them.

mod backup;
mod boots;
mod builds;
mod built_in;
mod checkpoints;
mod cluster;
mod control;
mod data_dir;
mod database;
mod db;
mod fleet;
mod grants;
mod guests;
mod idempotency;
mod installation;
mod keys;
mod launches;
mod network;
mod notes;
mod operations;
mod ports;
mod projects;
mod quotas;
mod records;
mod sandboxes;
mod secrets;
mod storage;
mod tables;
mod templates;
mod thinning;
mod tickets;
mod upkeep;
mod vault;

pub use backup::{backup, restore};
pub use built_in::{BASE, INTERPRETER};
pub use cluster::{ReplicaConfig, import};
pub use control::{Config, Control, Totals, host_name, survey};
pub use data_dir::{DataDir, Role};
pub use grants::{Authority, Grant};
pub use idempotency::Claim;
pub use keys::{Caller, holds_key};
pub use network::policy_tag;
pub use ports::{Exposed, PORT_TOKEN_PREFIX, PortSettings};
pub use sandboxes::{Filter, Selected};
pub use warren_gateway::IpNet;
pub use warren_node::{FairSemaphore, Finding, OPEN_REQUESTS, Permit, Survey, Verdict, VmmChoice};
pub use warren_node_api::{
    Attributes, ByteStream, Change, ChangeKind, Details, EntryKind, Event, Events, Guest, Progress,
    Purge, Target, Tunnel, Waking,
};
