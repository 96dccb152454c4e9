//! A running VM's disk, for `disk_guard` and captures: its size on the host and its rate limit.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::{Mutex, OwnedMutexGuard, watch};
use tokio::time::timeout;
use warren_model::Result;
use warren_node_api::{Agent, DiskUse};
use warren_store::{Checkpoint, Disk};
use warren_vmm::Monitor;

use crate::errors::{Explain, blocking};

const TRICKLE_BYTES_PER_S: u64 = 256 << 10;
/// The timeout for the guest to list its free space. It can keep writing for that long.
const TRIM_LIMIT: Duration = Duration::from_secs(5);

pub(crate) struct LiveDisk {
    pub files: Arc<Disk>,
    reflinks: bool,
    pub(super) agent: Agent,
    monitor: Box<dyn Monitor>,
    pub(super) host_is_full: watch::Receiver<bool>,
    base: parking_lot::Mutex<Option<Checkpoint>>,
    measured: parking_lot::Mutex<Option<Measured>>,
    rate: Mutex<Rate>,
    /// Held for a capture or a trim, which must not overlap.
    exclusive: Arc<Mutex<()>>,
}

/// See [`Disk::stamp`].
pub(crate) type Stamp = (SystemTime, u64);

struct Measured {
    stamp: Stamp,
    checkpoint: String,
    growth: (u64, u64),
}

#[derive(Default)]
struct Rate {
    chosen: Option<u64>,
    is_braked: bool,
    phase: CaptureStage,
    /// The limit that the VMM was last given. `None` if that is not known.
    applied: Option<Option<u64>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum CaptureStage {
    #[default]
    Running,
    /// The guest is flushing for a capture, which the user's rate limit must not delay.
    Flushing,
    /// The guest is stopped for a snapshot, which must not record a rate limit.
    Saving,
}

impl LiveDisk {
    pub(crate) fn new(
        files: Disk,
        reflinks: bool,
        agent: Agent,
        monitor: Box<dyn Monitor>,
        host_is_full: watch::Receiver<bool>,
    ) -> Self {
        let (files, (base, measured, exclusive)) = (Arc::new(files), Default::default());
        let rate = Mutex::new(Rate { applied: Some(None), ..Rate::default() });
        Self { files, reflinks, agent, monitor, host_is_full, base, measured, rate, exclusive }
    }

    /// Marks the VMM's limit as unknown, for an adopted VM that an earlier server may have limited.
    pub(crate) async fn forget_rate(&self) {
        self.rate.lock().await.applied = None;
    }

    /// Records the checkpoint that the disk's shadow now equals.
    pub(crate) fn rebase(&self, base: Option<Checkpoint>) {
        *self.base.lock() = base;
    }

    pub(crate) async fn exclude_trims(&self) -> OwnedMutexGuard<()> {
        self.exclusive.clone().lock_owned().await
    }

    pub(crate) fn is_host_full(&self) -> bool {
        *self.host_is_full.borrow()
    }

    pub(crate) async fn is_braked(&self) -> bool {
        self.rate.lock().await.is_braked
    }

    pub(crate) async fn enter(&self, phase: CaptureStage) -> Result<()> {
        self.change_rate(|rate| rate.phase = phase).await
    }

    pub(super) async fn limit(&self, bytes_per_s: Option<u64>) -> Result<()> {
        self.change_rate(|rate| rate.chosen = bytes_per_s).await
    }

    /// Throttles the disk to `TRICKLE_BYTES_PER_S`, whatever its own limit.
    pub(super) async fn throttle(&self, is_braked: bool) -> Result<()> {
        self.change_rate(|rate| rate.is_braked = is_braked).await
    }

    async fn change_rate(&self, change: impl FnOnce(&mut Rate)) -> Result<()> {
        let mut rate = self.rate.lock().await;
        change(&mut rate);
        let wanted = match rate.phase {
            CaptureStage::Saving => None,
            _ if rate.is_braked => Some(TRICKLE_BYTES_PER_S),
            CaptureStage::Flushing => None,
            CaptureStage::Running => rate.chosen,
        };
        if rate.applied.take() != Some(wanted) {
            self.monitor.limit_disk(wanted).await.explain()?;
        }
        rate.applied = Some(wanted);
        Ok(())
    }

    /// Punches holes where the guest has freed space, unless a capture is under way.
    pub(crate) async fn trim(&self) -> Result<()> {
        let Ok(exclusive) = self.exclusive.clone().try_lock_owned() else { return Ok(()) };
        let Ok(offered) = timeout(TRIM_LIMIT, self.agent.free_space()).await else { return Ok(()) };
        let ((free, standstill), files) = (offered?, self.files.clone());
        blocking(move || {
            // Held by the blocking thread, which keeps running even if the caller is cancelled.
            let _held = (standstill, exclusive);
            files.erase(&free).explain()
        })
        .await
    }

    pub(crate) async fn measure(self: &Arc<Self>) -> Result<(DiskUse, Stamp)> {
        let disk = self.clone();
        blocking(move || {
            let (base, earlier) = (disk.base.lock().clone(), disk.measured.lock().take());
            let checkpoint = base.as_ref().map(|base| base.id().to_owned()).unwrap_or_default();
            let stamp = disk.files.stamp().explain()?;
            let growth @ (written_bytes, erased_bytes) = match earlier {
                Some(it) if (it.stamp, &it.checkpoint) == (stamp, &checkpoint) => it.growth,
                _ => disk.files.growth(disk.reflinks).explain()?,
            };
            *disk.measured.lock() =
                Some(Measured { stamp, checkpoint: checkpoint.clone(), growth });
            let kept_bytes = base.map_or(0, |base| base.disk_bytes()).saturating_sub(erased_bytes);
            Ok((
                DiskUse {
                    checkpoint: checkpoint.into(),
                    written_bytes,
                    kept_bytes,
                    expanded_bytes: stamp.1,
                },
                stamp,
            ))
        })
        .await
    }
}
