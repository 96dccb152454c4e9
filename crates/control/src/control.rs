//! Starting and stopping the server's core.

use std::collections::HashSet;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use warren_cluster::derive_key;
use warren_gateway::{Gateway, IpNet};
use warren_model::{IdKind, Result, State};
use warren_node::{Host, HostConfig, Local, Mirror, ServerAdmission, Survey, VmmChoice};
use warren_node_api::{Progress, Request};

use crate::boots::Booting;
use crate::builds::{Builds, Uploads};
use crate::database::Database;
use crate::db::{Connection, Pools};
use crate::fleet::{ChosenNode, Fleet};
use crate::grants::OpenRequests;
use crate::installation::Installation;
use crate::operations::Underway;
use crate::records::{NodeIdentity, NodeRecords, WritingNode};
use crate::tables::{replicas, sandboxes};
use crate::tickets::Tickets;
use crate::{DataDir, Role, keys};

#[derive(Clone, Debug)]
pub struct Config {
    pub data_dir: DataDir,
    pub vmm: VmmChoice,
    /// In place of Debian's.
    pub kernel: Option<PathBuf>,
    /// In place of the one on `PATH`, or the official release.
    pub firecracker: Option<PathBuf>,
    pub mirror: Mirror,
    /// The most that the sizes of running sandboxes may add up to.
    pub memory_capacity_mib: Option<u64>,
    /// The most that VMs launched ahead of need may take. 0 turns them off.
    pub standby_memory_mib: Option<u64>,
    /// Internal addresses that policies may reach all the same.
    pub allow_internal: Vec<IpNet>,
}

impl Config {
    pub fn host(&self) -> HostConfig {
        let Self { data_dir, vmm, kernel, firecracker, mirror, standby_memory_mib, .. } =
            self.clone();
        HostConfig {
            store: data_dir.store(),
            guest: data_dir.guest(),
            vmm,
            kernel,
            firecracker,
            mirror,
            standby_memory_mib,
        }
    }
}

/// What this host can do, and how to mend what it cannot. Changes nothing.
pub async fn survey(config: &Config) -> Survey {
    warren_node::survey(&config.host()).await
}

#[derive(Clone, Debug)]
pub struct Totals {
    pub sandboxes: Vec<(State, u64)>,
    pub store_free_bytes: u64,
    pub damaged_layers: u64,
}

pub struct Control {
    pub(crate) db: Arc<Database>,
    pub(crate) fleet: Fleet,
    /// New at each start.
    pub(crate) replica: String,
    pub(crate) underway: Underway,
    /// Its rule for addresses is that for images' registries too.
    pub(crate) gateway: Gateway,
    pub(crate) booting: Booting,
    pub(crate) builds: Builds,
    pub admission: ServerAdmission,
    pub(crate) open_requests: OpenRequests,
    pub(crate) uploads: Uploads,
    /// The subjects of the upkeep that is under way.
    pub(crate) active_jobs: Mutex<HashSet<String>>,
    pub(crate) tasks: TaskTracker,
    pub(crate) stopping: CancellationToken,
    installation_key: String,
    _lock: File,
}

/// All that control needs but nodes.
pub(crate) struct Ground {
    pub db: Arc<Database>,
    gateway: Gateway,
    data_dir: DataDir,
    installation_key: String,
    lock: File,
}

impl Ground {
    pub(crate) async fn prepare(
        (data_dir, lock): (DataDir, File),
        db: Pools,
        installation: &Installation,
        allow_internal: Vec<IpNet>,
    ) -> anyhow::Result<Self> {
        let (vault, tickets) = (installation.vault()?, Tickets::new(&installation.key));
        let gateway = warren_gateway::Config::from_env(installation.authority()?, allow_internal)?;
        let mut tx = db.write().await?;
        keys::install_first(&mut tx, &installation.admin_key).await?;
        tx.commit().await?;
        let db = Arc::new(Database { pools: db, vault, tickets, garbage: Notify::new() });
        let (gateway, installation_key) = (Gateway::new(gateway)?, installation.key.clone());
        Ok(Self { db, gateway, data_dir, installation_key, lock })
    }

    pub(crate) fn with(self, fleet: Fleet) -> Arc<Control> {
        Arc::new(Control {
            db: self.db,
            fleet,
            replica: IdKind::Replica.generate(),
            underway: Underway::default(),
            gateway: self.gateway,
            booting: Booting::default(),
            builds: Builds::default(),
            admission: ServerAdmission::default(),
            open_requests: OpenRequests::default(),
            uploads: Uploads::new(self.data_dir.path().into()),
            active_jobs: Mutex::default(),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
            installation_key: self.installation_key,
            _lock: self.lock,
        })
    }
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

impl Control {
    /// For one machine. Sets up whatever the data directory lacks, and takes over the VMs and
    /// operations that an earlier server left. It is safe to interrupt. Dropping the result leaves
    /// all VMs running.
    pub async fn open(config: Config, progress: Progress) -> anyhow::Result<Arc<Self>> {
        let (host_config, data_dir) = (config.host(), config.data_dir);
        let lock = data_dir.lock()?;
        data_dir.adopt(Role::Alone)?;
        let installation = Installation::from_files(&data_dir)?;
        let db = Pools::open(&data_dir.database()).await?;
        let ground =
            Ground::prepare((data_dir, lock), db, &installation, config.allow_internal).await?;

        let host = Host::open(host_config, ground.gateway.authority(), progress.clone()).await?;
        let (name, capacity_mib) =
            (host_name(), Local::capacity_mib(&host, config.memory_capacity_mib));
        let writer = WritingNode {
            name: name.clone(),
            vmm: host.vmm(),
            capacity_mib,
            takes_sandboxes: true,
        };
        let records =
            Arc::new(NodeRecords { db: ground.db.clone(), identity: NodeIdentity::Local(writer) });
        let local = Local::new(host, records, ground.gateway.clone(), capacity_mib);
        let place = ChosenNode::new(&name, &local.report(), local.clone());
        let control = ground.with(Fleet::One(local.clone(), place));

        control.ensure_base(Some(progress)).await?;
        control.end_interrupted_operations().await?;
        let mut tx = control.db.write().await?;
        sandboxes::give_all_to(&mut tx, &name).await?;
        let unsettled = sandboxes::unsettled(&mut tx, &name).await?;
        tx.commit().await?;
        let reconciled = local.node.reconcile(unsettled).await;
        let upkeep = control.clone();
        control.in_background(async move {
            tokio::join!(upkeep.keep_up(), upkeep.keep_collecting(&local.host, reconciled));
        });
        Ok(control)
    }

    pub(crate) fn in_background(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(work));
    }

    /// Lets operations end. One machine pauses every sandbox too, which ends their streams.
    pub async fn shut_down(&self) -> Result<()> {
        let stopped = match &self.fleet {
            Fleet::One(local, _) => {
                let paused = local.node.pause_all(Request::Shutdown).await;
                self.end_tasks().await;
                local.host.close().await;
                paused
            }
            Fleet::Many(cluster) => return self.leave_cluster(cluster).await,
        };
        self.db.close().await;
        stopped
    }

    pub(crate) async fn end_tasks(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// A secret of this installation, the same at every replica and after every restart.
    pub fn derived_key(&self, purpose: &str) -> [u8; 32] {
        derive_key(self.installation_key.as_bytes(), purpose)
    }

    pub(crate) async fn living_replicas(&self, db: &mut Connection) -> Result<HashSet<String>> {
        let others = replicas::all(db).await?.into_iter().map(|(id, _)| id);
        Ok(others.chain([self.replica.clone()]).collect())
    }

    pub async fn totals(&self) -> Result<Totals> {
        let sandboxes = sandboxes::count_by_state(&mut *self.db.read().await?).await?;
        let reports = self.reports();
        let store_free_bytes = reports.iter().map(|report| report.store_free_bytes).sum();
        let damaged_layers = reports.iter().map(|report| report.damaged_layers).sum();
        Ok(Totals { sandboxes, store_free_bytes, damaged_layers })
    }
}
