//! Setting a host up: programs, store, guest kernel, and the choice of VMM.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use ring::digest::{SHA256, digest};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use warren_admission::NodeAdmission;
use warren_gateway::Authority;
use warren_model::IdKind;
use warren_node_api::{Captured, Progress};
use warren_programs::Need;
use warren_store::{Checkpoint, Filesystem, Store};
use warren_vmm::Cgroups;

use super::config::{HostConfig, OnFailure};
use super::vmms::{self, Vmms};
use super::{Host, MODULES_PREFIX, capture, facts, trial};
use crate::admission::memory::Memory;
use crate::admission::shares::Shares;

pub(super) const KVM_REMEDY: &str = "use bare metal or turn on nested virtualisation, and load kvm_intel or kvm_amd; a container needs --privileged, and a PVM host its own kernel, given with --kernel";

/// The parts of a [`Host`] that do not depend on the choice of VMM.
struct HostBuilder {
    config: HostConfig,
    cgroups: Cgroups,
    store: Arc<Store>,
    vms: PathBuf,
    guest: warren_guest_image::Guest,
    modules: Checkpoint,
}

impl Host {
    pub async fn open(
        config: HostConfig,
        authority: &Authority,
        progress: Progress,
    ) -> Result<Arc<Self>> {
        ensure!(
            rustix::process::geteuid().is_root(),
            "the server needs root, to jail its VMs; run it with sudo"
        );
        let report = progress.clone();
        let builder =
            Arc::new(spawn_blocking(move || HostBuilder::prepare(config, &*report)).await??);
        let host = builder.choose_vmm(authority, &progress).await?;
        host.watch_pressure();
        host.until_closed(host.clone().retire_spares());
        Ok(host)
    }

    /// Builds the disk of the `base` template.
    pub async fn build_base(&self, progress: Progress) -> Result<Captured> {
        // Not in the store, which is mounted `nosuid`, nor in the guest folder, which is backed up.
        let (store, file) = (self.store.clone(), self.guest_directory.with_file_name("base.ext4"));
        let mirror = self.mirror.clone();
        // Two replicas of a cluster may ask at once, and would share that file.
        let permit = self.base_builds.clone().lock_owned().await;
        spawn_blocking(move || {
            let _permit = permit;
            warren_guest_image::build_base_disk(&file, &mirror, &*progress)?;
            progress("Storing the base template");
            let captured =
                capture::import(&store, &IdKind::Checkpoint.generate(), File::open(&file)?)?;
            fs::remove_file(&file)?;
            Ok(captured)
        })
        .await?
    }
}

impl HostBuilder {
    fn prepare(config: HostConfig, progress: warren_guest_image::Progress<'_>) -> Result<Self> {
        warren_programs::provide(Need::Run, progress)?;
        let cgroups = Cgroups::detect()?;
        cgroups.prepare()?;
        let store = Store::open(Filesystem::open(&config.store)?)?;
        let vms = config.store.join("vms");
        fs::create_dir_all(&vms).context("cannot create the VMs' folder")?;

        let guest = warren_guest_image::prepare_guest(
            &config.guest,
            config.kernel.as_deref(),
            &config.mirror,
            progress,
        )?;
        let id = format!("{MODULES_PREFIX}{:.32}", guest.modules_digest);
        if store.hold(&id).is_err() {
            capture::import(&store, &id, File::open(&guest.modules)?)?;
        }
        Ok(Self { modules: store.hold(&id)?, config, cgroups, store, vms, guest })
    }

    async fn choose_vmm(
        self: &Arc<Self>,
        authority: &Authority,
        progress: &Progress,
    ) -> Result<Arc<Host>> {
        if let Some(on_failure) = self.config.on_firecracker_failure() {
            let (builder, report) = (self.clone(), progress.clone());
            let working = async {
                let vmms =
                    spawn_blocking(move || builder.firecracker(on_failure, &*report)).await??;
                let host = self.host(vmms, authority)?;
                trial::try_out(&host, on_failure, progress).await.map(|()| host)
            };
            match working.await {
                Ok(host) => return Ok(host),
                Err(error) if on_failure == OnFailure::Fallback => progress(&format!(
                    "Using QEMU's emulator, since Firecracker cannot run here: {error:#}"
                )),
                Err(error) => bail!(
                    "cannot use Firecracker: {error:#}. `warren doctor` says more. To run under \
                     emulation instead, which is not a security boundary, set WARREN_VMM=qemu"
                ),
            }
        }
        let (builder, progress) = (self.clone(), progress.clone());
        self.host(
            spawn_blocking(move || Vmms::qemu(&builder.config, &*progress)).await??,
            authority,
        )
    }

    fn firecracker(
        &self,
        on_failure: OnFailure,
        progress: warren_guest_image::Progress<'_>,
    ) -> Result<Vmms> {
        match (facts::open_kvm(), on_failure) {
            (Ok(()), _) => {}
            (Err(error), OnFailure::Fallback) => bail!("/dev/kvm cannot be opened: {error}"),
            (Err(error), OnFailure::Error) => {
                bail!("/dev/kvm cannot be opened: {error}; {KVM_REMEDY}")
            }
        }
        let firecracker = match vmms::find_firecracker(&self.config, progress)? {
            Some(found) => found,
            // Such a host runs only kernels that were built for it, so a download would be wasted.
            None if on_failure == OnFailure::Fallback && self.config.kernel.is_none() => {
                bail!("the CPU offers no virtualisation extensions")
            }
            None => vmms::download_firecracker(&self.config, progress)?,
        };
        Vmms::firecracker(firecracker, &self.config)
    }

    fn host(&self, vmms: Vmms, authority: &Authority) -> Result<Arc<Host>> {
        let memory_mib = facts::memory_mib("MemTotal")?;
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let parts = [
            &vmms.platform().to_string(),
            vmms.current.version(),
            &self.guest.fingerprint,
            authority.certificate_pem(),
        ];
        Ok(Arc::new(Host {
            fingerprint: hex::encode(digest(&SHA256, parts.join("\n").as_bytes())),
            authority: authority.certificate_pem().into(),
            known_host: authority.ssh_known_hosts_line(),
            store: self.store.clone(),
            vms: self.vms.clone(),
            cgroups: self.cgroups,
            vmms,
            pager: Default::default(),
            spares: Default::default(),
            guest: self.guest.clone(),
            guest_directory: self.config.guest.clone(),
            mirror: self.config.mirror.clone(),
            modules: self.modules.clone(),
            memory_mib,
            standby_memory_mib: self.config.standby_memory_mib.unwrap_or(memory_mib / 8),
            base_builds: Default::default(),
            origin: Default::default(),
            uses: Default::default(),
            frozen: Default::default(),
            admission: NodeAdmission::new(cpus as u64),
            memory: Memory::new(self.cgroups, facts::memory()?),
            volumes: super::volumes::HostVolumes::new(self.config.volumes.clone()),
            shares: Shares::new(cpus),
            is_full: Default::default(),
            background: TaskTracker::new(),
            closing: CancellationToken::new(),
        }))
    }
}
