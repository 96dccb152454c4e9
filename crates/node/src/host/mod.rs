//! This machine: its store, its VMM and its guest kernel, and real VMs made from them.

mod build_vm;
mod capture;
mod checkpoints;
mod config;
mod export;
mod facts;
mod fence;
mod inspect;
mod launch;
mod machine;
mod mounts;
mod origin;
mod paging;
mod pressure;
mod real_machines;
mod setup;
mod spare_pool;
mod spares;
mod standbys;
mod survey;
mod trial;
mod uplink;
mod vmms;
mod volumes;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use warren_admission::NodeAdmission;
use warren_model::{CheckpointId, Code, Result, Size, VmId};
use warren_store::{Checkpoint, Store};
use warren_vmm::{Cgroups, Pager, Vm};

pub use self::config::{HostConfig, VmmChoice};
pub use self::origin::Origin;
pub(crate) use self::real_machines::RealMachines;
use self::spare_pool::SparePool;
pub use self::survey::{Finding, Survey, Verdict, survey};
use self::vmms::Vmms;
use crate::admission::memory::Memory;
use crate::admission::shares::Shares;
use crate::errors::Explain;

/// The id prefix of checkpoints that hold a kernel's modules. They are never collected: there is
/// one for each kernel that the installation has had, and any saved memory may need its own.
const MODULES_PREFIX: &str = "modules";
/// The wait between attempts to remove a VM, which fail while the host is out of descriptors.
const DISCARD_RETRY: Duration = Duration::from_secs(2);

pub struct Host {
    store: Arc<Store>,
    /// Holds a directory for each VM.
    vms: PathBuf,
    cgroups: Cgroups,
    vmms: Vmms,
    /// Started at first need, and again if it dies.
    pager: Mutex<Option<Arc<Pager>>>,
    spares: Mutex<SparePool>,
    guest: warren_guest_image::Guest,
    guest_directory: PathBuf,
    mirror: warren_guest_image::Mirror,
    modules: Checkpoint,
    memory_mib: u64,
    standby_memory_mib: u64,
    /// The certificate of the gateway's CA, as PEM.
    authority: String,
    /// The line by which a guest's ssh trusts the gateway.
    known_host: String,
    fingerprint: String,
    pub(crate) admission: NodeAdmission,
    pub(crate) volumes: volumes::HostVolumes,
    memory: Memory,
    shares: Shares,
    /// Whether only the reserve is left of the store's disk.
    is_full: watch::Sender<bool>,
    base_builds: Arc<tokio::sync::Mutex<()>>,
    origin: OnceLock<Arc<dyn Origin>>,
    uses: Uses,
    frozen: watch::Sender<bool>,
    background: TaskTracker,
    closing: CancellationToken,
}

impl Host {
    pub fn vmm(&self) -> warren_model::Vmm {
        self.vmms.current.kind()
    }

    pub fn vmm_version(&self) -> &str {
        self.vmms.current.version()
    }

    pub fn cpu(&self) -> &str {
        self.vmms.cpu()
    }

    pub fn memory_mib(&self) -> u64 {
        self.memory_mib
    }

    /// Changes with the VMM, the CPU, the host or guest kernel, the agent or the gateway's CA, so
    /// that templates are booted afresh.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// This host's [`warren_node_api::Platform`], as text.
    pub(crate) fn series(&self) -> String {
        self.vmms.platform().to_string()
    }

    pub(crate) fn formats(&self) -> Vec<String> {
        self.vmms.formats()
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.store
    }

    pub fn has_reflinks(&self) -> bool {
        self.store.filesystem().has_reflinks()
    }

    pub fn store_free_bytes(&self) -> u64 {
        self.store.filesystem().free_bytes()
    }

    pub fn vm_count(&self) -> u32 {
        self.vm_ids().len().saturating_sub(self.spares.lock().count()) as u32
    }

    /// Whether this host could ever run a VM of that size.
    pub fn check_fits(&self, size: Size) -> Result<()> {
        if u64::from(size.memory_mib) > self.memory_mib {
            return Err(Code::InvalidRequest.because(format!(
                "`memory_mib` is {}, and the host has only {}",
                size.memory_mib, self.memory_mib
            )));
        }
        Ok(())
    }

    /// Fails if the host lacks the memory or disk for one more VM now.
    pub fn check_room(&self) -> Result<()> {
        self.memory.check_room(0)?;
        self.store.filesystem().check_room(0).explain()
    }

    pub(crate) fn until_closed(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.background.spawn(self.closing.clone().run_until_cancelled_owned(work));
    }

    /// Ends throwaway VMs and background work. Sandboxes' VMs are left alone.
    async fn close(&self) {
        self.closing.cancel();
        self.background.close();
        self.background.wait().await;
        self.end_spares().await;
        self.pager.lock().take();
    }

    async fn discard(&self, vm: &VmId) {
        let (cgroups, directory) = (self.cgroups, self.vms.join(vm.as_str()));
        if let Err(error) = Vm::destroy(cgroups, &directory).await {
            tracing::error!(%vm, %error, "a VM is not wholly gone yet");
            self.until_closed(async move {
                while Vm::destroy(cgroups, &directory).await.is_err() {
                    tokio::time::sleep(DISCARD_RETRY).await;
                }
            });
        }
    }

    async fn thawed(&self) {
        // This fails only once the sender is gone, and `self` has it.
        let _ = self.frozen.subscribe().wait_for(|frozen| !frozen).await;
    }

    fn vm_ids(&self) -> Vec<VmId> {
        let entries = std::fs::read_dir(&self.vms).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into()).collect()
    }
}

/// When each checkpoint in the store was last used.
pub(super) type Uses = Mutex<HashMap<CheckpointId, Instant>>;
