//! Decides whether the processes that outlive a command may still forward some of its output, as
//! `tee` does after `exec > >(tee log)`.
//!
//! Waiting for EOF on the output would wait for every background job. So a command waits only for
//! processes that are still starting, and for filters whose input has ended.

use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use crate::cgroup::Cgroup;
use crate::kernel;

/// Enough CPU time to start a small program under emulation. A process that uses more is taken for
/// a background job.
const STARTING_CPU_MICROS: u64 = 250_000;
/// A daemon that was given a pipe as its input looks like a filter, and never ends.
const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// Bounds the processes examined in one poll, since each takes a few system calls.
const MAX_EXAMINED: usize = 64;

pub(super) struct Leftovers<'a> {
    cgroup: &'a Cgroup,
    /// The inode of the command's stdin. A process that inherited that stdin is not a filter.
    input: u64,
    /// The deadline, on [`Workload::clock`](crate::workload::Workload::clock).
    until: Duration,
    cpu_micros_at_exit: u64,
}

impl<'a> Leftovers<'a> {
    pub(super) fn new(
        cgroup: &'a Cgroup,
        input: u64,
        now: Duration,
        deadline: Option<Duration>,
    ) -> Self {
        let until = deadline.unwrap_or(Duration::MAX).min(now + LONGEST_WAIT);
        Self { cgroup, input, until, cpu_micros_at_exit: cgroup.cpu_micros() }
    }

    pub(super) fn may_have_output(&self, now: Duration) -> bool {
        let used = self.cgroup.cpu_micros().saturating_sub(self.cpu_micros_at_exit);
        let has_output = |pid: &u32| {
            (used < STARTING_CPU_MICROS && is_awake(*pid)) || self.is_finishing_filter(*pid)
        };
        let pids = self.cgroup.processes().unwrap_or_default();
        now < self.until && pids.iter().take(MAX_EXAMINED).any(has_output)
    }

    fn is_finishing_filter(&self, pid: u32) -> bool {
        let path = format!("/proc/{pid}/fd/0");
        // Checked first, since merely opening a device can have effects.
        if !fs::metadata(&path).is_ok_and(|it| it.file_type().is_fifo() && it.ino() != self.input) {
            return false;
        }
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        File::options().read(true).custom_flags(flags).open(path).is_ok_and(|pipe| {
            let mut wait = [PollFd::new(&pipe, PollFlags::empty())];
            kernel::poll(&mut wait, Some(Duration::ZERO)).unwrap_or(false)
        })
    }
}

/// A process that has just exited counts as awake, since it may have woken or started another.
fn is_awake(pid: u32) -> bool {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    let state = stat.iter().rposition(|&byte| byte == b')').and_then(|end| stat.get(end + 2));
    !matches!(state, Some(b'S' | b'T' | b't'))
}
