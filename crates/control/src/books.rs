//! What every part of control keeps its records with.

use tokio::sync::Notify;
use warren_model::Result;

use crate::db::{Db, Sql, Transaction};
use crate::tables::checkpoints;
use crate::tickets::Tickets;
use crate::vault::Vault;
use crate::{quotas, storage};

pub(crate) struct Books {
    pub db: Db,
    pub vault: Vault,
    pub tickets: Tickets,
    /// Wakes the collector.
    pub garbage: Notify,
}

impl Books {
    /// Commits a transaction that may have left checkpoints unneeded.
    pub(crate) async fn prune_and_commit(&self, mut tx: Transaction) -> Result<()> {
        if !self.db.is_shared() {
            let pruned = checkpoints::prune(&mut tx).await?;
            tx.commit().await.sql()?;
            if pruned {
                self.garbage.notify_one();
            }
            return Ok(());
        }
        tx.commit().await.sql()?;
        // Pruning shuts every other writer out, so it waits until there is something to prune.
        let pruning = async {
            if !checkpoints::unneeded(&mut *self.db.read().await?).await?.is_empty() {
                let mut tx = self.db.write().await?;
                checkpoints::prune(&mut tx).await?;
                tx.commit().await.sql()?;
            }
            Result::<()>::Ok(())
        };
        // What is not pruned now is pruned with the next.
        let _ = pruning.await;
        Ok(())
    }

    /// Whether the project has room for a checkpoint that it could do without.
    pub(crate) async fn admit_checkpoint(&self, project: &str) -> Result<()> {
        let mut db = self.db.read().await?;
        let quotas = quotas::of_project(&mut db, project).await?;
        storage::check(&mut db, project, quotas).await
    }
}
