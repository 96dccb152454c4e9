//! Control as one of several replicas, with nodes on other machines.
//!
//! All durable state is in PostgreSQL. `node_cache` is this replica's copy of the nodes,
//! `placement` chooses among them, and `routing` takes a request to its sandbox's node, moving the
//! sandbox if need be. `node_calls` answers the nodes, and `catalogue` indexes what they have put
//! in the object store. `leases` detects failures, and `loss` decides what a sandbox then recovers
//! to.

mod addresses;
mod catalogue;
mod jobs;
mod leases;
mod loss;
mod node_cache;
mod node_calls;
mod nodes;
mod placement;
mod routing;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;
use sqlx::postgres::PgConnectOptions;
use tokio_util::sync::CancellationToken;
use warren_cluster::{Bucket, Link, Settings};
use warren_gateway::Gateway;
use warren_model::SandboxId;

use self::node_cache::NodeCache;
use crate::database::Database;

pub(crate) struct Cluster {
    db: Arc<Database>,
    pub bucket: Bucket,
    gateway: Gateway,
    settings: Settings,
    object_retention: Duration,
    node_cache: NodeCache,
    /// The database's address, as `HOST:PORT`.
    database: String,
    /// The addresses of this machine and of the database.
    own_addresses: Mutex<Vec<IpAddr>>,
    /// A routing cache: the node that last served each sandbox's guest.
    last_node: Mutex<HashMap<SandboxId, String>>,
    /// A node has tried to join since the leases were last checked.
    join_attempted: AtomicBool,
    /// This replica does the background jobs. For a moment two may, which does no harm.
    is_leader: AtomicBool,
    /// Cancelled to stop this replica's heartbeats.
    pub left: CancellationToken,
}

impl Cluster {
    pub(crate) fn new(
        db: Arc<Database>,
        database_url: &str,
        gateway: Gateway,
        link: Link,
        settings: Settings,
        object_retention: Duration,
    ) -> anyhow::Result<Self> {
        let database: PgConnectOptions = database_url.parse()?;
        Ok(Self {
            db,
            bucket: Bucket::open(&settings.object_store, settings.objects_key)?,
            gateway,
            settings,
            object_retention,
            node_cache: NodeCache::new(link),
            database: format!("{}:{}", database.get_host(), database.get_port()),
            own_addresses: Mutex::default(),
            last_node: Mutex::default(),
            join_attempted: AtomicBool::new(false),
            is_leader: AtomicBool::new(false),
            left: CancellationToken::new(),
        })
    }
}
