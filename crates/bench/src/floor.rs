//! The floor is the bare-VMM baseline: the server's VMM restoring one of the server's checkpoints,
//! with no jail, database or API. Its memory is unpacked before the clock starts.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use tempfile::TempDir;
use warren_model::Size;
use warren_store::{Backup, Checkpoint, Disk, Filesystem, Image, Store};
use warren_vmm::{BareVm, Firecracker, PreparedJail, Qemu};
use warren_vmm::{Memory, Plan, Start, Vmm};

use crate::agent;
use crate::report::millis;
use crate::scratch::entries;
use crate::server::Server;

pub(crate) struct Floor {
    vmm: Box<dyn Vmm>,
    checkpoint: Checkpoint,
    modules: Checkpoint,
    device_state: Vec<u8>,
    balloon: bool,
    size: Size,
    user: String,
    /// QEMU's memory image lasts only for as long as it is held.
    _memory: Option<Arc<File>>,
    /// A second store, hard-linked to the server's files, since only one process may open a store.
    store: TempDir,
}

/// Set-up that is left out of a floor's timing: a network namespace and a clone of the disk.
pub(crate) struct Prepared {
    jail: PreparedJail,
    plan: Plan,
    directory: TempDir,
}

pub(crate) struct FloorVm {
    pub vm: BareVm,
    _directory: TempDir,
}

impl Floor {
    /// Builds any of the checkpoint's flat images that the server has not cached.
    pub(crate) async fn of(server: &Server, checkpoint: &str) -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("floor-").tempdir_in(server.store())?;
        let no_collection = Backup::begin(&server.store())?;
        for folder in ["checkpoints", "layers", "cache"] {
            link_tree(&server.store().join(folder), &directory.path().join(folder))?;
        }
        drop(no_collection);

        let store = Store::open(Filesystem::open(directory.path())?)?;
        let checkpoint = store.hold(checkpoint)?;
        let (manifest, device_state) = checkpoint.read()?;
        let machine = manifest.machine.context("the checkpoint has no memory")?;
        let modules = store.hold(&machine.modules)?;
        modules.flat(Image::Disk)?;
        let (vmm, memory): (Box<dyn Vmm>, _) = match machine.vmm {
            warren_model::Vmm::Qemu => {
                let binary = warren_programs::require("qemu-system-x86_64")?;
                let qemu = Qemu::new(&binary, &server.store().join("qemu"))?;
                (Box::new(qemu), Some(checkpoint.sealed_memory()?))
            }
            warren_model::Vmm::Firecracker => {
                // The server keeps a copy of each Firecracker that it has run.
                let kept = warren_guest_image::Firecracker::all_in(&server.path().join("guest"));
                let firecracker = kept
                    .iter()
                    .filter_map(|files| Firecracker::new(&files.binary, &files.jailer).ok())
                    .find(|firecracker| firecracker.version() == machine.vmm_version)
                    .context("the server's Firecracker is gone")?;
                // Sync now, so that writeback does not disturb a later sample.
                checkpoint.flat(Image::Memory)?.0.sync_all()?;
                (Box::new(firecracker), None)
            }
        };
        Ok(Self {
            vmm,
            checkpoint,
            modules,
            device_state,
            balloon: machine.balloon,
            size: manifest.size,
            user: server.api.default_user().await?,
            _memory: memory,
            store: directory,
        })
    }

    /// The checkpoint's root file system, as an ext4 image.
    pub(crate) fn disk(&self) -> Result<PathBuf> {
        Ok(self.checkpoint.flat(Image::Disk)?.1)
    }

    pub(crate) async fn prepare(&self) -> Result<Prepared> {
        let directory = tempfile::Builder::new().prefix("vm").tempdir_in(self.store.path())?;
        Disk::create(directory.path(), &self.checkpoint, u64::from(self.size.disk_mib) << 20)?;
        let (memory, device_state) =
            (Memory::Whole(self.checkpoint.clone()), self.device_state.clone());
        let plan = Plan {
            size: self.size,
            disk: directory.path().join(Disk::LIVE),
            modules: self.modules.clone(),
            start: Start::Load { memory, device_state, balloon: self.balloon },
        };
        Ok(Prepared { jail: PreparedJail::new(directory.path()).await?, plan, directory })
    }

    /// Returns once the guest has been woken and has run its first command.
    pub(crate) async fn start(&self, prepared: Prepared) -> Result<FloorVm> {
        let vm = prepared.jail.start(&*self.vmm, prepared.plan).await?;
        agent::wake(&vm.network).await?;
        agent::run_true(&vm.network, &self.user).await?;
        Ok(FloorVm { vm, _directory: prepared.directory })
    }

    /// The milliseconds that one start takes.
    pub(crate) async fn sample(&self) -> Result<f64> {
        let prepared = self.prepare().await?;
        let began = Instant::now();
        let vm = self.start(prepared).await?;
        let took = millis(began.elapsed());
        vm.end().await;
        Ok(took)
    }
}

impl FloorVm {
    pub(crate) async fn end(self) {
        self.vm.process.kill().await;
    }
}

fn link_tree(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::create_dir(to)?;
    for file in entries(from) {
        let link = to.join(file.file_name().unwrap_or_default());
        match if file.is_dir() { link_tree(&file, &link) } else { fs::hard_link(&file, link) } {
            // A cached image or a temporary file may go at any time.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            linked => linked?,
        }
    }
    Ok(())
}
