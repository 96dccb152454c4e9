//! Starting a VMM: the jail that it runs in, and the VM that it is to run there.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use rustix::fs::{MemfdFlags, SealFlags};
use warren_model::Size;
use warren_store::Checkpoint;

use crate::Network;
use crate::cgroup::Cgroup;
use crate::error::{Error, Result, Step, blocking};
use crate::monitor::Monitor;
use crate::pager::PagedMemory;
use crate::process::Process;

/// The capacity for the guest's console and the VMM's stderr. Later output is dropped.
pub(crate) const CONSOLE_BYTES: usize = 64 << 10;

pub(crate) const QUOTED_LINES: usize = 6;

pub(crate) const QUOTED_LINE_CHARS: usize = 200;

/// What a VMM is given to run in.
#[derive(Clone)]
pub struct Jail {
    pub(crate) id: String,
    pub(crate) directory: PathBuf,
    pub(crate) uid: u32,
    /// `None` for a bare VM, which is not confined at all.
    pub(crate) cgroup: Option<Cgroup>,
    pub(crate) network: Arc<Network>,
    pub(crate) tap: Option<Arc<File>>,
    pub(crate) console: Arc<File>,
    /// A VMM that has been started ahead, and waits to be told what to run.
    pub(crate) process: Option<Process>,
}

impl Jail {
    pub(crate) async fn new(directory: &Path, cgroup: Option<Cgroup>) -> Result<Self> {
        let own_cgroup = cgroup.clone();
        let (network, tap, uid) = blocking(move || {
            own_cgroup.iter().try_for_each(Cgroup::create)?;
            Network::create()
        })
        .await?;
        Ok(Self {
            id: id_of(directory),
            directory: directory.into(),
            uid,
            cgroup,
            network: Arc::new(network),
            tap: Some(Arc::new(tap)),
            console: Arc::new(bounded_file().step("create the VM's console")?),
            process: None,
        })
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    pub fn is_broken(&self) -> bool {
        self.process.as_ref().is_some_and(Process::has_exited)
    }

    /// Ends its VMM, if it has one. The rest is for [`crate::Vm::destroy`].
    pub async fn end(self) {
        if let Some(process) = self.process {
            process.kill().await;
        }
    }

    pub(crate) fn is_bare(&self) -> bool {
        self.cgroup.is_none()
    }

    pub(crate) async fn start(
        &mut self,
        vmm: &dyn Vmm,
        plan: Plan,
    ) -> Result<(Process, Box<dyn Monitor>)> {
        vmm.start(self, plan).await.map_err(|error| self.with_last_words(error))
    }

    pub(crate) async fn prepare(&mut self, vmm: &dyn Vmm) -> Result<()> {
        vmm.prepare(self).await.map_err(|error| self.with_last_words(error))
    }

    fn with_last_words(&self, error: Error) -> Error {
        match error {
            Error::Exited(_) => Error::Exited(last_words(&self.console)),
            error => error,
        }
    }
}

pub(crate) fn id_of(directory: &Path) -> String {
    directory.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// A fixed-size memfd. Unlike a pipe it needs no reader, so the VMM survives the server's death.
pub(crate) fn bounded_file() -> io::Result<File> {
    let file = File::from(rustix::fs::memfd_create(
        "console",
        MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
    )?);
    file.set_len(CONSOLE_BYTES as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

pub(crate) fn last_words(console: &File) -> String {
    let mut bytes = vec![0; CONSOLE_BYTES];
    let _ = console.read_at(&mut bytes, 0);
    let text = String::from_utf8_lossy(&bytes);
    let clean = |line: &str| {
        line.chars().filter(|c| !c.is_control()).take(QUOTED_LINE_CHARS).collect::<String>()
    };
    let mut lines: Vec<_> =
        text.lines().rev().map(clean).filter(|line| !line.is_empty()).take(QUOTED_LINES).collect();
    lines.reverse();
    if lines.is_empty() {
        String::new()
    } else {
        format!(" (its console ends: {})", lines.join(" | "))
    }
}

#[async_trait]
pub trait Vmm: Send + Sync {
    fn kind(&self) -> warren_model::Vmm;
    fn version(&self) -> &str;
    /// `None` for a VMM whose snapshots have no version of their own.
    fn snapshot_version(&self) -> Option<&str> {
        None
    }
    fn boots_with_balloon(&self) -> bool {
        false
    }
    /// Whether it takes [`Memory::Paged`] for a guest that was booted with, or without, a balloon.
    fn can_page(&self, _balloon: bool) -> bool {
        true
    }
    /// Starts the VMM ahead, if it can be started without a plan.
    async fn prepare(&self, _: &mut Jail) -> Result<()> {
        Ok(())
    }
    /// Returns with the guest running, or about to. Packets that are sent any earlier may be lost.
    async fn start(&self, jail: &mut Jail, plan: Plan) -> Result<(Process, Box<dyn Monitor>)>;
}

pub struct Plan {
    pub size: Size,
    /// The VM's writable disk, which must be in its directory.
    pub disk: PathBuf,
    /// The guest's second, read-only disk.
    pub modules: Checkpoint,
    pub start: Start,
}

pub enum Start {
    Boot {
        kernel: PathBuf,
        initramfs: PathBuf,
    },
    /// `balloon` is whether the guest was booted with one.
    Load {
        memory: Memory,
        device_state: Vec<u8>,
        balloon: bool,
    },
}

pub enum Memory {
    /// Unpacked before the guest runs, unless it is cached.
    Whole(Checkpoint),
    /// Read as the guest touches it.
    Paged(PagedMemory),
}

/// The kernel command line under both VMMs. A panic or a reboot ends the VMM, which the host sees.
pub(crate) const KERNEL_ARGUMENTS: &str =
    "console=ttyS0 loglevel=3 panic=-1 pci=off random.trust_cpu=on";
