//! A node as control sees it, whether it is in the same process or on another machine.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use warren_gateway::{Gateway, Rules};
use warren_model::{Code, Decision, NetworkLog, Policy, Result, Size, Vmm};

use crate::host::Platform;
use crate::machines::Machines;
use crate::records::bytes_per_s;
use crate::{
    Captured, Ceilings, Contents, Defaults, Flavour, Guest, Host, Node, Progress, RecordStore,
    StandbyCounts, Standing, Submission, Waking,
};

/// Sandboxes share their template's memory and seldom touch all of their own, so their sizes may
/// add up to this many times the host's.
const DEFAULT_OVERCOMMIT: u64 = 5;
/// How many of the checkpoints that it has launched lately a node tells of.
const CACHED_REPORTED: usize = 32;

/// A submission that has its place in a sandbox's queue. It is carried out whether or not this is
/// awaited, which yields the sandbox's state after it.
pub type Pending = BoxFuture<'static, Result<Standing>>;

#[async_trait]
pub trait NodeApi: Send + Sync {
    async fn submit(&self, sandbox: &str, submission: Submission) -> Result<Pending>;

    async fn guest(&self, sandbox: &str, waking: Waking) -> Result<Guest>;

    /// Waits up to `wait` for there to be a decision numbered above `after`.
    async fn network_log(
        &self,
        sandbox: &str,
        after: u64,
        limit: usize,
        wait: Duration,
    ) -> Result<NetworkLog>;

    /// A throwaway VM with each checkpoint's files, its workload frozen and no way out.
    async fn inspect(
        &self,
        project: &str,
        checkpoints: &[String],
        defaults: &Defaults,
    ) -> Result<Vec<Guest>>;

    /// Boots a checkpoint's disk. Without an allowance it has no network.
    async fn build_vm(
        &self,
        tenant: Tenant,
        disk: &str,
        size: Size,
        build_network: Option<BuildNetwork>,
    ) -> Result<Box<dyn BuildVm>>;

    async fn checkpoint(&self, wanted: Wanted, progress: Option<Progress>) -> Result<Captured>;
}

/// A VM in which a template is built or booted. Dropping it ends the VM, also during a call.
#[async_trait]
pub trait BuildVm: Send + Sync {
    fn guest(&self) -> &Guest;

    /// With memory, the VM is warmed first and ended afterwards. Without, it runs on.
    async fn capture(&self, contents: Contents) -> Result<Captured>;

    /// What the gateway has refused it so far.
    async fn refusals(&self) -> Result<Vec<Decision>>;
}

/// The project for which a build VM works.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tenant {
    pub project: String,
    pub ceilings: Ceilings,
}

/// What a build's VM may reach.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BuildNetwork {
    pub policy: Policy,
    /// Shown to the record store, for the project's secrets.
    pub ticket: String,
}

/// A checkpoint that takes no VM to get.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Wanted {
    /// It is described as adding no bytes.
    Existing(String),
    CopyOf(String, Contents),
    EmptyDisk,
    Debian(Flavour),
}

/// What a node is, and how it is doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub vmm: Vmm,
    pub vmm_version: String,
    pub cpu: String,
    /// Its VMM, CPU and kernel, as the checkpoints that it makes record them.
    pub series: String,
    /// The formats of memory that its older VMMs read, too.
    #[serde(default)]
    pub formats: Vec<String>,
    /// See [`Host::fingerprint`].
    pub fingerprint: String,
    pub memory_mib: u64,
    /// The most that the sizes of its running sandboxes may add up to.
    pub capacity_mib: u64,
    pub reflinks: bool,
    /// Whether it has the memory and disk for one more VM now.
    pub has_room: bool,
    pub object_store_fails: bool,
    pub vms: u32,
    pub store_free_bytes: u64,
    pub standbys: StandbyCounts,
    pub cached: Vec<String>,
    #[serde(default)]
    pub damaged_layers: u64,
    /// Of all its interfaces, which no guest of the cluster may reach.
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
}

impl Report {
    /// Whether the node can load memory that was saved with `series`.
    pub fn loads(&self, series: &str) -> bool {
        let (saved, here) = (Platform::parse(series), Platform::parse(&self.series));
        (saved.format == here.format || self.formats.contains(&saved.format))
            && saved.obstacle_on(&here).is_none()
    }
}

/// The node in this process.
pub struct Local {
    pub node: Arc<Node>,
    pub host: Arc<Host>,
    capacity_mib: u64,
}

impl Local {
    pub fn capacity_mib(host: &Host, chosen: Option<u64>) -> u64 {
        chosen.unwrap_or(host.memory_mib() * DEFAULT_OVERCOMMIT)
    }

    pub fn new(
        host: Arc<Host>,
        records: Arc<dyn RecordStore>,
        gateway: Gateway,
        capacity_mib: u64,
    ) -> Arc<Self> {
        Arc::new(Self { node: Node::new(host.clone(), records, gateway), host, capacity_mib })
    }

    pub fn report(&self) -> Report {
        let host = &self.host;
        Report {
            vmm: host.vmm(),
            vmm_version: host.vmm_version().into(),
            cpu: host.cpu().into(),
            series: host.series(),
            formats: host.formats(),
            fingerprint: host.fingerprint().into(),
            memory_mib: host.memory_mib(),
            capacity_mib: self.capacity_mib,
            reflinks: host.has_reflinks(),
            has_room: host.check_room().is_ok(),
            object_store_fails: false,
            vms: host.vm_count(),
            store_free_bytes: host.store_free_bytes(),
            standbys: host.standby_counts(),
            cached: host.recently_used().into_iter().take(CACHED_REPORTED).collect(),
            damaged_layers: host.store().damaged_layers() as u64,
            addresses: Vec::new(),
        }
    }
}

#[async_trait]
impl NodeApi for Local {
    async fn submit(&self, sandbox: &str, submission: Submission) -> Result<Pending> {
        Ok(self.node.submit(sandbox, submission).boxed())
    }

    async fn guest(&self, sandbox: &str, waking: Waking) -> Result<Guest> {
        self.node.guest(sandbox, waking).await
    }

    async fn network_log(
        &self,
        sandbox: &str,
        after: u64,
        limit: usize,
        wait: Duration,
    ) -> Result<NetworkLog> {
        let network = self.node.networks.of(sandbox).await?;
        let following = tokio::time::timeout(wait, network.log().follow(after, limit));
        let page = following.await.unwrap_or_else(|_| network.log().page(after, limit));
        let next_cursor = page.next.to_string();
        Ok(NetworkLog { items: page.decisions, next_cursor, missed: page.missed })
    }

    async fn inspect(
        &self,
        project: &str,
        checkpoints: &[String],
        defaults: &Defaults,
    ) -> Result<Vec<Guest>> {
        self.host.inspect(project, checkpoints, defaults).await
    }

    async fn build_vm(
        &self,
        tenant: Tenant,
        disk: &str,
        size: Size,
        build_network: Option<BuildNetwork>,
    ) -> Result<Box<dyn BuildVm>> {
        let network = build_network.map(|BuildNetwork { policy, ticket }| {
            let network = self.node.networks.for_build(ticket);
            // Control has checked it. In doubt, all is refused.
            network.set_policy(Rules::new(policy).unwrap_or_default());
            network.set_rate(bytes_per_s(0, tenant.ceilings.network_mib_per_s));
            network
        });
        Ok(Box::new(self.host.build_vm(tenant, disk, size, network).await?))
    }

    async fn checkpoint(&self, wanted: Wanted, progress: Option<Progress>) -> Result<Captured> {
        match wanted {
            Wanted::Existing(id) => self.host.hold(&id).await,
            Wanted::CopyOf(id, contents) => self.host.copy(&id, contents).await,
            Wanted::EmptyDisk => self.host.empty_disk().await,
            Wanted::Debian(flavour) => {
                let to_log = move |step: &str| tracing::info!(%flavour, "{step}");
                let building =
                    self.host.build_debian(flavour, progress.unwrap_or(Arc::new(to_log)));
                building.await.map_err(|error| Code::BuildFailed.because(format!("{error:#}")))
            }
        }
    }
}
