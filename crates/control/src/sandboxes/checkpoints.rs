//! Listing and deleting checkpoints. Making one is an operation on its sandbox.

use warren_model::{
    Checkpoint, CheckpointId, EventType, IdKind, Page, Paging, Result, SandboxId, limits,
};

use super::Sandboxes;
use crate::db::{Cursor, Lock, Sql};
use crate::tables::checkpoints::{self, Source};
use crate::tables::events::NewEvent;
use crate::{Caller, Selected};

impl Sandboxes {
    /// The sandbox's tree, newest first.
    pub async fn checkpoints_of(
        &self,
        selected: &Selected,
        paging: &Paging,
    ) -> Result<Page<Checkpoint>> {
        checkpoints::list(
            &mut *self.db.read().await?,
            selected.checkpoints(),
            Cursor::parse(paging)?,
        )
        .await
    }

    /// All the project's checkpoints, including those of deleted sandboxes, newest first.
    pub async fn checkpoints(&self, caller: &Caller, paging: &Paging) -> Result<Page<Checkpoint>> {
        checkpoints::list(&mut *self.db.read().await?, caller.checkpoints(), Cursor::parse(paging)?)
            .await
    }

    /// The project's checkpoints that a user asked for, newest first. `name` may be an id too.
    pub async fn explicit_checkpoints(
        &self,
        caller: &Caller,
        sandbox: Option<&SandboxId>,
        name: Option<&str>,
        paging: &Paging,
    ) -> Result<Page<Checkpoint>> {
        let (mut db, cursor) = (self.db.read().await?, Cursor::parse(paging)?);
        checkpoints::list_explicit(&mut db, caller.checkpoints(), sandbox, name, cursor).await
    }

    /// Makes one of the sandbox's own checkpoints an E2B snapshot, which is never pruned. Another
    /// that had the name keeps only its id.
    pub async fn keep_as_snapshot(
        &self,
        selected: &Selected,
        id: &CheckpointId,
        name: Option<&str>,
    ) -> Result<()> {
        limits::check_name(name, IdKind::Checkpoint)?;
        let mut tx = self
            .db
            .write_with(&[
                Lock::Sandbox(selected.id()),
                Lock::CheckpointsShared(&selected.row.project),
            ])
            .await?;
        checkpoints::make_lasting(&mut tx, id).await?;
        if let Some(name) = name {
            checkpoints::move_name(&mut tx, selected.id(), name, id).await?;
            let event =
                NewEvent::about(EventType::CheckpointNamed, &selected.row).with("name", name);
            event
                .with("checkpoint_id", id.as_str())
                .record(&mut tx, &selected.caller.actor())
                .await?;
        }
        tx.commit().await.sql()
    }

    /// By id, or by a name that only one checkpoint has.
    pub async fn find_checkpoint(&self, caller: &Caller, reference: &str) -> Result<Checkpoint> {
        Ok(self.db.saved_checkpoint(caller.checkpoints(), reference).await?.0)
    }

    /// Only hides the checkpoint while a sandbox or a later checkpoint still needs its data.
    pub async fn delete_checkpoint(&self, caller: &Caller, reference: &str) -> Result<()> {
        let mut tx = self.db.write_with(&[Lock::CheckpointsExclusive(&caller.project)]).await?;
        let (checkpoint, _) = checkpoints::find(&mut tx, caller.checkpoints(), reference).await?;
        if !caller.may_see(&caller.project, &checkpoint.sandbox_id) {
            caller.require_whole_project("delete another sandbox's checkpoint")?;
        }
        checkpoints::hide(&mut tx, &checkpoint.id, &caller.actor()).await?;
        self.db.prune_and_commit(tx).await
    }

    pub(crate) async fn checkpoint_in_tree(
        &self,
        selected: &Selected,
        reference: &str,
    ) -> Result<Source> {
        Ok(self.db.saved_checkpoint(selected.checkpoints(), reference).await?.1)
    }
}
