//! The work of a cluster that nobody asks for. One replica does it, and another if that one dies.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::try_join_all;
use warren_model::Result;
use warren_node_api::Request;

use super::Cluster;
use crate::db::{Sql, now};
use crate::fleet::PlacementRequest;
use crate::tables::{objects, sandboxes};
use crate::{BASE, Control};

const SECOND: Duration = Duration::from_secs(1);
/// From each node. A sandbox is away for as long as its move takes, so few move at once.
const EVICTIONS_AT_ONCE: i64 = 4;
const DELETIONS_AT_ONCE: usize = 16;

impl Control {
    pub(super) async fn run_jobs(self: &Arc<Self>, cluster: &Cluster) {
        // Every replica does this one, as only it knows which of its own it has not started.
        let ending =
            self.each_replica_every(SECOND, "ending operations", || self.end_orphaned_operations());
        tokio::join!(
            ending,
            self.each_replica_every(5 * SECOND, "addresses", || self.learn_addresses(cluster)),
            self.every(SECOND, "relaunching", || self.relaunch_stranded()),
            self.every(SECOND, "draining", || self.drain(cluster)),
            self.every(SECOND, "collection", || cluster.collect_objects()),
            self.every(SECOND, "building `base`", || self.build_base(cluster)),
        );
    }

    async fn build_base(self: &Arc<Self>, cluster: &Cluster) -> Result<()> {
        if cluster.node_cache.all().values().any(|member| member.is_ready()) {
            let control = self.clone();
            self.apart(BASE.into(), async move { control.ensure_base(None).await });
        }
        Ok(())
    }

    /// Any request moves a sandbox that needs it, and launches one that should be running.
    async fn relaunch_stranded(self: &Arc<Self>) -> Result<()> {
        let stranded = sandboxes::stranded(&mut *self.db.read().await?).await?;
        self.submit_apart(stranded, &[Request::Refresh]);
        Ok(())
    }

    /// A sandbox that has nowhere to go runs on where it is.
    async fn drain(self: &Arc<Self>, cluster: &Cluster) -> Result<()> {
        let (node_cache, mut running) = (cluster.node_cache.all(), Vec::new());
        for (node, _) in node_cache.iter().filter(|(_, it)| it.row.cordoned && !it.row.is_lost()) {
            let mut db = self.db.read().await?;
            // Room is counted again only once the last have taken theirs.
            if sandboxes::any_leaving(&mut db, node).await? {
                return Ok(());
            }
            running.extend(sandboxes::running_on(&mut db, node, EVICTIONS_AT_ONCE).await?);
        }
        if running.is_empty() {
            return Ok(());
        }
        let placements = running.iter().map(|sandbox| PlacementRequest {
            size: Some(sandbox.record.state.size),
            beside: Some(sandbox.node.clone()),
            ..PlacementRequest::default()
        });
        let fits = cluster.could_place(&placements.collect::<Vec<_>>()).await?;
        let movable: Vec<_> =
            running.into_iter().zip(fits).filter(|(_, fits)| *fits).map(|(it, _)| it.id).collect();
        if !movable.is_empty() {
            cluster.bucket.probe().await?;
            self.submit_apart(movable, &[Request::Evict, Request::Refresh]);
        }
        Ok(())
    }
}

impl Cluster {
    pub(crate) fn is_leader(&self) -> bool {
        self.is_leader.load(Relaxed)
    }

    async fn collect_objects(&self) -> Result<()> {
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
                    objects::deleted(&mut *db.write_at_once().await?, key).await
                });
                try_join_all(deletions).await?;
            }
        }
    }
}
