//! The background jobs of the leader replica: draining nodes, and deleting unneeded objects.

use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::try_join_all;
use warren_model::{Result, SandboxId};

use super::Cluster;
use crate::db::{Sql, now};
use crate::fleet::choice::PlacementRequest;
use crate::tables::{objects, sandboxes};

/// Per node. A sandbox is unavailable while it moves, so few move at once.
const EVICTIONS_AT_ONCE: i64 = 4;
const DELETIONS_AT_ONCE: usize = 16;

impl Cluster {
    /// The next sandboxes to move off draining nodes. A sandbox that fits nowhere else keeps
    /// running.
    pub(crate) async fn sandboxes_to_evict(&self) -> Result<Vec<SandboxId>> {
        let (node_cache, mut running) = (self.node_cache.all(), Vec::new());
        for (node, _) in node_cache.iter().filter(|(_, it)| it.row.cordoned && !it.row.is_lost()) {
            let mut db = self.db.read().await?;
            // Free capacity is only accurate once the previous batch has been placed.
            if sandboxes::any_leaving(&mut db, node).await? {
                return Ok(Vec::new());
            }
            running.extend(sandboxes::running_on(&mut db, node, EVICTIONS_AT_ONCE).await?);
        }
        if running.is_empty() {
            return Ok(Vec::new());
        }
        let placements = running.iter().map(|sandbox| PlacementRequest {
            size: Some(sandbox.record.state.size),
            beside: Some(sandbox.node.clone()),
            ..PlacementRequest::default()
        });
        let fits = self.could_place(&placements.collect::<Vec<_>>()).await?;
        let movable: Vec<_> =
            running.into_iter().zip(fits).filter(|(_, fits)| *fits).map(|(it, _)| it.id).collect();
        if !movable.is_empty() {
            self.bucket.probe().await?;
        }
        Ok(movable)
    }

    pub(crate) fn is_leader(&self) -> bool {
        self.is_leader.load(Relaxed)
    }

    pub(crate) async fn collect_objects(&self) -> Result<()> {
        let db = &self.db;
        loop {
            let unneeded = objects::unneeded(&mut *db.read().await?).await?;
            if unneeded.is_empty() {
                break;
            }
            let mut tx = db.write().await?;
            objects::remove(&mut tx, &unneeded).await?;
            tx.commit().await.sql()?;
        }
        let kept_since = now() - self.object_retention.as_millis() as i64;
        loop {
            let loose = objects::loose_before(&mut *db.read().await?, kept_since).await?;
            if loose.is_empty() {
                return Ok(());
            }
            for some in loose.chunks(DELETIONS_AT_ONCE) {
                let deletions = some.iter().map(|key| async move {
                    self.bucket.delete(key).await?;
                    objects::deleted(&mut *db.autocommit().await?, key).await
                });
                try_join_all(deletions).await?;
            }
        }
    }
}
