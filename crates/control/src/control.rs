//! Starting and stopping the server's core.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use jiff::Timestamp;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use warren_gateway::{Gateway, IpNet};
use warren_model::{NodeInfo, Result, State, Vmm, random_bytes};
use warren_node::{Host, HostConfig, Node, Progress, Survey, VmmChoice};

use crate::books::Books;
use crate::boots::Booting;
use crate::builds::{Builds, Uploads};
use crate::data_dir::read_or_make;
use crate::db::Db;
use crate::operations::Underway;
use crate::tables::sandboxes;
use crate::vault::Vault;
use crate::{DataDir, keys, network, quotas};

/// Sandboxes share their template's memory and seldom touch all of their own, so their sizes may
/// add up to this many times the host's.
const DEFAULT_OVERCOMMIT: u64 = 5;

#[derive(Clone, Debug)]
pub struct Config {
    pub data_dir: DataDir,
    pub vmm: VmmChoice,
    /// In place of Debian's.
    pub kernel: Option<PathBuf>,
    /// In place of the one on `PATH`, or the official release.
    pub firecracker: Option<PathBuf>,
    /// The most that the sizes of running sandboxes may add up to.
    pub memory_capacity_mib: Option<u64>,
    /// The most that VMs launched ahead of need may take. 0 turns them off.
    pub standby_memory_mib: Option<u64>,
    /// Internal addresses that policies may reach all the same.
    pub allow_internal: Vec<IpNet>,
}

impl Config {
    fn host(&self) -> HostConfig {
        let Self { data_dir, vmm, kernel, firecracker, standby_memory_mib, .. } = self.clone();
        HostConfig {
            store: data_dir.store(),
            guest: data_dir.guest(),
            vmm,
            kernel,
            firecracker,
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
}

pub struct Control {
    pub(crate) books: Arc<Books>,
    pub(crate) host: Arc<Host>,
    pub(crate) node: Arc<Node>,
    pub(crate) underway: Underway,
    pub(crate) gateway: Gateway,
    pub(crate) booting: Booting,
    pub(crate) builds: Builds,
    pub(crate) uploads: Uploads,
    pub(crate) tasks: TaskTracker,
    pub(crate) stopping: CancellationToken,
    pub(crate) started_at: Timestamp,
    installation_key: String,
    _lock: File,
}

impl Control {
    /// Sets up whatever the data directory lacks, and takes over the VMs and operations that an
    /// earlier server left. It is safe to interrupt. Dropping the result leaves all VMs running.
    pub async fn open(config: Config, progress: Progress) -> anyhow::Result<Arc<Self>> {
        let Config { data_dir, memory_capacity_mib, .. } = &config;
        let lock = data_dir.lock()?;
        data_dir.adopt()?;
        let installation_key =
            read_or_make(&data_dir.installation_key(), || hex::encode(random_bytes::<32>()))?;
        let admin_key = read_or_make(&data_dir.admin_key(), keys::generate)?;
        anyhow::ensure!(
            installation_key.len() >= 64 && admin_key.len() >= 32,
            "admin.key or installation.key is too short to be safe; delete it, and a new one is made"
        );
        let vault = Vault::load(&data_dir.secrets_key())?;
        let gateway = network::gateway(&config)?;
        let db = Db::open(&data_dir.database()).await?;
        let mut tx = db.write().await?;
        keys::install_first(&mut tx, &admin_key).await?;
        tx.commit().await?;

        let host = Host::open(config.host(), gateway.authority(), progress.clone()).await?;
        let books = Arc::new(Books {
            db,
            vault,
            node: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            vmm: host.vmm(),
            capacity_mib: memory_capacity_mib.unwrap_or(host.memory_mib() * DEFAULT_OVERCOMMIT),
            garbage: Notify::new(),
        });
        let control = Arc::new(Self {
            node: Node::new(host.clone(), books.clone(), gateway.clone()),
            books,
            host,
            underway: Underway::default(),
            gateway,
            booting: Booting::default(),
            builds: Builds::new(),
            uploads: Uploads::new(data_dir.path().into()),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
            started_at: Timestamp::now(),
            installation_key,
            _lock: lock,
        });

        control.ensure_base(progress).await.context("cannot build the base template")?;
        control.end_interrupted_operations().await?;
        let unsettled = sandboxes::unsettled(&mut *control.books.db.read().await?).await?;
        let reconciled = control.node.reconcile(unsettled).await;
        control.tasks.spawn(
            control.stopping.clone().run_until_cancelled_owned(control.clone().keep_up(reconciled)),
        );
        Ok(control)
    }

    /// Pauses every sandbox and lets operations end. Streams end as their sandboxes pause.
    pub async fn shut_down(&self) -> Result<()> {
        let paused = self.node.pause_all().await;
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.host.close().await;
        self.books.db.close().await;
        paused
    }

    /// A secret of this installation, to derive keys for signing from.
    pub fn installation_key(&self) -> &[u8] {
        self.installation_key.as_bytes()
    }

    pub fn vmm(&self) -> Vmm {
        self.books.vmm
    }

    pub async fn nodes(&self) -> Result<Vec<NodeInfo>> {
        let standbys = self.host.standby_counts();
        Ok(vec![NodeInfo {
            name: self.books.node.clone(),
            vmm: self.books.vmm,
            vmm_version: self.host.vmm_version().to_owned(),
            cpu: self.host.cpu().to_owned(),
            vms: self.host.vm_count(),
            memory_reserved_mib: quotas::reserved_mib(&mut *self.books.db.read().await?).await?,
            memory_capacity_mib: self.books.capacity_mib,
            reflinks: self.host.has_reflinks(),
            standbys: standbys.ready,
            standbys_starting: standbys.starting,
            standby_hits: standbys.hits,
            standby_misses: standbys.misses,
        }])
    }

    pub async fn totals(&self) -> Result<Totals> {
        let sandboxes = sandboxes::count_by_state(&mut *self.books.db.read().await?).await?;
        Ok(Totals { sandboxes, store_free_bytes: self.host.store_free_bytes() })
    }
}
