//! On one machine, deleting the files of checkpoints that have no row any more.

use std::collections::HashMap;

use warren_model::Result;
use warren_node_api::{DAMAGED, LocalNode};

use super::{MINUTE, SECOND, Upkeep, report};
use crate::db::Sql;
use crate::tables::{checkpoints, sandboxes};

impl Upkeep {
    /// Nothing is collected until `reconciled` resolves: by then, each adopted VM holds its
    /// checkpoints.
    pub(crate) async fn keep_collecting(
        &self,
        node: &dyn LocalNode,
        reconciled: impl Future<Output = ()>,
    ) {
        reconciled.await;
        loop {
            report("collection", self.collect(node).await);
            tokio::time::sleep(SECOND).await;
            // Nothing signals when a VM releases a checkpoint, hence the timeout.
            let _ = tokio::time::timeout(MINUTE, self.control.db.garbage.notified()).await;
        }
    }

    async fn collect(&self, node: &dyn LocalNode) -> Result<()> {
        // Listed before the rows are read: a checkpoint is held from before it has files until
        // after it has a row, so one that is neither held now nor in a row then is garbage.
        let (mut garbage, mut held) = node.unheld_checkpoints();
        let stored: HashMap<_, _> =
            checkpoints::sizes(&mut *self.control.db.read().await?).await?.into_iter().collect();
        garbage.retain(|id| !stored.contains_key(id));
        held.retain(|id| !stored.contains_key(id));
        if !held.is_empty() {
            node.end_standbys_of(&held).await;
            self.control.db.garbage.notify_one();
        }
        let sizes = node.collect(garbage).await?;

        let mut tx = self.control.db.write().await?;
        for checkpoint in node.damaged_checkpoints() {
            let reason = format!("{DAMAGED}; roll it back, or restore a backup");
            sandboxes::explain_paused_on(&mut tx, &checkpoint, &reason).await?;
        }
        for (id, bytes) in sizes {
            if stored.get(&id).is_some_and(|known| known.cast_unsigned() != bytes) {
                checkpoints::set_size(&mut tx, &id, bytes.cast_signed()).await?;
            }
        }
        tx.commit().await.sql()
    }
}
