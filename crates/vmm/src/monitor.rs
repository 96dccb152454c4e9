//! The commands that a running VMM accepts.

use std::io;
use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use warren_store::Pages;

use crate::error::{Result, Step};
use crate::process::path_of;

/// Which pages of memory a snapshot holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Since {
    LastSnapshot,
    /// Every page that may have changed since the launch, for when the last snapshot was lost.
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
    /// Whether `memory` may include many pages that are unchanged since the last snapshot.
    pub repeats_pages: bool,
    pub device_state: Vec<u8>,
}

/// The rest of a snapshot's work, for which the guest need not be stopped. It blocks.
pub type PendingSnapshot = Box<dyn FnOnce() -> Result<Snapshot> + Send>;

/// Controls one running VMM. `stop` and `run` may be repeated.
#[async_trait]
pub trait Monitor: Send + Sync {
    async fn stop(&self) -> Result<()>;
    async fn run(&self) -> Result<()>;
    /// The guest must be stopped, and may run again as soon as this returns.
    async fn snapshot(&mut self, since: Since, scratch: Scratch) -> Result<PendingSnapshot>;
    /// Limits reads and writes together. Lift the limit before a snapshot, which may record it.
    async fn limit_disk(&self, bytes_per_s: Option<u64>) -> Result<()>;
    /// Another handle to the same VMM, which must take no snapshots.
    fn another(&self) -> Box<dyn Monitor>;
}

/// The timeout for a VMM's reply. A full snapshot of a large guest takes the longest.
pub(crate) const MONITOR_TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) const MAX_DEVICE_STATE_BYTES: u64 = 1 << 20;

pub(crate) const MAX_MONITOR_REPLY_BYTES: usize = 64 << 10;

pub(crate) async fn patiently<T>(exchange: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(MONITOR_TIMEOUT, exchange).await.step("get an answer from the VMM")?
}

pub(crate) fn read_device_state(file: &std::fs::File) -> Result<Vec<u8>> {
    let mut state = Vec::new();
    io::Read::read_to_end(&mut io::Read::take(file, MAX_DEVICE_STATE_BYTES), &mut state)
        .step("read the device state")?;
    if state.len() as u64 == MAX_DEVICE_STATE_BYTES {
        return Err(io::ErrorKind::FileTooLarge).step("read the device state");
    }
    Ok(state)
}

/// Connects to a VMM's socket without following a symlink, which could lead to a host's socket.
pub(crate) async fn connect(socket: &Path) -> io::Result<tokio::net::UnixStream> {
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
