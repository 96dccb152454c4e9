//! The database, with the keys that protect what is stored in it.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use warren_model::{Checkpoint, Code, HOST_PROJECT, ProjectId, Result, Trigger};

use crate::db::{Lock, Pools, Sql, Transaction};
use crate::tables::checkpoints::{self, Among, Source};
use crate::tables::{pruning, quotas, storage};
use crate::tickets::Tickets;
use crate::vault::Vault;

pub(crate) const SAVING_LIMIT: Duration = Duration::from_secs(120);
pub(crate) const SAVING_POLL: Duration = Duration::from_millis(10);

pub(crate) struct Database {
    pub pools: Pools,
    pub vault: Vault,
    pub tickets: Tickets,
    /// Wakes the garbage collector.
    pub garbage: Notify,
}

impl Deref for Database {
    type Target = Pools;

    fn deref(&self) -> &Pools {
        &self.pools
    }
}

impl Database {
    /// Commits a transaction that may have left checkpoints unneeded.
    pub(crate) async fn prune_and_commit(&self, tx: Transaction) -> Result<()> {
        self.commit_and_prune(tx, |_| true).await
    }

    /// The same for a project's frequent requests, which must not wait for other projects' locks.
    pub(crate) async fn prune_own_and_commit(
        &self,
        tx: Transaction,
        own: &ProjectId,
    ) -> Result<()> {
        self.commit_and_prune(tx, |project| project == own || project == HOST_PROJECT).await
    }

    async fn commit_and_prune(
        &self,
        mut tx: Transaction,
        is_included: impl Fn(&ProjectId) -> bool,
    ) -> Result<()> {
        if !self.is_shared() {
            let pruned = pruning::prune(&mut tx, None).await?;
            tx.commit().await.sql()?;
            if pruned {
                self.garbage.notify_one();
            }
            return Ok(());
        }
        tx.commit().await.sql()?;
        // Pruning blocks the project's new checkpoints, so it has a short transaction of its own.
        let pruned = async {
            let unneeded = pruning::unneeded(&mut *self.read().await?).await?;
            let mut projects = BTreeSet::from_iter(unneeded.into_iter().map(|(it, _)| it));
            projects.retain(&is_included);
            for project in projects {
                let mut tx = self.write().await?;
                pruning::prune(&mut tx, Some(&project)).await?;
                tx.commit().await.sql()?;
            }
            Result::<()>::Ok(())
        };
        // A later commit prunes whatever this one fails to.
        let _ = pruned.await;
        Ok(())
    }

    /// Finds a checkpoint by id or name. If it is what a rollback has left, waits until it is saved.
    pub(crate) async fn saved_checkpoint(
        &self,
        among: Among<'_>,
        reference: &str,
    ) -> Result<(Checkpoint, Source)> {
        let began = Instant::now();
        while began.elapsed() < SAVING_LIMIT {
            match checkpoints::find(&mut *self.read().await?, among, reference).await? {
                (_, Source { is_saving: true, .. }) => {
                    sleep(SAVING_POLL.max(began.elapsed() / 8)).await
                }
                found => return Ok(found),
            }
        }
        Err(Code::Interrupted.because(format!(
            "checkpoint {reference} is still being saved, as happens while its host's disk is full; try again"
        )))
    }

    /// Drops the oldest states that are kept for undo, until the project and `more_bytes` are within
    /// its storage quota. Returns by how much it is still over.
    pub(crate) async fn make_room(&self, project: &ProjectId, more_bytes: u64) -> Result<u64> {
        loop {
            let mut db = self.read().await?;
            let quotas = quotas::of_project(&mut db, project).await?;
            let excess = storage::excess_bytes(&mut db, project, quotas, more_bytes).await?;
            if excess == 0 {
                return Ok(0);
            }
            let oldest = checkpoints::oldest_for_undo(&mut db, project).await?;
            drop(db);
            if oldest.is_empty() {
                return Ok(excess);
            }
            let (mut tx, mut freed) =
                (self.write_with(&[Lock::CheckpointsExclusive(project)]).await?, 0);
            for (checkpoint, bytes) in oldest {
                if freed < excess {
                    checkpoints::hide(&mut tx, &checkpoint, &Trigger::Quota.into()).await?;
                    freed += bytes.cast_unsigned();
                }
            }
            self.prune_own_and_commit(tx, project).await?;
        }
    }

    /// Checks the storage quota before a checkpoint that may be refused.
    pub(crate) async fn admit_checkpoint(&self, project: &ProjectId) -> Result<()> {
        if self.make_room(project, 0).await? == 0 {
            return Ok(());
        }
        let mut db = self.read().await?;
        let quotas = quotas::of_project(&mut db, project).await?;
        storage::check(&mut db, project, quotas).await
    }
}
