//! Samples the host's memory, CPU use and disk in the background, for `admission`.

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

    /// Runs `step` periodically on a blocking thread, so that a slow disk delays no other sampler.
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

    /// Also grows the store ahead of need, since guests' writes do not pass through admission.
    fn sample_disk(&self) {
        let _ = self.store.make_room(RESERVE_BYTES);
        let is_full = self.store_free_bytes() < RESERVE_BYTES;
        self.is_full.send_if_modified(|was| std::mem::replace(was, is_full) != is_full);
    }
}
