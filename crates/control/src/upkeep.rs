//! The work that nobody asks for: deadlines of paused sandboxes, collection, metering, forgetting.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use warren_model::Result;
use warren_node::{DAMAGED, Host};
use warren_node_api::{Purge, Request};

use crate::builds::UPLOADS_KEPT;
use crate::db::{Sql, now, within_limit};
use crate::tables::{checkpoints, labels, nodes, operations, sandboxes, steps, uploads, usage};
use crate::{Control, idempotency, keys, notes};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
const ACTIVE_JOBS: usize = 256;
/// How long ended operations, replies to replay and expired keys are kept.
const MEMORY_MS: i64 = 24 * 3_600_000;

impl Control {
    pub(crate) async fn keep_up(self: &Arc<Self>) {
        let forgetting_here = || async { self.uploads.forget_unused() }.map(Ok);
        tokio::join!(
            self.admission.room.run(),
            self.each_replica_every(SECOND, "ending requests", || self.end_unauthorised_requests()),
            self.every(SECOND, "retention", || self.delete_past_retention()),
            self.every(SECOND, "undoing launches", || self.undo_failed_launches()),
            self.every(MINUTE, "metering", || self.meter_storage()),
            self.every(HOUR, "forgetting", || self.forget()),
            self.each_replica_every(HOUR, "forgetting uploads", forgetting_here),
        );
    }

    /// On one machine. Nothing is collected until `reconciled`: by then, each adopted VM holds what
    /// it needs.
    pub(crate) async fn keep_collecting(
        &self,
        host: &Arc<Host>,
        reconciled: impl Future<Output = ()>,
    ) {
        reconciled.await;
        loop {
            report("collection", self.collect(host).await);
            tokio::time::sleep(SECOND).await;
            // A checkpoint that a VM still held is freed with no word to us, hence the timeout.
            let _ = tokio::time::timeout(MINUTE, self.db.garbage.notified()).await;
        }
    }

    async fn collect(&self, host: &Arc<Host>) -> Result<()> {
        // Listed before the rows are read: a checkpoint is held from before it has files until
        // after it has a row, so one that is neither held now nor in a row then is garbage.
        let (mut garbage, mut held) = host.unheld_checkpoints();
        let stored: HashMap<_, _> =
            checkpoints::sizes(&mut *self.db.read().await?).await?.into_iter().collect();
        garbage.retain(|id| !stored.contains_key(id));
        held.retain(|id| !stored.contains_key(id));
        if !held.is_empty() {
            host.end_standbys_of(&held).await;
            self.db.garbage.notify_one();
        }
        let sizes = host.collect(garbage).await?;

        let mut tx = self.db.write().await?;
        if host.store().damaged_layers() > 0 {
            for checkpoint in host.damaged_among(stored.keys()) {
                let reason = format!("{DAMAGED}; roll it back, or restore a backup");
                sandboxes::explain_paused_on(&mut tx, checkpoint, &reason).await?;
            }
        }
        for (id, bytes) in sizes {
            if stored.get(&id).is_some_and(|known| known.cast_unsigned() != bytes) {
                checkpoints::set_size(&mut tx, &id, bytes.cast_signed()).await?;
            }
        }
        tx.commit().await.sql()
    }

    async fn delete_past_retention(self: &Arc<Self>) -> Result<()> {
        let due = sandboxes::past_retention(&mut *self.db.read().await?, now()).await?;
        // Each task checks its deadline again, in case the sandbox has been woken meanwhile.
        self.submit_apart(due, &[Request::Refresh]);
        Ok(())
    }

    async fn undo_failed_launches(self: &Arc<Self>) -> Result<()> {
        let left_by_failure = sandboxes::left_by_failure(&mut *self.db.read().await?).await?;
        self.submit_apart(left_by_failure, &[Request::Delete(Purge::All)]);
        Ok(())
    }

    /// Submits the requests in turn to each sandbox, and waits for none: one that is stuck must hold
    /// up no other.
    pub(crate) fn submit_apart(self: &Arc<Self>, sandboxes: Vec<String>, requests: &[Request]) {
        for id in sandboxes {
            let (control, requests) = (self.clone(), requests.to_vec());
            self.apart(id.clone(), async move {
                for request in requests {
                    control.submit(&id, request.into()).await?;
                }
                Ok(())
            });
        }
    }

    /// Does nothing if work on that subject is in hand, or too much is. Its background job finds it again.
    pub(crate) fn apart(
        self: &Arc<Self>,
        subject: String,
        work: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        let mut active_jobs = self.active_jobs.lock();
        if active_jobs.len() < ACTIVE_JOBS && active_jobs.insert(subject.clone()) {
            let control = self.clone();
            self.in_background(async move {
                report(&subject, tokio::time::timeout(HOUR, work).await.unwrap_or(Ok(())));
                control.active_jobs.lock().remove(&subject);
            });
        }
    }

    async fn meter_storage(&self) -> Result<()> {
        usage::add_storage(&mut *self.db.write_at_once().await?, MINUTE).await
    }

    async fn forget(&self) -> Result<()> {
        let (before, db) = (now() - MEMORY_MS, &self.db);
        // These can be long, and so shut nobody out.
        operations::forget_before(&mut *db.write_at_once().await?, before).await?;
        idempotency::forget_before(&mut *db.write_at_once().await?, before).await?;
        labels::forget_unused(&mut *db.write_at_once().await?).await?;
        let mut tx = db.write().await?;
        keys::forget_expired_before(&mut tx, before).await?;
        usage::condense(&mut tx).await?;
        notes::forget_expired(&mut tx).await?;
        nodes::forget_lost_before(&mut tx, before).await?;
        uploads::forget_before(&mut tx, now() - UPLOADS_KEPT.as_millis() as i64).await?;
        steps::trim(&mut tx).await?;
        self.db.prune_and_commit(tx).await
    }

    /// In a cluster, only one replica does the work.
    pub(crate) async fn every<F: Future<Output = Result<()>>>(
        &self,
        period: Duration,
        job: &str,
        work: impl Fn() -> F,
    ) {
        let if_ours = || {
            let work = self.cluster().is_none_or(|cluster| cluster.is_leader()).then(&work);
            OptionFuture::from(work).map(|outcome| outcome.unwrap_or(Ok(())))
        };
        self.each_replica_every(period, job, if_ours).await;
    }

    pub(crate) async fn each_replica_every<F: Future<Output = Result<()>>>(
        &self,
        period: Duration,
        job: &str,
        work: impl Fn() -> F,
    ) {
        let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + period, period);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            report(job, within_limit(work()).await);
        }
    }
}

fn report(job: &str, outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!(job, %error, "upkeep failed, and will be tried again");
    }
}
