//! Assembles the control plane, and shuts it down.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use warren_admission::ServerAdmission;
use warren_gateway::{Gateway, IpNet};
use warren_model::{IdKind, Result, State};

use crate::access::keys;
use crate::database::Database;
use crate::db::{Lock, Pools};
use crate::fleet::Nodes;
use crate::installation::Installation;
use crate::tables::{replicas, sandboxes};
use crate::tasks::Tasks;
use crate::tickets::Tickets;
use crate::{Access, DataDir, Fleet, Operations, Sandboxes, Templates};

/// How long a replica that is stopping lets its operations run. Other replicas take over the rest.
const SHUTDOWN_TIME: Duration = Duration::from_secs(30);

pub struct Control {
    pub access: Arc<Access>,
    pub sandboxes: Arc<Sandboxes>,
    pub templates: Arc<Templates>,
    pub operations: Arc<Operations>,
    pub fleet: Arc<Fleet>,
    pub admission: Arc<ServerAdmission>,
    pub(crate) db: Arc<Database>,
    pub(crate) tasks: Tasks,
    /// This process's id among the replicas. It is new at each start.
    pub(crate) replica: String,
    _data_dir_lock: File,
}

#[derive(Clone, Debug)]
pub struct Totals {
    pub sandboxes: Vec<(State, u64)>,
    pub store_free_bytes: u64,
    pub damaged_layers: u64,
}

/// Control before it has any nodes, which need its database and its gateway in order to start.
pub(crate) struct ControlBuilder {
    pub db: Arc<Database>,
    pub gateway: Gateway,
    data_dir: DataDir,
    installation_key: String,
    lock: File,
}

impl ControlBuilder {
    pub(crate) async fn new(
        (data_dir, lock): (DataDir, File),
        db: Pools,
        installation: &Installation,
        allow_internal: Vec<IpNet>,
    ) -> anyhow::Result<Self> {
        let (vault, tickets) = (installation.vault()?, Tickets::new(&installation.key));
        let gateway = warren_gateway::Config::from_env(installation.authority()?, allow_internal)?;
        let mut tx = db.write_with(&[Lock::Installation, Lock::Sessions]).await?;
        keys::install_first(&mut tx, &installation.admin_key).await?;
        tx.commit().await?;
        let db = Arc::new(Database { pools: db, vault, tickets, garbage: Notify::new() });
        let (gateway, installation_key) = (Gateway::new(gateway)?, installation.key.clone());
        Ok(Self { db, gateway, data_dir, installation_key, lock })
    }

    pub(crate) fn build(self, nodes: Nodes) -> Arc<Control> {
        let Self { db, gateway, data_dir, installation_key, lock } = self;
        let (replica, tasks) = (IdKind::Replica.generate(), Tasks::default());
        let admission = Arc::new(ServerAdmission::default());
        let access = Arc::new(Access::new(db.clone(), replica.clone(), installation_key));
        let fleet = Arc::new(Fleet::new(db.clone(), nodes));
        let operations =
            Arc::new(Operations::new(db.clone(), fleet.clone(), tasks.clone(), replica.clone()));
        let templates = Arc::new(Templates::new(
            db.clone(),
            fleet.clone(),
            operations.clone(),
            admission.clone(),
            tasks.clone(),
            gateway,
            data_dir.path(),
        ));
        let sandboxes = Arc::new(Sandboxes {
            db: db.clone(),
            access: access.clone(),
            fleet: fleet.clone(),
            operations: operations.clone(),
            templates: templates.clone(),
            admission: admission.clone(),
            tasks: tasks.clone(),
        });
        Arc::new(Control {
            access,
            sandboxes,
            templates,
            operations,
            fleet,
            admission,
            db,
            tasks,
            replica,
            _data_dir_lock: lock,
        })
    }
}

impl Control {
    /// Waits for running operations. A single machine also pauses every sandbox, which ends their
    /// streams.
    pub async fn shut_down(&self) -> Result<()> {
        if let Some(local) = self.fleet.local() {
            let paused = local.shut_down().await;
            self.tasks.stop().await;
            local.close().await;
            self.db.close().await;
            return paused;
        }
        let _ = tokio::time::timeout(SHUTDOWN_TIME, self.tasks.stop()).await;
        self.fleet.cluster().inspect(|cluster| cluster.left.cancel());
        // If this fails, the other replicas notice within one lease.
        let leaving =
            async { replicas::remove(&mut *self.db.autocommit().await?, &self.replica).await };
        let _ = leaving.await;
        Ok(())
    }

    pub async fn totals(&self) -> Result<Totals> {
        let sandboxes = sandboxes::count_by_state(&mut *self.db.read().await?).await?;
        let reports = self.fleet.reports();
        let store_free_bytes = reports.iter().map(|report| report.store_free_bytes).sum();
        let damaged_layers = reports.iter().map(|report| report.damaged_layers).sum();
        Ok(Totals { sandboxes, store_free_bytes, damaged_layers })
    }
}
