//! Assembles the control plane, and shuts it down.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use warren_admission::ServerAdmission;
use warren_gateway::{Gateway, IpNet};
use warren_model::{IdKind, Project, Result, State};
use warren_recipe::AddressRule;

use crate::access::{keys, projects};
use crate::database::Database;
use crate::db::{Lock, Pools};
use crate::fleet::Nodes;
use crate::installation::Installation;
use crate::tables::{events, replicas, sandboxes, webhooks};
use crate::tasks::Tasks;
use crate::tickets::Tickets;
use crate::{Access, DataDir, Events, Fleet, Operations, Sandboxes, Templates, Volumes};

/// How long a replica that is stopping lets its operations run. Other replicas take over the rest.
const SHUTDOWN_TIME: Duration = Duration::from_secs(30);

pub struct Control {
    pub access: Arc<Access>,
    pub sandboxes: Arc<Sandboxes>,
    pub templates: Arc<Templates>,
    pub volumes: Arc<Volumes>,
    pub operations: Arc<Operations>,
    pub fleet: Arc<Fleet>,
    pub events: Arc<Events>,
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
    pub projects: Vec<Project>,
    /// By admission queue, in this process and on every node.
    pub waiting: BTreeMap<String, u64>,
    pub failing_webhooks: u64,
}

/// Control before it has any nodes, which need its database and its gateway in order to start.
pub(crate) struct ControlBuilder {
    pub db: Arc<Database>,
    pub gateway: Gateway,
    data_dir: DataDir,
    installation_key: String,
    lock: File,
    /// The newest event from before this start.
    last_event: i64,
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
        let (last_event, _) = events::head(&mut tx).await?;
        keys::install_first(&mut tx, &installation.admin_key).await?;
        tx.commit().await?;
        let db = Arc::new(Database { pools: db, vault, tickets, garbage: Notify::new() });
        let (gateway, installation_key) = (Gateway::new(gateway), installation.key.clone());
        Ok(Self { db, gateway, data_dir, installation_key, lock, last_event })
    }

    pub(crate) fn build(self, nodes: Nodes) -> Arc<Control> {
        let Self { db, gateway, data_dir, installation_key, lock, last_event } = self;
        let (replica, tasks) = (IdKind::Replica.generate(), Tasks::default());
        let admission = Arc::new(ServerAdmission::default());
        let access = Arc::new(Access::new(db.clone(), replica.clone(), installation_key));
        let fleet = Arc::new(Fleet::new(db.clone(), nodes));
        let operations =
            Arc::new(Operations::new(db.clone(), fleet.clone(), tasks.clone(), replica.clone()));
        let addresses = address_rule(gateway);
        let events =
            Arc::new(Events::new(db.clone(), tasks.clone(), addresses.clone(), last_event));
        let templates = Arc::new(Templates::new(
            db.clone(),
            fleet.clone(),
            operations.clone(),
            admission.clone(),
            tasks.clone(),
            addresses,
            data_dir.path(),
        ));
        let volumes = Arc::new(Volumes { db: db.clone(), fleet: fleet.clone() });
        let sandboxes = Arc::new(Sandboxes {
            volumes: volumes.clone(),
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
            volumes,
            operations,
            fleet,
            events,
            admission,
            db,
            tasks,
            replica,
            _data_dir_lock: lock,
        })
    }
}

/// Where image pulls and webhooks may connect. Plain HTTP is permitted only to internal addresses
/// that the operator has allowed.
fn address_rule(gateway: Gateway) -> AddressRule {
    use warren_recipe::Access::{Https, HttpsOrHttp, Refused};
    Arc::new(move |address| match gateway.is_internal(address) {
        false => Https,
        true if gateway.is_opened(address) => HttpsOrHttp,
        true => Refused,
    })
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
        let mut db = self.db.read().await?;
        let sandboxes = sandboxes::count_by_state(&mut db).await?;
        let projects = projects::all_with_use(&mut db).await?;
        let failing_webhooks = webhooks::count_failing(&mut db).await?;
        let reports = self.fleet.reports();
        let store_free_bytes = reports.iter().map(|report| report.store_free_bytes).sum();
        let damaged_layers = reports.iter().map(|report| report.damaged_layers).sum();
        let mut waiting =
            BTreeMap::from(self.admission.waiting().map(|(name, n)| (name.into(), n)));
        for (queue, count) in reports.into_iter().flat_map(|report| report.waiting) {
            *waiting.entry(queue).or_default() += count;
        }
        Ok(Totals {
            sandboxes,
            store_free_bytes,
            damaged_layers,
            projects,
            waiting,
            failing_webhooks,
        })
    }
}
