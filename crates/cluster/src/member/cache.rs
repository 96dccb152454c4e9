//! A node's store is a cache of the object store, except for checkpoints that are not replicated
//! yet.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::sleep;
use warren_model::{CheckpointId, Result};
use warren_node_api::LocalNode;

use super::Member;
use crate::{ControlCall, ReplicationStatus};

/// By default the cache may use the host's file system size divided by this.
const BUDGET_DIVISOR: u64 = 4;
const ASKED_AT_ONCE: usize = 1000;
/// Collection slows by one heartbeat interval for every this many checkpoints, to limit control's
/// load.
const CHECKPOINTS_PER_BEAT: usize = 100;
const LONGEST_WAIT: Duration = Duration::from_secs(120);

impl Member {
    /// Never returns.
    pub(super) async fn keep_cache_bounded(&self) {
        loop {
            let kept = self.collect().await.unwrap_or_else(|error| {
                tracing::warn!(%error, "collection failed, and will be tried again");
                0
            });
            let beats = 1 + (kept / CHECKPOINTS_PER_BEAT) as u32;
            sleep(LONGEST_WAIT.min(self.beat_interval() * beats)).await;
        }
    }

    /// Returns how many checkpoints are left.
    async fn collect(&self) -> Result<usize> {
        let host = &self.local.host;
        // Listed before control is asked: a checkpoint is held from before it has files until after
        // control knows of it.
        let (unheld, held) = host.unheld_checkpoints();
        let (unheld, held) =
            (self.replication_statuses(unheld).await?, self.replication_statuses(held).await?);
        let with = |replication_statuses: &[(CheckpointId, ReplicationStatus)], wanted| -> Vec<_> {
            replication_statuses
                .iter()
                .filter(|(_, replication_status)| *replication_status == wanted)
                .map(|(id, _)| id.clone())
                .collect()
        };
        self.local.end_standbys_of(&with(&held, ReplicationStatus::Deleted)).await;
        let sizes = host.collect(with(&unheld, ReplicationStatus::Deleted)).await?;

        let default = || host.store().filesystem().host_bytes() / BUDGET_DIVISOR;
        let budget = self.cache_mib.map_or_else(default, |mib| mib.saturating_mul(1 << 20));
        let evicted = surplus(
            with(&unheld, ReplicationStatus::Replicated),
            &host.recently_used(),
            &sizes,
            budget,
        );
        Ok(if evicted.is_empty() { sizes } else { host.collect(evicted).await? }.len())
    }

    async fn replication_statuses(
        &self,
        checkpoints: Vec<CheckpointId>,
    ) -> Result<Vec<(CheckpointId, ReplicationStatus)>> {
        let mut replication_statuses = Vec::new();
        for some in checkpoints.chunks(ASKED_AT_ONCE) {
            replication_statuses.extend(
                self.control
                    .ask::<Vec<ReplicationStatus>>(ControlCall::ReplicationStatuses {
                        checkpoints: some.into(),
                    })
                    .await?,
            );
        }
        Ok(checkpoints.into_iter().zip(replication_statuses).collect())
    }
}

/// The checkpoints in `spare` to evict, least recently used, so that the rest fit in the budget.
fn surplus(
    mut spare: Vec<CheckpointId>,
    latest_first: &[CheckpointId],
    sizes: &HashMap<CheckpointId, u64>,
    budget: u64,
) -> Vec<CheckpointId> {
    let places: HashMap<_, _> = latest_first.iter().zip(0..).collect();
    spare.sort_by_key(|id| places.get(id).copied().unwrap_or(usize::MAX));
    let mut total = 0;
    spare.retain(|id| {
        total += sizes.get(id).copied().unwrap_or_default();
        total > budget
    });
    spare
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_go_first() {
        let ids = |letters: &str| letters.chars().map(CheckpointId::from).collect::<Vec<_>>();
        let sizes = ids("abcd").into_iter().map(|id| (id, 10)).collect();
        assert_eq!(surplus(ids("abc"), &ids("dcb"), &sizes, 19), ids("ba"));
        assert_eq!(surplus(ids("abc"), &ids("dcb"), &sizes, 30), ids(""));
    }
}
