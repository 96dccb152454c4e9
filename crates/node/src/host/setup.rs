//! Making a machine ready: programs, store, guest kernel, and the choice of VMM.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use warren_gateway::Authority;
use warren_image::Flavour;
use warren_model::{IdKind, Size, word};
use warren_store::{Checkpoint, Disk, Store, Volume};
use warren_vmm::{Cgroups, Firecracker, Plan, Qemu, Start, Vm, Vmm};

use super::{Host, MODULES_PREFIX, Standbys, capture, facts};
use crate::Captured;

/// A guest on working KVM is done in about a second.
const TRIAL_LIMIT: Duration = Duration::from_secs(12);
const TRIAL_SIZE: Size = Size { vcpus: 1, memory_mib: 256, disk_mib: 1024 };
const GROWTH_INTERVAL: Duration = Duration::from_millis(250);
/// Throwaway VMs that serve old files, at once.
const INSPECTIONS: usize = 4;

/// Told of each slow step of setting up, in a short line for the user.
pub type Progress = Arc<dyn Fn(&str) + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VmmChoice {
    /// Firecracker if a trial guest runs in it, else QEMU.
    Auto,
    Firecracker,
    Qemu,
}

#[derive(Clone, Debug)]
pub struct HostConfig {
    pub store: PathBuf,
    /// Holds the kernel, the initramfs, and Firecracker if we installed it.
    pub guest: PathBuf,
    pub vmm: VmmChoice,
    pub kernel: Option<PathBuf>,
    pub firecracker: Option<PathBuf>,
    /// An eighth of the host's memory if absent.
    pub standby_memory_mib: Option<u64>,
}

/// The last trial of Firecracker, which holds until the host reboots or what was tried changes.
#[derive(Serialize, Deserialize)]
pub(super) struct Trial {
    boot_id: String,
    tried: String,
    pub failure: Option<String>,
}

impl Trial {
    fn path(config: &HostConfig) -> PathBuf {
        config.guest.join("trial.json")
    }

    pub(super) fn read(config: &HostConfig) -> Option<Self> {
        let trial: Self = serde_json::from_slice(&fs::read(Self::path(config)).ok()?).ok()?;
        (trial.boot_id == facts::boot_id()).then_some(trial)
    }
}

/// All that a guest needs but a VMM.
struct Ground {
    config: HostConfig,
    cgroups: Cgroups,
    store: Arc<Store>,
    vms: PathBuf,
    guest: warren_image::Guest,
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
        let ground = Arc::new(spawn_blocking(move || Ground::prepare(config, &*report)).await??);
        let vmm = choose_vmm(&ground, &progress).await?;

        let cpu = facts::cpu()?;
        let memory_mib = facts::memory_mib("MemTotal")?;
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let host = Arc::new(Self {
            fingerprint: format!(
                "{} {} {cpu} {} {}",
                word(&vmm.kind()),
                vmm.version(),
                ground.guest.fingerprint,
                hex::encode(digest(&SHA256, authority.certificate_pem().as_bytes()))
            ),
            authority: authority.certificate_pem().into(),
            store: ground.store.clone(),
            vms: ground.vms.clone(),
            cgroups: ground.cgroups,
            vmm,
            guest: ground.guest.clone(),
            guest_directory: ground.config.guest.clone(),
            modules: ground.modules.clone(),
            cpu,
            memory_mib,
            standbys: Standbys::new(
                ground.config.standby_memory_mib.unwrap_or(memory_mib / 8),
                cpus,
            ),
            debian_builds: Default::default(),
            origin: Default::default(),
            uses: Default::default(),
            frozen: Default::default(),
            launches: Semaphore::new(4 * cpus),
            captures: Semaphore::new(cpus.clamp(2, 8)),
            inspections: Arc::new(Semaphore::new(INSPECTIONS)),
            background: TaskTracker::new(),
            closing: CancellationToken::new(),
        });
        host.background
            .spawn(host.closing.clone().run_until_cancelled_owned(grow_ahead(host.store.clone())));
        host.background.spawn(host.clone().retire_standbys());
        Ok(host)
    }

    /// Builds the disk of a built-in template.
    pub async fn build_debian(&self, flavour: Flavour, progress: Progress) -> Result<Captured> {
        // Not in the store, where no program may be setuid, and not in the guest's folder, which
        // backups take.
        let (store, file) =
            (self.store.clone(), self.guest_directory.with_file_name(format!("{flavour}.ext4")));
        // Two replicas of a cluster may ask at once, and would share that file.
        let turn = self.debian_builds.clone().lock_owned().await;
        spawn_blocking(move || {
            let _turn = turn;
            warren_image::build_debian_disk(flavour, &file, &*progress)?;
            progress(&format!("Storing the {flavour} template"));
            let captured =
                capture::import(&store, &IdKind::Checkpoint.generate(), File::open(&file)?)?;
            fs::remove_file(&file)?;
            Ok(captured)
        })
        .await?
    }
}

impl Ground {
    fn prepare(config: HostConfig, progress: warren_image::Progress<'_>) -> Result<Self> {
        warren_image::install_programs(progress)?;
        let cgroups = Cgroups::detect()?;
        cgroups.prepare()?;
        let store = Store::open(Volume::open(&config.store)?)?;
        let vms = config.store.join("vms");
        fs::create_dir_all(&vms).context("cannot create the VMs' folder")?;

        let guest = warren_image::prepare_guest(&config.guest, config.kernel.as_deref(), progress)?;
        let id = format!("{MODULES_PREFIX}{:.32}", guest.modules_digest);
        if store.hold(&id).is_err() {
            capture::import(&store, &id, File::open(&guest.modules)?)?;
        }
        Ok(Self { modules: store.hold(&id)?, config, cgroups, store, vms, guest })
    }

    fn firecracker(&self, progress: warren_image::Progress<'_>) -> Result<Firecracker> {
        let HostConfig { guest, firecracker, kernel, vmm, .. } = &self.config;
        facts::open_kvm().context("/dev/kvm cannot be opened")?;
        let programs = match warren_image::find_firecracker(guest, firecracker.as_deref())? {
            Some(found) => found,
            // Such a host runs only kernels that were built for it, so a download would be wasted.
            None if *vmm == VmmChoice::Auto
                && kernel.is_none()
                && !facts::has_virtualisation_extensions() =>
            {
                bail!("the CPU offers no virtualisation extensions")
            }
            None => warren_image::install_firecracker(guest, progress)?,
        };
        Ok(Firecracker::new(&programs.binary, &programs.jailer)?)
    }

    fn qemu(&self, progress: warren_image::Progress<'_>) -> Result<Qemu> {
        let binary =
            warren_image::find_qemu().map_or_else(|| warren_image::install_qemu(progress), Ok)?;
        Ok(Qemu::new(&binary, &self.config.store.join("qemu"))?)
    }

    /// `/dev/kvm` may be there and still not run a stock kernel, so only a guest can tell.
    async fn try_out(&self, firecracker: &Firecracker, progress: &Progress) -> Result<()> {
        let tried = format!("{} {}", firecracker.version(), self.guest.fingerprint);
        let trial = match Trial::read(&self.config).filter(|trial| trial.tried == tried) {
            Some(trial) => trial,
            None => {
                progress("Trying Firecracker");
                let directory = self.vms.join(IdKind::Vm.generate());
                let failure = self
                    .run_trial(firecracker, &directory)
                    .await
                    .err()
                    .map(|error| format!("{error:#}"));
                Vm::destroy(self.cgroups, &directory).await?;
                let trial = Trial { boot_id: facts::boot_id(), tried, failure };
                fs::write(Trial::path(&self.config), serde_json::to_vec(&trial)?)?;
                trial
            }
        };
        trial.failure.map_or(Ok(()), |failure| bail!(failure))
    }

    async fn run_trial(&self, firecracker: &Firecracker, directory: &Path) -> Result<()> {
        fs::create_dir(directory)?;
        Disk::create(directory, &self.modules, u64::from(TRIAL_SIZE.disk_mib) << 20)?;
        let start = Start::Boot {
            kernel: self.guest.kernel.clone(),
            initramfs: self.guest.initramfs.clone(),
            arguments: "warren.trial",
        };
        let plan = Plan {
            size: TRIAL_SIZE,
            disk: directory.join(Disk::LIVE),
            modules: self.modules.clone(),
            start,
        };
        let vm = Vm::start(firecracker, self.cgroups, directory, plan).await?;
        let ended = tokio::time::timeout(TRIAL_LIMIT, vm.process.exited()).await;
        vm.process.kill().await;
        let words = vm.last_words();
        if !words.contains("warren-trial-ok") {
            ended.with_context(|| {
                format!("a trial guest did not boot in {} s", TRIAL_LIMIT.as_secs())
            })?;
            bail!("a trial guest crashed{words}");
        }
        Ok(())
    }
}

async fn choose_vmm(ground: &Arc<Ground>, progress: &Progress) -> Result<Box<dyn Vmm>> {
    let (own_ground, report) = (ground.clone(), progress.clone());
    let firecracker = async { spawn_blocking(move || own_ground.firecracker(&*report)).await? };
    match ground.config.vmm {
        VmmChoice::Firecracker => {
            return Ok(Box::new(firecracker.await.context("cannot use Firecracker")?));
        }
        VmmChoice::Qemu => {}
        VmmChoice::Auto => {
            let working = async {
                let firecracker = firecracker.await?;
                ground.try_out(&firecracker, progress).await.map(|()| firecracker)
            };
            match working.await {
                Ok(firecracker) => return Ok(Box::new(firecracker)),
                // A path that the operator gave is not quietly passed over.
                Err(error) if ground.config.firecracker.is_some() => {
                    return Err(error.context("cannot use that Firecracker"));
                }
                Err(error) => progress(&format!(
                    "Using QEMU's emulator, since Firecracker cannot run here: {error:#}"
                )),
            }
        }
    }
    let (ground, progress) = (ground.clone(), progress.clone());
    Ok(Box::new(spawn_blocking(move || ground.qemu(&*progress)).await??))
}

/// Guests write to their disks without asking, so the store is grown before they need it.
async fn grow_ahead(store: Arc<Store>) {
    loop {
        tokio::time::sleep(GROWTH_INTERVAL).await;
        let store = store.clone();
        // Whoever next needs the room reports that there is none.
        let _ = spawn_blocking(move || store.make_room(0)).await;
    }
}
