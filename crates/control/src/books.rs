//! The node's ledger, kept in the database.

use async_trait::async_trait;
use tokio::sync::Notify;
use warren_gateway::{NameMap, Secret, SecretError};
use warren_model::{Cause, Outcome, Result, Vmm};
use warren_node::{Entry, Ledger, Purge, Record, Used};

use crate::db::{Db, Sql, Transaction};
use crate::tables::{checkpoints, name_maps, operations, sandboxes, usage};
use crate::vault::Vault;
use crate::{quotas, secrets};

pub(crate) struct Books {
    pub db: Db,
    pub vault: Vault,
    pub node: String,
    pub vmm: Vmm,
    pub capacity_mib: u64,
    /// Wakes the collector.
    pub garbage: Notify,
}

impl Books {
    /// Commits a transaction that may have left checkpoints unneeded.
    pub(crate) async fn prune_and_commit(&self, mut tx: Transaction) -> Result<()> {
        let pruned = checkpoints::prune(&mut tx).await?;
        tx.commit().await.sql()?;
        if pruned {
            self.garbage.notify_one();
        }
        Ok(())
    }
}

#[async_trait]
impl Ledger for Books {
    async fn read(&self, sandbox: &str) -> Result<Record> {
        Ok(sandboxes::get(&mut *self.db.read().await?, sandbox).await?.record)
    }

    async fn write(&self, entry: Entry<'_>) -> Result<()> {
        let mut tx = self.db.write().await?;
        let mut sandbox = sandboxes::get(&mut tx, entry.sandbox).await?;
        if let Some(checkpoint) = &entry.checkpoint {
            checkpoints::insert(&mut tx, checkpoint, &sandbox).await?;
            if checkpoint.cause != Cause::Request {
                checkpoints::thin(&mut tx, entry.sandbox).await?;
            }
        }

        if let Some(kept) = &entry.standing.kept_checkpoint {
            checkpoints::count_as_left_behind(&mut tx, kept, entry.sandbox).await?;
        }

        let reserved_before = sandbox.reserved_mib();
        sandbox.record.standing = entry.standing.clone();
        (sandbox.node, sandbox.vmm) = (self.node.clone(), self.vmm);
        sandboxes::update_standing(&mut tx, &sandbox).await?;
        if sandbox.reserved_mib() > reserved_before {
            let quotas = quotas::of_project(&mut tx, &sandbox.project).await?;
            quotas::check_memory(&mut tx, &sandbox.project, quotas, self.capacity_mib).await?;
        }

        match (entry.completes, &entry.checkpoint) {
            (Some(operation), Some(asked_for)) if asked_for.cause == Cause::Request => {
                let result = Outcome::Checkpoint(checkpoints::get(&mut tx, &asked_for.id).await?);
                operations::succeed_with(&mut tx, operation, Some(result)).await?;
            }
            (Some(operation), _) => operations::succeed(&mut tx, operation).await?,
            (None, _) => {}
        }
        self.prune_and_commit(tx).await
    }

    async fn remove(&self, sandbox: &str, purge: Purge, completes: Option<&str>) -> Result<()> {
        let mut tx = self.db.write().await?;
        sandboxes::remove(&mut tx, sandbox, purge).await?;
        if let Some(operation) = completes {
            operations::succeed(&mut tx, operation).await?;
        }
        self.prune_and_commit(tx).await
    }

    async fn admit_checkpoint(&self, sandbox: &str) -> Result<()> {
        let mut db = self.db.read().await?;
        let project = sandboxes::get(&mut db, sandbox).await?.project;
        let quotas = quotas::of_project(&mut db, &project).await?;
        quotas::check_storage(&mut db, &project, quotas).await
    }

    async fn names(&self, sandbox: &str) -> Result<NameMap> {
        name_maps::get(&mut *self.db.read().await?, sandbox).await
    }

    async fn save_names(&self, sandbox: &str, names: NameMap) -> Result<()> {
        let mut tx = self.db.write().await?;
        name_maps::put(&mut tx, sandbox, &names).await?;
        tx.commit().await.sql()
    }

    async fn secret(&self, sandbox: &str, name: &str) -> Result<Secret, SecretError> {
        let found = async {
            let mut db = self.db.read().await?;
            let project = sandboxes::get(&mut db, sandbox).await?.project;
            secrets::open(&mut db, &self.vault, &project, name).await
        };
        let found =
            found.await.inspect_err(|error| tracing::warn!(name, %error, "cannot read a secret"));
        found.map_err(|_| SecretError::Unavailable)?.ok_or(SecretError::NotFound)
    }

    async fn add_usage(&self, sandbox: &str, used: Used) -> Result<()> {
        let mut tx = self.db.write().await?;
        let sandbox = sandboxes::get(&mut tx, sandbox).await?;
        usage::add(&mut tx, &sandbox, used).await?;
        tx.commit().await.sql()
    }
}
