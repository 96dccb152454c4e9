//! Finding sandboxes, and the operations on one that exists.

use std::sync::Arc;
use std::time::Duration;

use warren_model::{
    Code, CreateCheckpoint, Error, EventType, IdKind, Operation, OperationKind, Options, Page,
    Paging, PauseSandbox, Result, ResumeSandbox, RollbackSandbox, Sandbox, SandboxId, limits,
};
use warren_node_api::{Contents, Label, Purge, Request, Submission};

use super::{Sandboxes, queue_time};
use crate::db::{Cursor, Lock, Sql, Transaction};
use crate::tables::events::NewEvent;
use crate::tables::operations::OperationRow;
use crate::tables::{checkpoints, quotas, replication, sandboxes};
use crate::{Caller, Filter, Selected};

/// The reply waits until the node has queued the operation, so that a client's operations stay in
/// order. An unreachable node delays it by at most this long.
const QUEUEING_TIME: Duration = Duration::from_secs(2);

impl Sandboxes {
    /// By id or name. A demanded generation is checked now, and again when the node runs the
    /// request.
    pub async fn select(
        &self,
        caller: &Caller,
        reference: &str,
        demanded_generation: Option<u32>,
    ) -> Result<Selected> {
        let mut db = self.db.read().await?;
        let row = match sandboxes::find(&mut db, &caller.project, reference).await {
            Err(error) if error.code == Code::SandboxNotFound && caller.key.admin => {
                return Err(sandboxes::elsewhere(&mut db, reference).await?.unwrap_or(error));
            }
            found => found?,
        };
        if !caller.may_see(&row.project, &row.id) {
            return Err(sandboxes::missing(reference));
        }
        caller.check_made("sandbox", row.created_by.as_deref())?;
        Submission::check_generation(demanded_generation, row.record.state.generation)?;
        Ok(Selected { row, caller: caller.clone(), demanded_generation })
    }

    /// The sandbox with `replicated_at`, which is too costly to compute for a list.
    pub async fn with_replicated_at(&self, selected: &Selected) -> Result<Sandbox> {
        if !self.db.is_shared() {
            return Ok(selected.sandbox());
        }
        let safest =
            replication::recovery_point(&mut *self.db.read().await?, selected.id()).await?;
        let replicated_at = safest.filter(|it| !it.is_template).map(|it| it.created_at);
        Ok(Sandbox { replicated_at, ..selected.sandbox() })
    }

    /// Reads the sandbox's row again.
    pub(crate) async fn select_again(&self, selected: &Selected) -> Result<Selected> {
        self.select(&selected.caller, selected.id(), selected.demanded_generation).await
    }

    /// Newest first, unless the filter says otherwise.
    pub async fn list(
        &self,
        caller: &Caller,
        filter: &Filter,
        paging: &Paging,
    ) -> Result<Page<Sandbox>> {
        let (mut db, cursor) = (self.db.read().await?, Cursor::parse(paging)?);
        let only = caller.key.sandbox_id.as_ref();
        let page = sandboxes::list(&mut db, &caller.project, only, filter, cursor).await?;
        Ok(Page { items: page.items.into_iter().map(|it| caller.view_of(it)).collect(), ..page })
    }

    pub async fn update(
        self: &Arc<Self>,
        selected: &Selected,
        options: Options,
    ) -> Result<Sandbox> {
        let mut tx = self.db.write_with(&[Lock::Sandbox(selected.id())]).await?;
        let mut row = sandboxes::get(&mut tx, selected.id()).await?;
        row.apply(&options)?;
        sandboxes::update_options(&mut tx, &row).await?;
        // Only their names, since variables are among them.
        let given = serde_json::to_value(&options).unwrap_or_default();
        let given = given.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        let names = Vec::from_iter(given.map(|(name, _)| name.as_str()));
        let event = NewEvent::about(EventType::SandboxUpdated, &row).with("options", names);
        event.record(&mut tx, &selected.caller.actor()).await?;
        self.commit_and_refresh(tx, &row.id).await?;
        Ok(row.into())
    }

    /// Returns once the sandbox's task has applied the settings that `tx` changed.
    pub(crate) async fn commit_and_refresh(
        self: &Arc<Self>,
        tx: Transaction,
        sandbox: &SandboxId,
    ) -> Result<()> {
        let (this, id) = (self.clone(), sandbox.clone());
        // In a task of its own, so that a caller who hangs up cannot leave the node unaware.
        let applying = self.tasks.run_detached(async move {
            tx.commit().await.sql()?;
            this.fleet.submit(&id, Request::Refresh.into()).await
        });
        applying.await
    }

    pub async fn delete(self: &Arc<Self>, selected: &Selected, purge: Purge) -> Result<Operation> {
        self.ask_node(selected, OperationKind::Delete, Request::Delete(purge)).await
    }

    pub async fn pause(
        self: &Arc<Self>,
        selected: &Selected,
        pause: PauseSandbox,
    ) -> Result<Operation> {
        self.ask_node(
            selected,
            OperationKind::Pause,
            Request::Pause(Contents::with_memory(pause.memory)),
        )
        .await
    }

    pub async fn resume(
        self: &Arc<Self>,
        selected: &Selected,
        resume: ResumeSandbox,
    ) -> Result<Operation> {
        let contents = Contents::with_memory(resume.memory);
        let old = selected.row.record.state.size;
        let size = Some(old.with(resume.vcpus, resume.memory_mib, resume.disk_mib)?)
            .filter(|new| *new != old);
        if let Some(size) = size {
            selected.caller.require_whole_project("change its size")?;
            if contents == Contents::DiskAndMemory {
                return Err(Code::InvalidRequest
                    .because("memory cannot be loaded at another size; add `\"memory\": false`"));
            }
            size.check_holds(old)?;
            if let Some(local) = self.fleet.local() {
                local.check_fits(size)?;
            }
        }
        let request = Request::Resume { contents, size };
        let Some(wait) = queue_time(resume.queue_s)? else {
            return self.ask_node(selected, OperationKind::Resume, request).await;
        };
        let row = OperationRow::new(OperationKind::Resume, &selected.caller, selected.id());
        let submission = Submission {
            operation: Some(row.operation.id.clone()),
            ..selected.submission(request)
        };
        let (this, id) = (self.clone(), selected.id().clone());
        let (project, memory_mib) = (row.project.clone(), size.unwrap_or(old).memory_mib.into());
        let work = move || async move {
            let attempt = || this.fleet.submit(&id, submission.clone());
            let resuming = async {
                if this.admission.room.is_empty() {
                    match attempt().await {
                        Err(error) if error.code == Code::NoCapacity => {}
                        outcome => return outcome,
                    }
                }
                this.admission.room.join(&project, memory_mib, wait)?.wait(attempt).await
            };
            this.tasks
                .stopping
                .run_until_cancelled(resuming)
                .await
                .ok_or_else(Error::stopping)?
                .map(|()| None)
        };
        self.operations.begin(self.db.write().await?, row, work).await
    }

    pub async fn checkpoint(
        self: &Arc<Self>,
        selected: &Selected,
        checkpoint: CreateCheckpoint,
    ) -> Result<Operation> {
        let CreateCheckpoint { name, note, memory } = checkpoint;
        note.iter().try_for_each(|note| limits::check_text("note", note, limits::NOTE_BYTES))?;
        limits::check_name(name.as_deref(), IdKind::Checkpoint)?;
        self.db.admit_checkpoint(&selected.row.project).await?;
        quotas::check_room_for_checkpoint(&mut *self.db.read().await?, selected.id()).await?;
        if let Some(name) = &name {
            checkpoints::check_name_free(&mut *self.db.read().await?, selected.id(), name).await?;
        }
        let request = Request::Checkpoint {
            label: Label { name, note },
            contents: Contents::with_memory(memory),
        };
        self.ask_node(selected, OperationKind::Checkpoint, request).await
    }

    pub async fn rollback(
        self: &Arc<Self>,
        selected: &Selected,
        rollback: RollbackSandbox,
    ) -> Result<Operation> {
        let checkpoint = self.checkpoint_in_tree(selected, &rollback.checkpoint).await?.id;
        let keep = rollback.keep_current.unwrap_or(true).then_some(Contents::DiskAndMemory);
        self.ask_node(selected, OperationKind::Rollback, Request::Rollback { checkpoint, keep })
            .await
    }

    pub(super) async fn ask_node(
        self: &Arc<Self>,
        selected: &Selected,
        kind: OperationKind,
        request: Request,
    ) -> Result<Operation> {
        let mut row = OperationRow::new(kind, &selected.caller, selected.id());
        if let Request::Delete(purge) = request {
            (row.purge, row.condition) = (purge, selected.demanded_generation);
        }
        let submission = Submission {
            operation: Some(row.operation.id.clone()),
            ..selected.submission(request)
        };
        let (this, id) = (self.clone(), selected.id().clone());
        let (queued, until_queued) = tokio::sync::oneshot::channel();
        let work = || async move {
            this.fleet.submit_and_tell(&id, submission, queued).await.map(|()| None)
        };
        let operation = self.operations.begin(self.db.write().await?, row, work).await?;
        let _ = tokio::time::timeout(QUEUEING_TIME, until_queued).await;
        Ok(operation)
    }
}
