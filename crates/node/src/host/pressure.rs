//! The host's own watch over its memory, CPUs and disk, for `admission`.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::{Host, facts};
use crate::admission::disk_guard::RESERVE_BYTES;
use crate::admission::memory::SAMPLE_INTERVAL;
use crate::admission::shares::WEIGHING_INTERVAL;

const DISK_INTERVAL: Duration = Duration::from_millis(200);

impl Host {
    pub(super) fn watch_pressure(self: &Arc<Self>) {
        self.every(SAMPLE_INTERVAL, Self::sample_memory);
        self.every(WEIGHING_INTERVAL, |host| host.shares.weigh());
        self.every(DISK_INTERVAL, Self::sample_disk);
    }

    /// Each has a thread of its own while it runs, so a slow disk delays no other.
    fn every(self: &Arc<Self>, interval: Duration, step: fn(&Self)) {
        let host = self.clone();
        self.until_closed(async move {
            loop {
                sleep(interval).await;
                let host = host.clone();
                let _ = spawn_blocking(move || step(&host)).await;
            }
        });
    }

    fn sample_memory(&self) {
        if self.memory.sample(facts::memory()) {
            self.shares.all().iter().for_each(|share| share.freeze());
        } else if !*self.frozen.borrow() {
            self.shares.all().iter().for_each(|share| share.thaw());
        }
    }

    /// Guests write without asking, so this also grows the store before they need it.
    fn sample_disk(&self) {
        let _ = self.store.make_room(RESERVE_BYTES);
        let is_full = self.store_free_bytes() < RESERVE_BYTES;
        self.is_full.send_if_modified(|was| std::mem::replace(was, is_full) != is_full);
    }
}
