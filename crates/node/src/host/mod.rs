//! This machine: its store, its VMM and its guest kernel, and real VMs made from them.

mod build_vm;
mod capture;
mod checkpoints;
mod errors;
mod facts;
mod fence;
mod inspect;
mod launch;
mod machine;
mod mounts;
mod pressure;
mod setup;
mod standbys;
mod survey;
mod trial;
mod uplink;
mod vmms;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use warren_admission::NodeAdmission;
use warren_model::{CheckpointId, Code, ProjectId, Result, SandboxId, Size, VmId};
use warren_node_api::{Captured, Contents};
use warren_store::{Checkpoint, Store};
use warren_vmm::{Cgroups, Vm};

pub use self::checkpoints::Origin;
use self::checkpoints::Uses;
pub use self::errors::{Explain, blocking};
use self::machine::RealMachine;
pub use self::setup::{HostConfig, VmmChoice};
use self::standbys::Standbys;
pub use self::survey::{Finding, Survey, Verdict, survey};
use self::vmms::Vmms;
use crate::admission::memory::Memory;
use crate::admission::shares::Shares;
use crate::machines::{Launch, Machine, Machines, Salvaged};

/// Starts the id of each checkpoint that holds a kernel's modules. These are never collected:
/// there is one for each kernel that the installation has had, and any memory may need its own.
const MODULES_PREFIX: &str = "modules";
/// A VM cannot be removed while the host is out of descriptors.
const DISCARD_RETRY: Duration = Duration::from_secs(2);

pub struct Host {
    store: Arc<Store>,
    /// Holds a directory for each VM.
    vms: PathBuf,
    cgroups: Cgroups,
    vmms: Vmms,
    guest: warren_guest_image::Guest,
    guest_directory: PathBuf,
    mirror: warren_guest_image::Mirror,
    modules: Checkpoint,
    memory_mib: u64,
    /// The certificate of the gateway's authority, as PEM.
    authority: String,
    fingerprint: String,
    admission: NodeAdmission,
    memory: Memory,
    shares: Shares,
    /// Whether only the reserve is left of the store's disk.
    is_full: watch::Sender<bool>,
    standbys: Standbys,
    debian_builds: Arc<tokio::sync::Mutex<()>>,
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

    /// Changes with the VMM, the CPU, either kernel, the agent or the gateway's authority, so that
    /// templates are booted afresh.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// The [`Platform`] of the memory that it saves, as text.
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
        self.vm_ids().len() as u32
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

    /// Whether it can take one more VM now.
    pub fn check_room(&self) -> Result<()> {
        self.memory.check_room(0)?;
        self.store.filesystem().check_room(0).explain()
    }

    pub(crate) fn until_closed(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.background.spawn(self.closing.clone().run_until_cancelled_owned(work));
    }

    /// Ends standbys, throwaway VMs and background work. Sandboxes' VMs are left alone.
    pub async fn close(self: &Arc<Self>) {
        self.closing.cancel();
        self.end_standbys(|_, _| true).await;
        self.background.close();
        self.background.wait().await;
    }

    async fn end(self: &Arc<Self>, machine: RealMachine) {
        machine.kill().await;
        self.discard(machine.id()).await;
    }

    fn vm_ids(&self) -> Vec<VmId> {
        let entries = std::fs::read_dir(&self.vms).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into()).collect()
    }
}

#[async_trait]
impl Machines for Arc<Host> {
    async fn launch(&self, launch: Launch<'_>) -> Result<Box<dyn Machine>> {
        Ok(Box::new(launch::launch(self, launch).await?))
    }

    async fn adopt(&self, vm: &VmId, project: &ProjectId) -> Result<Option<Box<dyn Machine>>> {
        let (host, vm, project) = (self.clone(), vm.clone(), project.clone());
        let Some(machine) = blocking(move || RealMachine::adopt(&host, &vm, &project)).await?
        else {
            return Ok(None);
        };
        machine.disk.forget_rate().await;
        // The last server may have died while it had the VM frozen for want of memory.
        if !*self.frozen.borrow() {
            machine.share.controls.thaw();
        }
        Ok(Some(Box::new(machine)))
    }

    async fn salvage(
        &self,
        vm: &VmId,
        base: &CheckpointId,
        size: Size,
    ) -> Result<Option<Salvaged>> {
        let (store, directory, base) =
            (self.store.clone(), self.vms.join(vm.as_str()), self.store.hold(base).ok());
        blocking(move || capture::salvage(&store, &directory, base, size)).await
    }

    async fn copy(&self, checkpoint: &CheckpointId, contents: Contents) -> Result<Captured> {
        let (store, original) = (self.store.clone(), self.obtain(checkpoint).await?);
        blocking(move || capture::copy(&store, &original, contents)).await
    }

    async fn created_at(&self, checkpoint: &CheckpointId) -> Option<Timestamp> {
        Timestamp::from_second(self.manifest_of(checkpoint).await.ok()?.created_unix_ms / 1000).ok()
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

    async fn expect_rollback(
        &self,
        project: &ProjectId,
        sandbox: &SandboxId,
        checkpoint: &CheckpointId,
    ) {
        if let Ok(manifest) = self.manifest_of(checkpoint).await {
            self.stand_by_for_rollback(project, sandbox, checkpoint, manifest.size);
        }
    }

    async fn expect_no_rollback(&self, sandbox: &SandboxId) {
        self.end_standbys(|_, pool| pool.is_for(sandbox)).await;
    }

    async fn discard_all_but(&self, wanted: &HashSet<VmId>) {
        let orphans: Vec<_> = self.vm_ids().into_iter().filter(|vm| !wanted.contains(vm)).collect();
        futures_util::future::join_all(orphans.iter().map(|vm| self.discard(vm))).await;
    }

    async fn thawed(&self) {
        // This fails only once the sender is gone, and `self` has it.
        let _ = self.frozen.subscribe().wait_for(|frozen| !frozen).await;
    }

    async fn short_of_memory(&self) -> Duration {
        loop {
            let least_idle = self.memory.short().await;
            // Standbys go first, since nobody misses them.
            let counts = self.standby_counts();
            if counts.ready + counts.starting == 0 {
                return least_idle;
            }
            let ending = self.end_standbys(|_, _| true);
            let _ = tokio::time::timeout(DISCARD_RETRY, ending).await;
        }
    }
}
