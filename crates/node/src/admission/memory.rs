//! Tracks the host's free memory. It is overcommitted, so guests can exhaust it.
//!
//! Below the low watermark, the node pauses its idlest sandboxes. Guests can touch memory faster
//! than that frees it, so at half of the watermark every VM is frozen until there is room again.
//! That keeps the kernel's OOM killer from running.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use warren_model::{Code, Error, Result};
use warren_vmm::{Cgroups, MemoryLimit};

pub(crate) const SAMPLE_INTERVAL: Duration = Duration::from_millis(50);
/// The low watermark is the total memory divided by this, within the two bounds below.
const LOW_DIVISOR: u64 = 16;
const LOWEST_LOW_BYTES: u64 = 512 << 20;
const HIGHEST_LOW_BYTES: u64 = 16 << 30;
const LEAST_IDLE: Duration = Duration::from_secs(1);
/// How long a launch waits for other sandboxes to be paused.
const LAUNCH_WAIT: Duration = Duration::from_secs(30);

pub(crate) struct Memory {
    cgroups: Cgroups,
    low_bytes: u64,
    available_bytes: AtomicU64,
    /// Memory reserved for the captures that are under way.
    reserved_bytes: Arc<AtomicU64>,
    short: Notify,
    exhausted: watch::Sender<bool>,
}

pub(crate) struct Reservation(Arc<AtomicU64>, u64);

impl Memory {
    /// `host` is the whole machine's memory, before any cgroup's limit.
    pub(crate) fn new(cgroups: Cgroups, host: MemoryLimit) -> Self {
        let limits = cgroups.memory_limits(host.bytes);
        let bytes = limits.iter().map(|limit| limit.bytes).fold(host.bytes, u64::min);
        let memory = Self {
            cgroups,
            low_bytes: (bytes / LOW_DIVISOR).clamp(LOWEST_LOW_BYTES, HIGHEST_LOW_BYTES),
            available_bytes: AtomicU64::default(),
            reserved_bytes: Arc::default(),
            short: Notify::new(),
            exhausted: watch::Sender::new(false),
        };
        memory.sample(Ok(host));
        memory
    }

    /// Blocks. Returns whether the memory is exhausted.
    pub(crate) fn sample(&self, host: io::Result<MemoryLimit>) -> bool {
        // A host that is out of descriptors keeps the last sample.
        let Ok(host) = host else { return self.is_exhausted() };
        let limits = self.cgroups.memory_limits(host.bytes).into_iter();
        let available = limits.map(|it| it.available_bytes).fold(host.available_bytes, u64::min);
        self.available_bytes.store(available, Relaxed);
        if available < self.low_bytes {
            self.short.notify_waiters();
        }
        // Hysteresis, so that VMs do not flap between frozen and running.
        let mark = self.floor_bytes() + if self.is_exhausted() { self.low_bytes / 8 } else { 0 };
        let is_exhausted = available < mark;
        self.exhausted.send_if_modified(|was| std::mem::replace(was, is_exhausted) != is_exhausted);
        is_exhausted
    }

    fn floor_bytes(&self) -> u64 {
        self.low_bytes / 2
    }

    fn is_exhausted(&self) -> bool {
        *self.exhausted.borrow()
    }

    /// Whether `bytes` more could be used without pausing anything.
    pub(crate) fn has_to_spare(&self, bytes: u64) -> bool {
        self.available_bytes.load(Relaxed)
            >= self.low_bytes + self.reserved_bytes.load(Relaxed) + bytes
    }

    pub(crate) fn reserve(&self, bytes: u64) -> Option<Reservation> {
        self.reserved_bytes.fetch_add(bytes, Relaxed);
        Some(Reservation(self.reserved_bytes.clone(), bytes)).filter(|_| self.has_to_spare(0))
    }

    pub(crate) fn check_room(&self, bytes: u64) -> Result<()> {
        let has_room = self.available_bytes.load(Relaxed) >= self.floor_bytes() + bytes;
        has_room.then_some(()).ok_or_else(|| self.refusal())
    }

    pub(crate) fn refusal(&self) -> Error {
        Code::NoCapacity.because(format!(
            "the host has only {} MiB of memory free; try again when some sandboxes have paused or ended",
            self.available_bytes.load(Relaxed) >> 20
        ))
    }

    /// Waits until `bytes` can be used, and asks meanwhile for sandboxes to be paused.
    pub(crate) async fn make_room(&self, bytes: u64) -> Result<()> {
        let waiting = async {
            while self.check_room(bytes).is_err() {
                self.short.notify_waiters();
                sleep(SAMPLE_INTERVAL).await;
            }
        };
        timeout(LAUNCH_WAIT, waiting).await.map_err(|_| self.refusal())
    }

    /// Resolves when a sandbox should be paused, with how long it must have been idle. That is zero
    /// only when memory is exhausted, so a request is interrupted only as a last resort.
    pub(crate) async fn short(&self) -> Duration {
        self.short.notified().await;
        if self.is_exhausted() { Duration::ZERO } else { LEAST_IDLE }
    }

    /// Resolves once memory has been exhausted continuously for `time`.
    pub(crate) async fn exhausted_for(&self, time: Duration) {
        let mut exhausted = self.exhausted.subscribe();
        // These waits fail only once the sender is gone, and `self` has it.
        while exhausted.wait_for(|it| *it).await.is_ok() {
            if timeout(time, exhausted.wait_for(|it| !it)).await.is_err() {
                return;
            }
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}
