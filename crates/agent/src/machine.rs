//! The VM as a whole: its clock, randomness, memory and disk.

use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::StatVfsMountFlags;
use rustix::time::{ClockId, Timespec, clock_settime};
use warren_files::failure::{Context, Result, failure};
use warren_protocol::{FailureKind, ROOT_DEVICE, Status, VERSION};

use crate::cgroup::{counter, read};
use crate::changes::Changes;
use crate::{kernel, spawn_thread, tolerate};

/// How long a command's writes may wait to be flushed with those of the commands that follow it.
const FLUSH_DELAY: Duration = Duration::from_millis(200);
/// A flush that only looks for changes has found some if it takes longer than this.
const PROBING_FLUSH_LIMIT: Duration = Duration::from_secs(1);

/// The files are opened at boot, so they work whatever the workload does to `/dev` and `/proc`.
pub(crate) struct Machine {
    random: File,
    meminfo: File,
    pub root: File,
    pub changes: Changes,
    /// ext4's count of errors, which outlives a reboot, and its value at boot.
    errors: Option<(File, String)>,
    flushing: Mutex<()>,
    flush_failed: AtomicBool,
    flush_is_due: AtomicBool,
}

impl Machine {
    pub(crate) fn open() -> Result<Arc<Self>> {
        let open = |path| File::open(path).context(path);
        let errors = File::open(ROOT_DEVICE.replace("/dev", "/sys/fs/ext4") + "/errors_count");
        let root = open("/")?;
        Ok(Arc::new(Self {
            random: open("/dev/urandom")?,
            meminfo: open("/proc/meminfo")?,
            changes: Changes::watch(&root),
            root,
            errors: errors.and_then(|file| read(&file).map(|count| (file, count))).ok(),
            flushing: Mutex::new(()),
            flush_failed: AtomicBool::new(false),
            flush_is_due: AtomicBool::new(false),
        }))
    }

    pub(crate) fn set_clock(&self, unix_nanos: u64) -> Result<()> {
        let (seconds, nanos) = (unix_nanos / 1_000_000_000, unix_nanos % 1_000_000_000);
        let time = Timespec { tv_sec: seconds as i64, tv_nsec: nanos as i64 };
        clock_settime(ClockId::Realtime, time).context("setting the clock")
    }

    pub(crate) fn reseed(&self, entropy: [u8; 32]) -> Result<()> {
        kernel::reseed(&self.random, entropy).context("reseeding the random generator")
    }

    /// A flush cannot be interrupted, so it runs on a thread that the caller can stop waiting for.
    pub(crate) fn flush(self: &Arc<Self>, limit: Duration) -> Result<()> {
        let (done, outcome) = mpsc::channel();
        let (machine, began) = (self.clone(), Instant::now());
        spawn_thread(move || {
            // The lock keeps a stuck disk from piling up blocked threads.
            if let Some(_turn) = machine.flushing.try_lock_for(limit) {
                let _ = done.send(machine.flush_now());
            }
        })?;
        outcome
            .recv_timeout(limit.saturating_sub(began.elapsed()))
            .map_err(|_| failure(FailureKind::TimedOut, "the disk was not flushed in time"))?
    }

    /// Returns once all that has been written would survive a power cut.
    pub(crate) fn flush_now(&self) -> Result<()> {
        let result = self.changes.during_flush(|| rustix::fs::syncfs(&self.root));
        self.flush_failed.fetch_or(result.is_err(), Relaxed);
        result.context("flushing the disk")
    }

    /// A number that rises when files change. `is_mapped` says that a process may be writing to a
    /// mapped file.
    pub(crate) fn file_changes(self: &Arc<Self>, is_mapped: bool) -> u64 {
        if self.changes.need_a_flush(is_mapped) && self.flush(PROBING_FLUSH_LIMIT).is_err() {
            self.changes.assume_change();
        }
        self.changes.count()
    }

    pub(crate) fn flush_soon(self: &Arc<Self>) {
        if self.flush_is_due.swap(true, Relaxed) {
            return;
        }
        let machine = self.clone();
        let flushing = spawn_thread(move || {
            std::thread::sleep(FLUSH_DELAY);
            let _turn = machine.flushing.lock();
            machine.flush_is_due.store(false, Relaxed);
            tolerate(machine.flush_now());
        });
        tolerate(flushing.inspect_err(|_| self.flush_is_due.store(false, Relaxed)));
    }

    /// The VM's status, without the workload's fields, which the caller fills in.
    pub(crate) fn status(&self) -> Result<Status> {
        let meminfo = read(&self.meminfo).context("/proc/meminfo")?;
        let bytes = |key| counter(&meminfo, key) << 10;
        let disk = rustix::fs::fstatvfs(&self.root).context("the root file system")?;
        let new_errors = |(file, at_boot): &(File, String)| read(file).is_ok_and(|n| n != *at_boot);
        Ok(Status {
            version: VERSION,
            memory_total_bytes: bytes("MemTotal:"),
            memory_used_bytes: bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
            memory_cache_bytes: bytes("Cached:") + bytes("Buffers:"),
            disk_total_bytes: disk.f_blocks * disk.f_frsize,
            disk_used_bytes: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
            disk_failed: self.flush_failed.load(Relaxed)
                || disk.f_flag.contains(StatVfsMountFlags::RDONLY)
                || self.errors.as_ref().is_some_and(new_errors),
            ..Status::default()
        })
    }
}
