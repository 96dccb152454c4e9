//! Control groups, held by descriptor so that nothing the workload mounts can hide them.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, mkdirat, openat, unlinkat};

use crate::kernel;

pub(crate) const MOUNT_POINT: &str = "/sys/fs/cgroup";

/// Removed when dropped, if it is empty by then.
pub(crate) struct Cgroup {
    directory: OwnedFd,
    place: Option<(Arc<Cgroup>, String)>,
}

impl Cgroup {
    pub(crate) fn root() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { directory: open(CWD, MOUNT_POINT, OFlags::DIRECTORY)?, place: None }))
    }

    pub(crate) fn create(self: &Arc<Self>, name: String) -> io::Result<Arc<Self>> {
        mkdirat(self, &name, Mode::from_raw_mode(0o755))?;
        let directory = open(self, &name, OFlags::DIRECTORY)?;
        Ok(Arc::new(Self { directory, place: Some((self.clone(), name)) }))
    }

    pub(crate) fn set(&self, file: &str, value: impl ToString) -> io::Result<()> {
        File::from(open(self, file, OFlags::WRONLY)?).write_all(value.to_string().as_bytes())
    }

    /// Reads the counter `key` from a flat-keyed file, such as `cpu.stat`.
    pub(crate) fn get(&self, file: &str, key: &str) -> io::Result<u64> {
        Ok(counter(&read(&open(self, file, OFlags::RDONLY)?.into())?, key))
    }

    pub(crate) fn cpu_micros(&self) -> u64 {
        self.get("cpu.stat", "usage_usec").unwrap_or(0)
    }

    /// The pids in the first 4 KiB of `cgroup.procs`: a few hundred at most.
    pub(crate) fn processes(&self) -> io::Result<Vec<u32>> {
        let listing = read(&open(self, "cgroup.procs", OFlags::RDONLY)?.into())?;
        Ok(listing.lines().filter_map(|pid| pid.parse().ok()).collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.get("cgroup.events", "populated").is_ok_and(|populated| populated == 0)
    }

    pub(crate) fn kill(&self) -> io::Result<()> {
        self.set("cgroup.kill", 1)
    }

    pub(crate) fn wait_until_empty(&self, deadline: Option<Instant>) -> io::Result<()> {
        self.wait_for("populated", 0, deadline)
    }

    pub(crate) fn wait_until_frozen(&self, deadline: Option<Instant>) -> io::Result<()> {
        self.wait_for("frozen", 1, deadline)
    }

    fn wait_for(&self, key: &str, value: u64, deadline: Option<Instant>) -> io::Result<()> {
        let events = File::from(open(self, "cgroup.events", OFlags::RDONLY)?);
        while counter(&read(&events)?, key) != value {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                return Err(io::ErrorKind::TimedOut.into());
            }
            kernel::poll(&mut [PollFd::new(&events, PollFlags::PRI)], left)?;
        }
        Ok(())
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if let Some((parent, name)) = &self.place {
            let _ = unlinkat(parent, name, AtFlags::REMOVEDIR);
        }
    }
}

fn open(directory: impl AsFd, name: &str, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(openat(directory, name, flags | OFlags::CLOEXEC, Mode::empty())?)
}

/// Reads the first 4 KiB of a kernel pseudo-file, which may stay open between reads.
pub(crate) fn read(file: &File) -> io::Result<String> {
    let mut buffer = [0; 4096];
    let length = file.read_at(&mut buffer, 0)?;
    Ok(String::from_utf8_lossy(&buffer[..length]).into_owned())
}

/// The number on the line that starts with the word `key`, or zero.
pub(crate) fn counter(text: &str, key: &str) -> u64 {
    let rest = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
    rest.and_then(|rest| rest.split_whitespace().next()?.parse().ok()).unwrap_or(0)
}
