//! Control as one of several replicas, with nodes on other machines.
//!
//! All that matters is in PostgreSQL. `node_cache` is this replica's copy of the nodes, `placement`
//! chooses among them, and `routing` takes a request to its sandbox's node, moving the sandbox if
//! need be. `node_calls` answers the nodes, and `catalogue` knows what they have put in the object store.
//! `leases` notices who has died, `loss` says what that costs, and `jobs` sees to the rest.

mod addresses;
mod catalogue;
mod import;
mod intent;
mod jobs;
mod leases;
mod loss;
mod node_cache;
mod node_calls;
mod placement;
mod routing;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use warren_cluster::{Bucket, Link, Settings, derive_key};
use warren_gateway::IpNet;
use warren_model::Result;

use self::addresses::database_address;
pub use self::import::import;
pub(crate) use self::intent::Intent;
use self::node_cache::NodeCache;
use crate::control::Ground;
use crate::data_dir::write_private;
use crate::database::Database;
use crate::db::Pools;
use crate::fleet::Fleet;
use crate::installation::Installation;
use crate::tables::replicas;
use crate::{Control, DataDir, Role};

/// For operations to end, once the replica is told to stop. Others take over the rest.
const SHUTDOWN_TIME: Duration = Duration::from_secs(30);

pub struct ReplicaConfig {
    /// Only for scratch files, and a copy of the admin key.
    pub data_dir: DataDir,
    pub database_url: String,
    pub object_store: String,
    pub cluster_key: String,
    /// Opens the database too, which is then sealed with the new key.
    pub previous_cluster_key: Option<String>,
    /// In place of the one that the cluster has.
    pub admin_key: Option<String>,
    pub link: Link,
    pub lease: Duration,
    /// How long objects stay after nothing needs them.
    pub object_retention: Duration,
    pub allow_internal: Vec<IpNet>,
}

pub(crate) struct Cluster {
    db: Arc<Database>,
    pub bucket: Bucket,
    settings: Settings,
    object_retention: Duration,
    node_cache: NodeCache,
    /// As `HOST:PORT`.
    database: String,
    /// Those of this machine, and of the database.
    own_addresses: Mutex<Vec<IpAddr>>,
    /// The node at which each of some sandboxes was last visited.
    last_node: Mutex<HashMap<String, String>>,
    /// A node has tried to join since the last look at the leases.
    join_attempted: AtomicBool,
    /// This replica does the background jobs. For a moment two may, which does no harm.
    is_leader: AtomicBool,
    /// Ends this replica's beats.
    left: CancellationToken,
}

impl Control {
    /// For one replica of a cluster. Nodes call at `listener`.
    pub async fn open_replica(
        config: ReplicaConfig,
        listener: TcpListener,
    ) -> anyhow::Result<Arc<Self>> {
        let data_dir = config.data_dir;
        let lock = data_dir.lock()?;
        data_dir.adopt(Role::Control)?;
        let db = Pools::connect(&config.database_url).await?;
        let mut tx = db.write().await?;
        let found = Installation::load(
            &mut tx,
            &config.cluster_key,
            config.previous_cluster_key.as_deref(),
        )
        .await?;
        let mut installation = found.map_or_else(Installation::generate, Ok)?;
        installation.admin_key = config.admin_key.unwrap_or(installation.admin_key);
        installation.store(&mut tx, &config.cluster_key).await?;
        tx.commit().await?;
        write_private(&data_dir.admin_key(), &format!("{}\n", installation.admin_key))?;

        let settings = Settings {
            authority: installation.authority.clone(),
            object_store: config.object_store,
            objects_key: derive_key(installation.key.as_bytes(), "warren objects 1"),
            lease: config.lease,
        };
        let ground =
            Ground::prepare((data_dir, lock), db, &installation, config.allow_internal).await?;
        let cluster = Arc::new(Cluster {
            db: ground.db.clone(),
            bucket: Bucket::open(&settings.object_store, settings.objects_key)?,
            settings,
            object_retention: config.object_retention,
            node_cache: NodeCache::new(config.link.clone()),
            database: database_address(&config.database_url),
            own_addresses: Mutex::default(),
            last_node: Mutex::default(),
            join_attempted: AtomicBool::new(false),
            is_leader: AtomicBool::new(false),
            left: CancellationToken::new(),
        });
        let control = ground.with(Fleet::Many(cluster.clone()));
        replicas::beat(&mut *control.db.write_at_once().await?, &control.replica).await?;
        cluster.refresh().await?;
        control.learn_addresses(&cluster).await?;

        // These two outlast `stopping`, since operations need them in order to end.
        let (node_calls, replica) = (cluster.clone(), control.replica.clone());
        let answer = move |ask, channel| node_calls.clone().answer(ask, channel);
        tokio::spawn(async move { config.link.serve(listener, answer).await });
        tokio::spawn(
            cluster.left.clone().run_until_cancelled_owned(cluster.clone().watch_leases(replica)),
        );
        let upkeep = control.clone();
        control.in_background(async move {
            // It logs why not. A replica must be able to start while the object store is away.
            let _ =
                tokio::join!(cluster.bucket.probe(), upkeep.keep_up(), upkeep.run_jobs(&cluster));
        });
        Ok(control)
    }

    pub(crate) async fn leave_cluster(&self, cluster: &Cluster) -> Result<()> {
        let _ = tokio::time::timeout(SHUTDOWN_TIME, self.end_tasks()).await;
        cluster.left.cancel();
        // Failing this, the others notice within a lease.
        let leaving =
            async { replicas::remove(&mut *self.db.write_at_once().await?, &self.replica).await };
        let _ = leaving.await;
        Ok(())
    }
}
