//! Operations: stored before they start, run detached from the request, and always completed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use tokio::sync::{broadcast, watch};
use warren_model::{
    Actor, Code, Error, Operation, OperationId, OperationKind, OperationState, Outcome, Result,
    Trigger, word,
};
use warren_node_api::trace::Trace;
use warren_node_api::{Purge, Request, Submission};

use crate::database::Database;
use crate::db::{Lock, Sql, Transaction, within_limit};
use crate::tables::operations::{self, OperationRow};
use crate::tables::{replicas, sandboxes};
use crate::tasks::Tasks;
use crate::{Caller, Fleet};

/// The first and the longest interval for polling an operation that another replica runs.
const FIRST_POLL: Duration = Duration::from_millis(10);
const LONGEST_POLL: Duration = Duration::from_millis(250);
/// An operation that has not started this long after its creation is taken to be orphaned.
const START_TIME: SignedDuration = SignedDuration::from_secs(20);

pub struct Operations {
    db: Arc<Database>,
    fleet: Arc<Fleet>,
    tasks: Tasks,
    replica: String,
    /// The operations that this process is running. A row may say "succeeded" a moment before the
    /// last of the work, such as ending a paused sandbox's VM, so until then they are answered from
    /// here.
    underway: Mutex<HashMap<OperationId, watch::Receiver<OperationRow>>>,
    ended: broadcast::Sender<(Operation, Duration)>,
}

impl Operations {
    pub(crate) fn new(db: Arc<Database>, fleet: Arc<Fleet>, tasks: Tasks, replica: String) -> Self {
        let (underway, ended) = (Mutex::default(), broadcast::Sender::new(1024));
        Self { db, fleet, tasks, replica, underway, ended }
    }

    /// Waits up to `wait` for the operation to end, and returns it either way.
    pub async fn get(
        &self,
        caller: &Caller,
        id: &OperationId,
        wait: Duration,
    ) -> Result<Operation> {
        let underway = self.underway.lock().get(id).cloned();
        let row = match &underway {
            Some(progress) => progress.borrow().clone(),
            None => operations::get(&mut *self.db.read().await?, id).await?,
        };
        if !caller.may_see(&row.project, &row.operation.sandbox_id)
            || !caller.owns(row.created_by.as_deref())
        {
            return Err(operations::missing(id));
        }
        let Some(mut progress) = underway else { return Ok(self.poll(row.operation, wait).await) };
        let _ =
            tokio::time::timeout(wait, progress.wait_for(|row| row.operation.state.has_ended()))
                .await;
        Ok(progress.borrow().operation.clone())
    }

    async fn poll(&self, mut operation: Operation, wait: Duration) -> Operation {
        let polling = async {
            let mut interval = FIRST_POLL;
            while !operation.state.has_ended() {
                tokio::time::sleep(interval).await;
                interval = LONGEST_POLL.min(interval * 2);
                let reading =
                    async { operations::get(&mut *self.db.read().await?, &operation.id).await };
                if let Ok(row) = reading.await {
                    operation = row.operation;
                }
            }
        };
        let _ = tokio::time::timeout(wait, polling).await;
        operation
    }

    /// Each operation as it ends, with how long it took.
    pub fn ended(&self) -> broadcast::Receiver<(Operation, Duration)> {
        self.ended.subscribe()
    }

    /// Commits the operation in `tx`, then runs the future from `start` in the background. If that
    /// yields `None`, the result is the default for the operation's kind.
    pub(crate) async fn begin<F>(
        self: &Arc<Self>,
        mut tx: Transaction,
        mut row: OperationRow,
        start: impl FnOnce() -> F + Send + 'static,
    ) -> Result<Operation>
    where
        F: Future<Output = Result<Option<Outcome>>> + Send + 'static,
    {
        let this = self.clone();
        row.replica.clone_from(&self.replica);
        let trace = Trace::current();
        // In a task of its own, so that a caller who hangs up cannot leave it stored but not run.
        let beginning = self.tasks.run_detached(async move {
            operations::insert(&mut tx, &row).await?;
            tx.commit().await.sql()?;
            Ok(this.take_up(row, &trace, start()))
        });
        beginning.await
    }

    fn take_up(
        self: &Arc<Self>,
        row: OperationRow,
        trace: &Trace,
        work: impl Future<Output = Result<Option<Outcome>>> + Send + 'static,
    ) -> Operation {
        let (operation, progress) = (row.operation.clone(), watch::Sender::new(row));
        self.underway.lock().insert(operation.id.clone(), progress.subscribe());
        let span = trace.span(|| format!("operation {}", word(&operation.kind)));
        span.set("warren.operation.id", operation.id.to_string());
        self.tasks.spawn(self.clone().run_to_end(progress, async move {
            let outcome = span.enter(work).await;
            span.end(outcome)
        }));
        operation
    }

    async fn run_to_end(
        self: Arc<Self>,
        progress: watch::Sender<OperationRow>,
        work: impl Future<Output = Result<Option<Outcome>>>,
    ) {
        let Operation { id, kind, sandbox_id, created_at, .. } =
            progress.borrow().operation.clone();
        let outcome = work.await;
        let ended = loop {
            match (within_limit(self.record_end(&id, &outcome)).await, &outcome) {
                (Ok(ended), _) => break ended,
                // Waiters hear of a failure at once, even if a full disk delays its record.
                (Err(_), Err(error)) if !is_in_doubt(error) => progress.send_modify(|row| {
                    row.operation.state = OperationState::Failed;
                    row.operation.error = Some(error.clone().into());
                }),
                (Err(_), _) => {}
            }
            if self
                .tasks
                .stopping
                .run_until_cancelled(tokio::time::sleep(Duration::from_secs(1)))
                .await
                .is_none()
            {
                return;
            }
        };
        let took = Timestamp::now().duration_since(created_at).unsigned_abs();
        let error = ended.operation.error.as_ref().map(|problem| problem.detail.as_str());
        tracing::info!(
            operation = %id,
            ?kind,
            sandbox = %sandbox_id,
            ms = took.as_millis() as u64,
            error,
            "operation ended"
        );
        let _ = self.ended.send((ended.operation.clone(), took));
        progress.send_replace(ended);
        self.underway.lock().remove(&id);
    }

    async fn record_end(
        &self,
        id: &OperationId,
        outcome: &Result<Option<Outcome>>,
    ) -> Result<OperationRow> {
        let stored = operations::get(&mut *self.db.read().await?, id).await?;
        if stored.operation.state.has_ended() {
            return Ok(stored);
        }
        let mut tx = self.db.write_with(&[Lock::Sandbox(&stored.operation.sandbox_id)]).await?;
        let recorded = match outcome {
            Ok(None) => operations::succeed(&mut tx, id).await,
            Ok(result) => operations::succeed_with(&mut tx, id, result.clone()).await,
            Err(error) => operations::fail(&mut tx, id, error).await,
        };
        match recorded {
            Err(error) if error.code == Code::SandboxNotFound => {
                operations::fail(&mut tx, id, &error).await?
            }
            other => other?,
        }
        let ended = operations::get(&mut tx, id).await?;
        tx.commit().await.sql()?;
        Ok(ended)
    }

    /// Ends the operations that the last server left unfinished. Unconditional deletes are
    /// completed. The rest had not taken effect, since effect and success are one commit, so they
    /// fail and their new sandboxes are removed.
    pub(crate) async fn end_interrupted(&self) -> Result<()> {
        let mut tx = self.db.write().await?;
        for OperationRow { operation, purge, created_by, .. } in
            operations::unfinished(&mut tx).await?
        {
            // Only the sandbox's task could tell whether a condition holds.
            let is_conditional = operations::condition(&mut tx, &operation.id).await?.is_some();
            if operation.kind == OperationKind::Delete && !is_conditional {
                let actor = Actor::key(created_by.as_deref());
                sandboxes::remove(&mut tx, &operation.sandbox_id, purge, &actor).await?;
                operations::succeed(&mut tx, &operation.id).await?;
                continue;
            }
            operations::fail(&mut tx, &operation.id, &cut_short()).await?;
            for sandbox in sandboxes::made_by(&mut tx, &operation.id).await? {
                sandboxes::remove(&mut tx, &sandbox, Purge::All, &undo_launch().actor).await?;
            }
        }
        self.db.prune_and_commit(tx).await
    }

    /// Ends the operations of dead replicas. A node may still be running one, and the first commit
    /// wins: the record store rejects the effect of an operation that has failed.
    pub(crate) async fn end_orphaned(self: &Arc<Self>) -> Result<()> {
        let mut db = self.db.autocommit().await?;
        let unfinished = operations::unfinished(&mut db).await?;
        let living = replicas::living(&mut db, &self.replica).await?;
        for row in unfinished {
            let Operation { id, kind, sandbox_id, created_at, .. } = row.operation.clone();
            // An operation's commit can report an error and still take effect, so that it never
            // starts.
            let never_started = row.replica == self.replica
                && Timestamp::now().duration_since(created_at) > START_TIME
                && !self.underway.lock().contains_key(&id);
            if living.contains(&row.replica) && !never_started {
                continue;
            }
            if kind != OperationKind::Delete {
                let mut tx = self.db.write_with(&[Lock::Sandbox(&sandbox_id)]).await?;
                operations::fail(&mut tx, &id, &cut_short()).await?;
                tx.commit().await.sql()?;
            } else if operations::take_over(&mut db, &row, &self.replica).await? {
                let generation = operations::condition(&mut db, &id).await?;
                let submission = Submission {
                    request: Request::Delete(row.purge),
                    operation: Some(id),
                    generation,
                    actor: Actor::key(row.created_by.as_deref()),
                };
                let this = self.clone();
                self.take_up(row, &Trace::default(), async move {
                    this.fleet.submit(&sandbox_id, submission).await.map(|()| None)
                });
            }
        }
        Ok(())
    }
}

/// Deletes a sandbox whose create or fork has failed.
pub(crate) fn undo_launch() -> Submission {
    Submission { actor: Trigger::FailedLaunch.into(), ..Request::Delete(Purge::All).into() }
}

fn cut_short() -> Error {
    Code::Interrupted.because("the server stopped before the operation took effect; try again")
}

/// Whether the node may have carried the submission out, and only its answer was lost.
pub(crate) fn is_in_doubt(error: &Error) -> bool {
    error.code == Code::Interrupted
}
