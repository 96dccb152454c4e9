//! Watches each running VM's disk, since guests' writes do not pass through admission.
//!
//! The guard limits the disk's speed, reports its growth against the project's quota, and notices
//! when it eats into the host's reserve. It has its own task, since a guest can stall the sandbox's
//! task. The guard only throttles the disk, and leaves stopping the VM to the sandbox's task.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;
use warren_model::Result;
use warren_node_api::DiskUse;

use super::live_disk::{LiveDisk, Stamp};
use crate::errors::Explain;

/// Free space in the store that only checkpoints may use, so that sandboxes can still be paused.
pub(crate) const RESERVE_BYTES: u64 = 1 << 30;
/// What each guest may still write once only the reserve is left.
const RESERVE_GRACE_BYTES: u64 = 16 << 20;
/// How far a running guest may take its project past its quota. It needs room to delete files.
const QUOTA_GRACE_BYTES: u64 = 64 << 20;
/// A smaller change is not worth a write to the database, or a trim.
const STEP_BYTES: u64 = 2 << 20;
const INTERVAL: Duration = Duration::from_millis(200);
/// Report at least this often, since other sandboxes can take the project over or under its quota.
const REPORT_INTERVAL: Duration = Duration::from_secs(30);
const STATUS_LIMIT: Duration = Duration::from_secs(2);

#[async_trait]
pub(crate) trait Quota: Send + Sync {
    /// Returns by how many bytes the project is now over its quota.
    async fn report(&self, used: DiskUse) -> Result<u64>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DiskLimits {
    pub bytes_per_s: Option<u64>,
    pub has_quota: bool,
}

/// Why a VM must stop writing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Overflow {
    Quota,
    Host,
}

/// The handle to one disk's guard task, which ends when this is dropped.
pub(crate) struct Guard {
    pub limits: watch::Sender<DiskLimits>,
    pub overflow: watch::Receiver<Option<Overflow>>,
    _task: AbortOnDropHandle<()>,
}

impl Guard {
    pub(crate) fn new(
        disk: Arc<LiveDisk>,
        limits: DiskLimits,
        quota: impl Quota + 'static,
    ) -> Self {
        let ((limits, chosen), (verdict, overflow)) =
            (watch::channel(limits), watch::channel(None));
        let watcher = Watcher { disk, quota, verdict, seen: Seen::default() };
        let task = tokio::spawn(watcher.run(chosen).in_current_span());
        Self { limits, overflow, _task: AbortOnDropHandle::new(task) }
    }
}

struct Watcher<Q> {
    disk: Arc<LiveDisk>,
    quota: Q,
    verdict: watch::Sender<Option<Overflow>>,
    seen: Seen,
}

#[derive(Default)]
struct Seen {
    reported: Option<(DiskUse, Instant)>,
    excess_bytes: u64,
    /// The smallest gap between the file's allocated size and the guest's use, since a trim.
    slack_bytes: Option<i64>,
    /// The disk's stamp when the slack was last measured.
    stamp: Option<Stamp>,
    /// The disk's `written_bytes` when the host became full.
    written_when_full: Option<u64>,
}

impl<Q: Quota> Watcher<Q> {
    async fn run(mut self, mut limits: watch::Receiver<DiskLimits>) {
        let mut host_is_full = self.disk.host_is_full.clone();
        loop {
            let (now, is_full) = (*limits.borrow_and_update(), *host_is_full.borrow_and_update());
            let stepped = self.step(now, is_full).await;
            if let Err(error) = &stepped {
                tracing::debug!(%error, "cannot guard the disk at present");
            }
            tokio::select! {
                () = sleep(INTERVAL), if now.has_quota || is_full || stepped.is_err() => {}
                Ok(()) = limits.changed() => {}
                Ok(()) = host_is_full.changed() => {}
                else => return,
            }
        }
    }

    async fn step(&mut self, limits: DiskLimits, host_is_full: bool) -> Result<()> {
        self.disk.limit(limits.bytes_per_s).await?;
        let mut overflow = None;
        if host_is_full {
            let written = self.disk.measure().await?.0.written_bytes;
            let before = self.seen.written_when_full.map_or(written, |it| it.min(written));
            self.seen.written_when_full = Some(before);
            overflow = (written > before + RESERVE_GRACE_BYTES).then_some(Overflow::Host);
        } else {
            self.seen.written_when_full = None;
        }
        if overflow.is_none() && limits.has_quota && self.is_past_quota().await? {
            overflow = Some(Overflow::Quota);
        }
        let braking = self.disk.throttle(overflow.is_some()).await;
        self.verdict.send_if_modified(|old| std::mem::replace(old, overflow) != overflow);
        braking
    }

    /// Whether the guest has kept writing beyond the quota and its grace.
    async fn is_past_quota(&mut self) -> Result<bool> {
        let was_past = *self.verdict.borrow() == Some(Overflow::Quota);
        let before = self.written_on_record();
        let stamp = self.report().await?;
        if self.seen.excess_bytes > 0 && !was_past && self.seen.stamp.replace(stamp) != Some(stamp)
        {
            // An older agent refuses to trim, and then no space is reclaimed.
            let _ = self.trim_if_freed(stamp).await;
            self.report().await?;
        }
        let written = self.written_on_record();
        Ok(written.min(self.seen.excess_bytes) > QUOTA_GRACE_BYTES
            && (was_past || written > before))
    }

    fn written_on_record(&self) -> u64 {
        self.seen.reported.as_ref().map_or(0, |(used, _)| used.written_bytes)
    }

    async fn report(&mut self) -> Result<Stamp> {
        let (used, stamp) = self.disk.measure().await?;
        let still_holds = |(old, when): &(DiskUse, Instant)| {
            old.checkpoint == used.checkpoint
                && old.written_bytes.abs_diff(used.written_bytes) < STEP_BYTES
                && old.kept_bytes.abs_diff(used.kept_bytes) < STEP_BYTES
                && old.expanded_bytes.abs_diff(used.expanded_bytes) < STEP_BYTES
                && when.elapsed() < REPORT_INTERVAL
        };
        if !self.seen.reported.as_ref().is_some_and(still_holds) {
            self.seen.excess_bytes = self.quota.report(used.clone()).await?;
            self.seen.reported = Some((used, Instant::now()));
        }
        Ok(stamp)
    }

    async fn trim_if_freed(&mut self, stamp: Stamp) -> Result<()> {
        let slack = self.slack(stamp).await?;
        match self.seen.slack_bytes {
            Some(least) if slack.saturating_sub(least) < STEP_BYTES.cast_signed() => {
                self.seen.slack_bytes = Some(least.min(slack));
            }
            _ => {
                self.seen.slack_bytes = Some(slack);
                self.disk.trim().await?;
                self.seen.slack_bytes = Some(self.slack(self.disk.measure().await?.1).await?);
            }
        }
        Ok(())
    }

    async fn slack(&self, (_, allocated_bytes): Stamp) -> Result<i64> {
        let asking = timeout(STATUS_LIMIT, self.disk.agent.status()).await;
        let used_bytes = asking.map_err(std::io::Error::from).explain()??.disk_used_bytes;
        Ok(allocated_bytes.cast_signed().saturating_sub_unsigned(used_bytes))
    }
}
