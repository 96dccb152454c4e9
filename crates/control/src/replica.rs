//! Starting control as one replica of a cluster, with PostgreSQL and nodes on other machines.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use warren_cluster::{Link, Settings, derive_key};
use warren_gateway::IpNet;

use crate::control::ControlBuilder;
use crate::data_dir::write_private;
use crate::db::{Lock, Pools};
use crate::fleet::Nodes;
use crate::fleet::cluster::Cluster;
use crate::installation::Installation;
use crate::tables::replicas;
use crate::upkeep::Upkeep;
use crate::{Control, DataDir, Role};

pub struct ReplicaConfig {
    /// Only for scratch files, and a copy of the admin key.
    pub data_dir: DataDir,
    pub database_url: String,
    pub object_store: String,
    pub cluster_key: String,
    /// For key rotation: decrypts the installation's secrets, which `cluster_key` then encrypts
    /// again.
    pub previous_cluster_key: Option<String>,
    /// Replaces the cluster's admin key.
    pub admin_key: Option<String>,
    pub link: Link,
    pub lease: Duration,
    /// How long objects stay after nothing needs them.
    pub object_retention: Duration,
    pub allow_internal: Vec<IpNet>,
}

impl Control {
    /// Starts one replica of a cluster. Nodes connect to `listener`.
    pub async fn open_replica(
        config: ReplicaConfig,
        listener: TcpListener,
    ) -> anyhow::Result<Arc<Self>> {
        let data_dir = config.data_dir;
        let lock = data_dir.lock()?;
        data_dir.adopt(Role::Control)?;
        let db = Pools::connect(&config.database_url).await?;
        let mut tx = db.write_with(&[Lock::Installation]).await?;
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
        let builder =
            ControlBuilder::new((data_dir, lock), db, &installation, config.allow_internal).await?;
        let cluster = Arc::new(Cluster::new(
            builder.db.clone(),
            &config.database_url,
            builder.gateway.clone(),
            config.link.clone(),
            settings,
            config.object_retention,
        )?);
        let control = builder.build(Nodes::Many(cluster.clone()));
        replicas::beat(&mut *control.db.autocommit().await?, &control.replica).await?;
        cluster.refresh().await?;
        cluster.learn_addresses().await?;

        // These two tasks outlive `stopping`, since running operations need them to finish.
        let (node_calls, replica) = (cluster.clone(), control.replica.clone());
        let answer = move |ask, channel| node_calls.clone().answer(ask, channel);
        tokio::spawn(async move { config.link.serve(listener, answer).await });
        tokio::spawn(
            cluster.left.clone().run_until_cancelled_owned(cluster.clone().watch_leases(replica)),
        );
        let upkeep = Upkeep::new(control.clone());
        control.tasks.spawn_until_stopped(async move {
            // The probe logs a failure. A replica must be able to start while the object store is
            // down.
            let _ = tokio::join!(cluster.bucket.probe(), upkeep.run(), upkeep.run_for(&cluster));
        });
        Ok(control)
    }
}
