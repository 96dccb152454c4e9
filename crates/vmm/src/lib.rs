//! Firecracker and QEMU, each in a jail, behind one trait.
//!
//! Every VM gets a directory, a uid, a cgroup, and namespaces of its own for the network, mounts,
//! processes and IPC. Only the directory and the cgroup have names, both the VM's id, so those two
//! are all that there is to find again or to clean up. A VMM outlives the process that started it.
//!
//! A guest may have taken over its VMM, so what a VMM says and writes is bounded and never followed
//! out of its jail.

mod bare;
mod cgroup;
mod firecracker;
mod network;
mod process;
mod qemu;
mod spawn;
mod vm;

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use warren_model::Size;
use warren_store::{Checkpoint, Pages};

pub use bare::{BareVm, PreparedJail};
pub use cgroup::{Cgroups, MemoryLimit};
pub use firecracker::{Firecracker, has_balloon_flaw};
pub use network::Network;
pub use process::Process;
pub use qemu::Qemu;
pub use vm::{Controls, Jail, Vm};

/// The wait for a VMM to answer. A full snapshot of a large guest takes the longest.
const MONITOR_PATIENCE: Duration = Duration::from_secs(300);
const MAX_DEVICE_STATE_BYTES: u64 = 1 << 20;
const MAX_MONITOR_REPLY_BYTES: usize = 64 << 10;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {step}: {cause}")]
    Io { step: &'static str, cause: io::Error },
    #[error("the VMM refused `{request}`: {reason}")]
    Refused { request: String, reason: String },
    #[error("the VMM exited{0}")]
    Exited(String),
    #[error("{program} is version {version}, and Warren needs {oldest} or later")]
    TooOld { program: PathBuf, version: String, oldest: semver::Version },
    #[error(transparent)]
    Store(#[from] warren_store::Error),
}

pub struct Plan {
    pub size: Size,
    /// In the VM's directory.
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
        checkpoint: Checkpoint,
        device_state: Vec<u8>,
        balloon: bool,
    },
}

/// Which pages of memory a snapshot holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Since {
    LastSnapshot,
    /// For when the last snapshot was lost.
    Launch,
}

/// Where a snapshot is held until it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scratch {
    Memory,
    /// Slower, for a host that is short of memory.
    Disk,
}

pub struct Snapshot {
    pub memory: Pages,
    /// Many of the pages may be as they were in the last snapshot.
    pub repeats_pages: bool,
    pub device_state: Vec<u8>,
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
    /// Returns with the guest running, or about to. Packets that are sent any earlier may be lost.
    async fn start(&self, jail: &mut Jail, plan: Plan) -> Result<(Process, Box<dyn Monitor>)>;
}

/// Controls one running VMM. `stop` and `run` may be repeated.
#[async_trait]
pub trait Monitor: Send + Sync {
    async fn stop(&self) -> Result<()>;
    async fn run(&self) -> Result<()>;
    /// The guest must be stopped, and may run again as soon as this returns.
    async fn snapshot(&mut self, since: Since, scratch: Scratch) -> Result<Snapshot>;
    /// Of reads and writes together. Lift it before a snapshot, or that may keep it.
    async fn limit_disk(&self, bytes_per_s: Option<u64>) -> Result<()>;
    /// Another handle to the same VMM, which must take no snapshots.
    fn another(&self) -> Box<dyn Monitor>;
}

/// What both VMMs tell the kernel. A panic or a reboot ends the VMM, which the host then sees.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 loglevel=3 panic=-1 pci=off random.trust_cpu=on";

trait Step<T> {
    /// Names the step that failed, in words that follow "cannot".
    fn step(self, step: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for std::result::Result<T, E> {
    fn step(self, step: &'static str) -> Result<T> {
        self.map_err(|cause| Error::Io { step, cause: cause.into() })
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.step("finish a step on another thread")?
}

async fn patiently<T>(exchange: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(MONITOR_PATIENCE, exchange).await.step("get an answer from the VMM")?
}

/// The first word that starts with a number, of what `program flag` prints.
fn version_of(program: &Path, flag: &str) -> Result<String> {
    let output = std::process::Command::new(program).arg(flag).output().step("run the VMM")?;
    let text = String::from_utf8_lossy(&output.stdout);
    let mut words = text.split_whitespace().map(|word| word.trim_start_matches('v'));
    let version = words.find(|word| word.starts_with(|first: char| first.is_ascii_digit()));
    version
        .map(str::to_owned)
        .ok_or_else(|| io::Error::other(format!("{} printed none", program.display())))
        .step("tell the VMM's version")
}

fn read_device_state(file: &std::fs::File) -> Result<Vec<u8>> {
    let mut state = Vec::new();
    io::Read::read_to_end(&mut io::Read::take(file, MAX_DEVICE_STATE_BYTES), &mut state)
        .step("read the device state")?;
    if state.len() as u64 == MAX_DEVICE_STATE_BYTES {
        return Err(io::ErrorKind::FileTooLarge).step("read the device state");
    }
    Ok(state)
}

/// A short path to an open file. Sockets' own paths are limited to 107 bytes.
fn path_of(file: &impl std::os::fd::AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Connects to a socket that a VMM may have swapped for a link to one of the host's.
async fn connect(socket: &Path) -> io::Result<tokio::net::UnixStream> {
    use rustix::fs::{Mode, OFlags};
    let socket =
        rustix::fs::open(socket, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    if rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(&socket)?.st_mode)
        != rustix::fs::FileType::Socket
    {
        return Err(io::Error::other("the VMM's socket is not a socket"));
    }
    tokio::net::UnixStream::connect(path_of(&socket)).await
}

fn mac_text(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}
