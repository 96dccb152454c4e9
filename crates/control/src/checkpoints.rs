//! Listing and deleting checkpoints. Making one is an operation on its sandbox.

use warren_model::{Checkpoint, Page, Paging, Result};

use crate::db::Cursor;
use crate::tables::checkpoints::{self, Source};
use crate::{Caller, Control, Selected};

impl Control {
    /// The sandbox's tree, newest first.
    pub async fn checkpoints_of(
        &self,
        selected: &Selected,
        paging: &Paging,
    ) -> Result<Page<Checkpoint>> {
        checkpoints::list(
            &mut *self.books.db.read().await?,
            selected.checkpoints(),
            Cursor::parse(paging)?,
        )
        .await
    }

    /// All of the project's, also those of deleted sandboxes, newest first.
    pub async fn checkpoints(&self, caller: &Caller, paging: &Paging) -> Result<Page<Checkpoint>> {
        checkpoints::list(
            &mut *self.books.db.read().await?,
            caller.checkpoints(),
            Cursor::parse(paging)?,
        )
        .await
    }

    /// By id, or by a name that only one checkpoint has.
    pub async fn find_checkpoint(&self, caller: &Caller, reference: &str) -> Result<Checkpoint> {
        Ok(checkpoints::find(&mut *self.books.db.read().await?, caller.checkpoints(), reference)
            .await?
            .0)
    }

    /// Harms no sandbox or later checkpoint: what they need of it stays, unseen.
    pub async fn delete_checkpoint(&self, caller: &Caller, reference: &str) -> Result<()> {
        let mut tx = self.books.db.write().await?;
        let (checkpoint, _) = checkpoints::find(&mut tx, caller.checkpoints(), reference).await?;
        if !caller.may_see(&caller.key.project_id, &checkpoint.sandbox_id) {
            caller.require_whole_project("delete another sandbox's checkpoint")?;
        }
        checkpoints::hide(&mut tx, &checkpoint.id).await?;
        self.books.prune_and_commit(tx).await
    }

    pub(crate) async fn checkpoint_in_tree(
        &self,
        selected: &Selected,
        reference: &str,
    ) -> Result<Source> {
        Ok(checkpoints::find(&mut *self.books.db.read().await?, selected.checkpoints(), reference)
            .await?
            .1)
    }
}
