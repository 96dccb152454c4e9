//! Background jobs: deadlines of paused sandboxes, metering, and deleting expired rows.

mod collection;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use warren_model::{Result, SandboxId};
use warren_node_api::{Request, Submission};

use crate::access::{idempotency, keys, notes};
use crate::db::{Lock, now, within_limit};
use crate::fleet::cluster::Cluster;
use crate::operations::undo_launch;
use crate::tables::approvals::{self, Abandoned};
use crate::tables::{build_steps, history, labels, nodes, operations, sandboxes, uploads, usage};
use crate::templates::upload_files::UPLOADS_KEPT;
use crate::{BASE, Control};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
const ACTIVE_JOBS: usize = 256;
/// How long ended operations, replies to replay and expired keys are kept.
const RETENTION_MS: i64 = 24 * 3_600_000;

pub(crate) struct Upkeep {
    control: Arc<Control>,
    /// The subject of each job that is running, such as a sandbox's id.
    active_jobs: Mutex<HashSet<String>>,
}

impl Upkeep {
    pub(crate) fn new(control: Arc<Control>) -> Arc<Self> {
        Arc::new(Self { control, active_jobs: Mutex::default() })
    }

    /// Never returns.
    pub(crate) async fn run(self: &Arc<Self>) {
        let Control { access, admission, events, templates, .. } = &*self.control;
        let forgetting_here = || async { templates.uploads.forget_unused() }.map(Ok);
        tokio::join!(
            admission.room.run(),
            self.each_replica_every(SECOND, "ending requests", || access
                .end_unauthorised_requests()),
            self.each_replica_every(SECOND / 2, "events", || events.pass_on(self.is_leader())),
            self.every(SECOND, "retention", || self.delete_past_retention()),
            self.every(SECOND, "undoing launches", || self.undo_failed_launches()),
            self.every(MINUTE, "metering", || self.meter_storage()),
            self.every(HOUR, "forgetting", || self.forget()),
            self.each_replica_every(HOUR, "forgetting uploads", forgetting_here),
        );
    }

    /// The jobs that only a cluster has. Never returns.
    pub(crate) async fn run_for(self: &Arc<Self>, cluster: &Cluster) {
        let operations = &self.control.operations;
        tokio::join!(
            // Only a replica itself knows which of its own operations it has not started.
            self.each_replica_every(SECOND, "ending operations", || operations.end_orphaned()),
            self.each_replica_every(5 * SECOND, "addresses", || cluster.learn_addresses()),
            self.every(SECOND, "relaunching", || self.relaunch_stranded()),
            self.every(SECOND, "draining", || self.drain(cluster)),
            self.every(SECOND, "collection", || cluster.collect_objects()),
            self.every(SECOND, "building `base`", || self.build_base(cluster)),
        );
    }

    async fn build_base(self: &Arc<Self>, cluster: &Cluster) -> Result<()> {
        if cluster.has_ready_node() {
            let templates = self.control.templates.clone();
            self.start_job(BASE.into(), async move { templates.ensure_base(None).await });
        }
        Ok(())
    }

    /// Any request, even `Refresh`, moves a stranded sandbox to a live node and launches it.
    async fn relaunch_stranded(self: &Arc<Self>) -> Result<()> {
        let stranded = sandboxes::stranded(&mut *self.control.db.read().await?).await?;
        self.submit_in_background(stranded, &[Request::Refresh.into()]);
        Ok(())
    }

    async fn drain(self: &Arc<Self>, cluster: &Cluster) -> Result<()> {
        let evicted = cluster.sandboxes_to_evict().await?;
        self.submit_in_background(evicted, &[Request::Evict.into(), Request::Refresh.into()]);
        Ok(())
    }

    async fn delete_past_retention(self: &Arc<Self>) -> Result<()> {
        let due = sandboxes::past_retention(&mut *self.control.db.read().await?, now()).await?;
        // Each task checks its deadline again, in case the sandbox has been woken meanwhile.
        self.submit_in_background(due, &[Request::Refresh.into()]);
        Ok(())
    }

    async fn undo_failed_launches(self: &Arc<Self>) -> Result<()> {
        let left_by_failure =
            sandboxes::left_by_failure(&mut *self.control.db.read().await?).await?;
        self.submit_in_background(left_by_failure, &[undo_launch()]);
        Ok(())
    }

    /// Submits the requests in order to each sandbox, in a job each, so that a stuck one blocks no
    /// other.
    fn submit_in_background(self: &Arc<Self>, sandboxes: Vec<SandboxId>, requests: &[Submission]) {
        for id in sandboxes {
            let (fleet, requests) = (self.control.fleet.clone(), requests.to_vec());
            self.start_job(id.to_string(), async move {
                for request in requests {
                    fleet.submit(&id, request).await?;
                }
                Ok(())
            });
        }
    }

    /// Skipped if a job on that subject is running, or too many are: the next tick retries.
    fn start_job(
        self: &Arc<Self>,
        subject: String,
        work: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        let mut active_jobs = self.active_jobs.lock();
        if active_jobs.len() < ACTIVE_JOBS && active_jobs.insert(subject.clone()) {
            let this = self.clone();
            self.control.tasks.spawn_until_stopped(async move {
                report(&subject, tokio::time::timeout(HOUR, work).await.unwrap_or(Ok(())));
                this.active_jobs.lock().remove(&subject);
            });
        }
    }

    async fn meter_storage(&self) -> Result<()> {
        usage::add_storage(&mut *self.control.db.autocommit().await?, MINUTE).await
    }

    async fn forget(&self) -> Result<()> {
        let (before, db) = (now() - RETENTION_MS, &self.control.db);
        // These can be slow, so they run outside the transaction and its lock.
        operations::forget_before(&mut *db.autocommit().await?, before).await?;
        idempotency::forget_before(&mut *db.autocommit().await?, before).await?;
        labels::forget_unused(&mut *db.autocommit().await?).await?;
        history::forget_unused(&mut *db.autocommit().await?).await?;
        self.control.events.forget_old().await?;
        let mut tx = db.write_with(&[Lock::Templates]).await?;
        keys::forget_expired_before(&mut tx, before).await?;
        approvals::close(&mut tx, Abandoned::Overdue).await?;
        approvals::forget_before(&mut tx, before).await?;
        usage::condense(&mut tx).await?;
        notes::forget_expired(&mut tx).await?;
        nodes::forget_lost_before(&mut tx, before).await?;
        uploads::forget_before(&mut tx, now() - UPLOADS_KEPT.as_millis() as i64).await?;
        build_steps::trim(&mut tx).await?;
        self.control.db.prune_and_commit(tx).await
    }

    fn is_leader(&self) -> bool {
        self.control.fleet.cluster().is_none_or(|cluster| cluster.is_leader())
    }

    /// Runs `work` periodically. In a cluster, only the leader does.
    async fn every<F: Future<Output = Result<()>>>(
        &self,
        period: Duration,
        job: &str,
        work: impl Fn() -> F,
    ) {
        let if_ours = || {
            let work = self.is_leader().then(&work);
            OptionFuture::from(work).map(|outcome| outcome.unwrap_or(Ok(())))
        };
        self.each_replica_every(period, job, if_ours).await;
    }

    async fn each_replica_every<F: Future<Output = Result<()>>>(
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
