//! Notices changes to the root file system, so that a step which changed nothing costs nothing.
//!
//! fanotify reports every change at once, but for writes through a memory mapping. Those show at
//! the next flush, as sectors that were written with no event to explain them.

use std::fs::File;
use std::io::Read;

use parking_lot::{Mutex, MutexGuard};
use warren_files::failure::Context;
use warren_protocol::ROOT_DEVICE;

use crate::cgroup::read;
use crate::{kernel, log};

/// One event is enough, so a short queue keeps a busy writer's events cheap.
const QUEUED_EVENTS: &str = "64";
const QUEUE_SETTING: &str = "/proc/sys/fs/fanotify/max_queued_events";
/// Where `struct fanotify_event_metadata` has its mask. It begins with its length.
const MASK_OFFSET: usize = 8;
/// Where a block device's `stat` has the sectors written.
const SECTORS_FIELD: usize = 6;

pub(crate) struct Changes {
    /// Absent if the kernel lacks fanotify. Each look then counts as a change.
    queue: Option<File>,
    statistics: Option<File>,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    /// Rises with whatever explains written sectors.
    events: u64,
    changes: u64,
    changes_at_stop: u64,
    /// A file that was open for writing has been closed. It may have been mapped.
    was_closed: bool,
    /// The events that the last flush covered, and the sectors written by its end.
    flushed: Option<(u64, Option<u64>)>,
}

impl Changes {
    pub(crate) fn watch(root: &File) -> Self {
        // A group takes its queue's length from the setting when it is made.
        let usual = std::fs::read(QUEUE_SETTING);
        let _ = std::fs::write(QUEUE_SETTING, QUEUED_EVENTS);
        let queue = kernel::watch_file_system(root).context("watching the disk");
        let _ = usual.and_then(|usual| std::fs::write(QUEUE_SETTING, usual));
        Self {
            queue: queue.inspect_err(|failure| log(&failure.message)).ok(),
            statistics: File::open(ROOT_DEVICE.replace("/dev", "/sys/block") + "/stat").ok(),
            seen: Mutex::default(),
        }
    }

    /// A number that rises when files change.
    pub(crate) fn count(&self) -> u64 {
        self.look().changes
    }

    /// Whether files have changed since the workload was last stopped for a capture, or launched.
    pub(crate) fn are_unsaved(&self) -> bool {
        let seen = self.look();
        seen.changes != seen.changes_at_stop
    }

    pub(crate) fn note_stop(&self) {
        let mut seen = self.look();
        (seen.changes_at_stop, seen.was_closed) = (seen.changes, false);
    }

    pub(crate) fn assume_change(&self) {
        self.seen.lock().changes += 1;
    }

    /// Excuses the next flush's sectors, which the agent causes without any event.
    pub(crate) fn expect_own_sectors(&self) {
        self.seen.lock().events += 1;
    }

    /// Whether only a flush can tell if a mapping was written to. `is_mapped` says that a process
    /// which still runs may have one.
    pub(crate) fn need_a_flush(&self, is_mapped: bool) -> bool {
        let mut seen = self.look();
        let was_closed = std::mem::take(&mut seen.was_closed);
        if seen.flushed.is_some_and(|(events, _)| events == seen.events) {
            return was_closed || is_mapped;
        }
        // Other writes are waiting, so a flush would prove nothing.
        seen.changes += u64::from(was_closed);
        false
    }

    pub(crate) fn during_flush<T>(&self, flush: impl FnOnce() -> T) -> T {
        let covered = self.look().events;
        let outcome = flush();
        let (mut seen, sectors) = (self.look(), self.sectors_written());
        if seen.flushed.is_some_and(|(events, earlier)| events == seen.events && earlier != sectors)
        {
            seen.changes += 1;
        }
        seen.flushed = Some((covered, sectors));
        outcome
    }

    fn sectors_written(&self) -> Option<u64> {
        let statistics = read(self.statistics.as_ref()?).ok()?;
        statistics.split_whitespace().nth(SECTORS_FIELD)?.parse().ok()
    }

    /// Takes the queued events into account.
    fn look(&self) -> MutexGuard<'_, Seen> {
        let (mut seen, mut buffer) = (self.seen.lock(), [0; 16 << 10]);
        // One read takes the whole queue.
        let length =
            self.queue.as_ref().map_or(0, |mut queue| queue.read(&mut buffer).unwrap_or(0));
        let mask = masks(&buffer[..length]).fold(0, |all, mask| all | mask);
        if mask & !libc::FAN_CLOSE_WRITE != 0 || self.queue.is_none() {
            seen.events += 1;
            seen.changes += 1;
        } else {
            seen.was_closed |= mask != 0;
        }
        seen
    }
}

fn masks(mut events: &[u8]) -> impl Iterator<Item = u64> {
    std::iter::from_fn(move || {
        let length = u32::from_ne_bytes(*events.first_chunk()?) as usize;
        let mask = u64::from_ne_bytes(*events.get(MASK_OFFSET..length)?.first_chunk()?);
        events = &events[length..];
        Some(mask)
    })
}
