//! A VMM's process, held by a pidfd so that pid reuse cannot confuse it with another.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::error::{Result, Step};

#[derive(Clone)]
pub struct Process {
    pid: i32,
    descriptor: Arc<AsyncFd<OwnedFd>>,
    _killer: Option<Arc<KillOnDrop>>,
}

/// Names a process for a later server, even if its pid is reused.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessId {
    pid: i32,
    start_ticks: u64,
}

impl ProcessId {
    fn of(pid: i32) -> io::Result<Self> {
        let start_ticks = stat_field(pid, 22)?;
        Ok(Self { pid, start_ticks })
    }

    /// `None` if the process has exited.
    pub fn find(self) -> io::Result<Option<Process>> {
        match Process::open(self.pid).and_then(|it| Ok((it, Self::of(self.pid)?))) {
            Ok((process, id)) => Ok(Some(process).filter(|it| id == self && !it.has_exited())),
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::SRCH | Errno::NOENT | Errno::INVAL) => Ok(None),
                _ => Err(error),
            },
        }
    }
}

/// A number from `/proc/PID/stat`, counted as proc(5) counts them.
pub(crate) fn stat_field(pid: i32, number: usize) -> io::Result<u64> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let field = stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(number - 3));
    field.and_then(|field| field.parse().ok()).ok_or_else(|| io::ErrorKind::InvalidData.into())
}

struct KillOnDrop(Arc<AsyncFd<OwnedFd>>);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = process::pidfd_send_signal(self.0.get_ref(), Signal::KILL);
    }
}

impl Process {
    pub(crate) fn open(pid: i32) -> std::io::Result<Self> {
        let descriptor =
            process::pidfd_open(Pid::from_raw(pid).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
        // SAFETY: the `AsyncFd` owns the descriptor, and nothing here ever takes or replaces it.
        #[allow(unsafe_code)]
        let descriptor =
            unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?;
        Ok(Self { pid, descriptor: Arc::new(descriptor), _killer: None })
    }

    /// Opens a pidfd for a child, and kills the child if that fails.
    pub(crate) fn of_child(pid: i32) -> Result<Self> {
        let opened = Self::open(pid);
        if let (Err(_), Some(child)) = (&opened, Pid::from_raw(pid)) {
            let _ = process::kill_process(child, Signal::KILL);
            let _ = process::waitid(WaitId::Pid(child), WaitIdOptions::EXITED);
        }
        opened.step("watch the VMM")
    }

    /// Kills the process once the returned handle and all its clones are dropped.
    pub(crate) fn kill_on_drop(self) -> Self {
        Self { _killer: Some(Arc::new(KillOnDrop(self.descriptor.clone()))), ..self }
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    pub fn id(&self) -> io::Result<ProcessId> {
        ProcessId::of(self.pid)
    }

    pub fn has_exited(&self) -> bool {
        poll(
            &mut [PollFd::new(self.descriptor.get_ref(), PollFlags::IN)],
            Some(&Timespec::default()),
        )
        .is_ok_and(|ready| ready > 0)
    }

    pub async fn exited(&self) {
        if self.descriptor.readable().await.is_err() {
            // The runtime is shutting down, which says nothing about the VMM.
            std::future::pending::<()>().await;
        }
        // Reap it. This fails harmlessly if it is not our child, or is reaped already.
        let _ = process::waitid(
            WaitId::PidFd(self.descriptor.get_ref().as_fd()),
            WaitIdOptions::EXITED | WaitIdOptions::NOHANG,
        );
    }

    pub(crate) fn signal(&self, signal: Signal) {
        // Fails only if it has exited already.
        let _ = process::pidfd_send_signal(self.descriptor.get_ref(), signal);
    }

    pub async fn kill(&self) {
        self.signal(Signal::KILL);
        self.exited().await;
    }
}

/// The first word that starts with a number, of what `program flag` prints.
pub(crate) fn version_of(program: &Path, flag: &str) -> Result<String> {
    let output = std::process::Command::new(program).arg(flag).output().step("run the VMM")?;
    let text = String::from_utf8_lossy(&output.stdout);
    let mut words = text.split_whitespace().map(|word| word.trim_start_matches('v'));
    let version = words.find(|word| word.starts_with(|first: char| first.is_ascii_digit()));
    version
        .map(str::to_owned)
        .ok_or_else(|| io::Error::other(format!("{} printed none", program.display())))
        .step("tell the VMM's version")
}

/// A short path to an open file. Sockets' own paths are limited to 107 bytes.
pub(crate) fn path_of(file: &impl std::os::fd::AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
