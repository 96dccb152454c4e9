//! A sandbox's steps, and the two requests that rewrite its history: undo and promote.

use std::sync::Arc;
use std::time::Duration;

use warren_model::limits::{HISTORY_STEPS, check_range};
use warren_model::{
    Cause, CheckpointId, Code, Operation, OperationKind, Page, Paging, PromoteFork, Result, Step,
    UndoSteps,
};
use warren_node_api::{CheckpointSource, Contents, NodeApi, Request, Submission};

use super::Sandboxes;
use crate::Selected;
use crate::db::{Lock, Sql};
use crate::fleet::choice::PlacementRequest;
use crate::fleet::intent::Intent;
use crate::tables::checkpoints::{self, Source};
use crate::tables::operations::OperationRow;
use crate::tables::sandboxes;
use crate::tables::steps::{self, StepRow};

/// How long the node may take to store its newest steps, for a reader and for a request that acts
/// on them.
const READING_WAIT: Duration = Duration::from_secs(5);
const ACTING_WAIT: Duration = Duration::from_secs(60);

impl Sandboxes {
    /// This and `step` wake nothing, and answer even if the sandbox's node does not.
    pub async fn steps(
        &self,
        selected: &Selected,
        paging: &Paging,
        newest_first: bool,
    ) -> Result<Page<Step>> {
        let _ = self.settle_steps(selected, READING_WAIT).await;
        steps::list(&mut *self.db.read().await?, selected.steps(), paging, newest_first).await
    }

    pub async fn step(&self, selected: &Selected, n: u64) -> Result<Step> {
        let _ = self.settle_steps(selected, READING_WAIT).await;
        let StepRow { step, record } =
            steps::get(&mut *self.db.read().await?, selected.steps(), n).await?;
        Ok(Step { output: Some(record.output), ..step })
    }

    pub async fn undo(self: &Arc<Self>, selected: &Selected, undo: UndoSteps) -> Result<Operation> {
        check_range("steps", undo.steps, 1..=HISTORY_STEPS)?;
        let step = match (undo.steps, undo.before) {
            (Some(_), Some(_)) => {
                return Err(Code::InvalidRequest.because("give `steps` or `before`, not both"));
            }
            (None, Some(n)) => self.settled_step(selected, n).await?,
            (count, None) => {
                self.settle_steps(selected, ACTING_WAIT).await?;
                let mut db = self.db.read().await?;
                steps::nth_change(&mut db, selected.steps(), count.unwrap_or(1)).await?
            }
        };
        if let Err(refusal) = selected.caller.require_whole_project("undo a promotion")
            && steps::any_foreign_after(&mut *self.db.read().await?, selected.id(), step.step.n)
                .await?
        {
            return Err(refusal);
        }
        let checkpoint = self.state_before(selected, &step).await?.id;
        let rollback = Request::Rollback { checkpoint, keep: Some(Contents::DiskAndMemory) };
        self.ask_node(selected, OperationKind::Undo, rollback).await
    }

    pub async fn promote(
        self: &Arc<Self>,
        selected: &Selected,
        PromoteFork { from }: PromoteFork,
    ) -> Result<Operation> {
        let fork = self.select(&selected.caller, &from, None).await?;
        if fork.id() == selected.id() {
            return Err(Code::InvalidRequest.because("`from` is the sandbox itself; name a fork"));
        } else if fork.row.template != selected.row.template {
            return Err(Code::InvalidRequest.because(format!(
                "{from:?} comes from the template {:?}, so it is no fork of this sandbox",
                fork.row.template
            )));
        }
        let row = OperationRow::new(OperationKind::Promote, &selected.caller, selected.id());
        let (this, selected, operation) =
            (self.clone(), selected.clone(), row.operation.id.clone());
        let work = || async move {
            let checkpoint = this.copy_state(&fork, &selected).await?;
            let rollback = Request::Rollback { checkpoint, keep: Some(Contents::DiskAndMemory) };
            let submission =
                Submission { operation: Some(operation), ..selected.submission(rollback) };
            this.fleet.submit(selected.id(), submission).await.map(|()| None)
        };
        self.operations.begin(self.db.write().await?, row, work).await
    }

    /// Gives `to` a checkpoint of its own with the present state of `from`, so that it outlasts that.
    async fn copy_state(&self, from: &Selected, to: &Selected) -> Result<CheckpointId> {
        let original = self.capture_for_copies(from.id(), &from.submission(Request::Fork)).await?;
        let placement = PlacementRequest::to_read(std::slice::from_ref(&original));
        let copying = CheckpointSource::CopyOf(original.clone(), Contents::DiskAndMemory);
        let copy = self.fleet.place(&placement).await?.api.obtain_checkpoint(copying, None).await?;
        let locks = [Lock::Sandbox(to.id()), Lock::CheckpointsShared(&to.row.project)];
        let mut tx = self.db.write_with(&locks).await?;
        // Fails if it has been deleted meanwhile, since nothing would then release the copy.
        let sandbox = sandboxes::get(&mut tx, to.id()).await?;
        let new = copy.describe(Cause::Promote, None);
        checkpoints::insert_promoted(
            &mut tx,
            &new,
            &sandbox,
            from.id(),
            &original,
            &to.caller.actor(),
        )
        .await?;
        tx.commit().await.sql().map(|()| new.id)
    }

    pub(super) async fn settled_step(&self, selected: &Selected, n: u64) -> Result<StepRow> {
        self.settle_steps(selected, ACTING_WAIT).await?;
        steps::get(&mut *self.db.read().await?, selected.steps(), n).await
    }

    pub(super) async fn state_before(&self, selected: &Selected, step: &StepRow) -> Result<Source> {
        let what = format!("the state before step {}", step.step.n);
        self.kept_state(selected, step.record.before.as_ref(), &what).await
    }

    /// A state that the sandbox has been in. It may be another's checkpoint, or a template's.
    pub(super) async fn kept_state(
        &self,
        selected: &Selected,
        checkpoint: Option<&CheckpointId>,
        what: &str,
    ) -> Result<Source> {
        let Some(checkpoint) = checkpoint else {
            return Err(Code::StateGone.because(format!(
                "{what} was never saved: `undo` was off, or there was no room or no time for it"
            )));
        };
        match self.db.saved_checkpoint(selected.caller.checkpoints(), checkpoint).await {
            Err(error) if error.code == Code::CheckpointNotFound => {
                checkpoints::of_template(&mut *self.db.read().await?, checkpoint).await?.ok_or_else(
                    || {
                        Code::StateGone.because(format!(
                        "{what} is gone: it was thinned, deleted, or dropped at the storage quota"
                    ))
                    },
                )
            }
            found => Ok(found?.1),
        }
    }

    async fn settle_steps(&self, selected: &Selected, wait: Duration) -> Result<()> {
        let id = selected.id();
        if selected.row.record.state.phase.vm().is_none() {
            return Ok(());
        }
        let settle = |api: Arc<dyn NodeApi>| async move { api.settle_steps(id, wait).await };
        let settling = self.fleet.call_node(id, Intent::Look, settle);
        match tokio::time::timeout(wait + READING_WAIT, settling).await {
            Ok(Err(error)) if error.code == Code::SandboxPaused => Ok(()),
            Ok(settled) => settled,
            Err(_) => {
                Err(Code::NodeUnavailable.because("the sandbox's node gave no answer; try again"))
            }
        }
    }
}
