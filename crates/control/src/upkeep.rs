//! The work that nobody asks for: deadlines of paused sandboxes, collection, metering, forgetting.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use warren_model::Result;
use warren_node::Request;

use crate::db::{Sql, now};
use crate::tables::{checkpoints, labels, operations, sandboxes, steps, usage};
use crate::{Control, idempotency, keys};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
/// How long ended operations, replies to replay and expired keys are kept.
const MEMORY_MS: i64 = 24 * 3_600_000;

impl Control {
    /// Nothing is collected until `reconciled`: by then, each adopted VM holds what it needs.
    pub(crate) async fn keep_up(self: Arc<Self>, reconciled: impl Future<Output = ()>) {
        let collecting = async {
            reconciled.await;
            loop {
                report("collection", self.collect().await);
                tokio::time::sleep(SECOND).await;
                // A checkpoint that a VM still held is freed with no word to us, hence the timeout.
                let _ = tokio::time::timeout(MINUTE, self.books.garbage.notified()).await;
            }
        };
        tokio::join!(
            collecting,
            every(SECOND, "retention", || self.delete_past_retention()),
            every(MINUTE, "metering", || self.meter_storage()),
            every(HOUR, "forgetting", || self.forget()),
        );
    }

    async fn collect(&self) -> Result<()> {
        // Listed before the rows are read: a checkpoint is held from before it has files until
        // after it has a row, so one that is neither held now nor in a row then is garbage.
        let (mut garbage, mut held) = self.host.unheld_checkpoints();
        let stored: HashMap<_, _> =
            checkpoints::sizes(&mut *self.books.db.read().await?).await?.into_iter().collect();
        garbage.retain(|id| !stored.contains_key(id));
        held.retain(|id| !stored.contains_key(id));
        if !held.is_empty() {
            self.host.end_standbys_of(&held).await;
            self.books.garbage.notify_one();
        }
        let sizes = self.host.collect(garbage).await?;

        let mut tx = self.books.db.write().await?;
        for (id, bytes) in sizes {
            if stored.get(&id).is_some_and(|known| known.cast_unsigned() != bytes) {
                checkpoints::set_size(&mut tx, &id, bytes.cast_signed()).await?;
            }
        }
        tx.commit().await.sql()
    }

    async fn delete_past_retention(&self) -> Result<()> {
        let due = sandboxes::past_retention(&mut *self.books.db.read().await?, now()).await?;
        // Each task checks its deadline again, in case the sandbox has been woken meanwhile.
        join_all(due.iter().map(|id| self.node.submit(id, Request::Refresh.into()))).await;
        Ok(())
    }

    async fn meter_storage(&self) -> Result<()> {
        let mut tx = self.books.db.write().await?;
        usage::add_storage(&mut tx, MINUTE).await?;
        tx.commit().await.sql()
    }

    async fn forget(&self) -> Result<()> {
        self.uploads.forget_unused();
        let before = now() - MEMORY_MS;
        let mut tx = self.books.db.write().await?;
        operations::forget_before(&mut tx, before).await?;
        idempotency::forget_before(&mut tx, before).await?;
        keys::forget_expired_before(&mut tx, before).await?;
        usage::condense(&mut tx).await?;
        labels::forget_unused(&mut tx).await?;
        steps::trim(&mut tx).await?;
        self.books.prune_and_commit(tx).await
    }
}

async fn every<F: Future<Output = Result<()>>>(
    period: Duration,
    chore: &str,
    work: impl Fn() -> F,
) {
    let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + period, period);
    loop {
        ticks.tick().await;
        report(chore, work().await);
    }
}

fn report(chore: &str, outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!(chore, %error, "upkeep failed, and will be tried again");
    }
}
