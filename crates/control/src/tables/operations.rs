//! The `operations` table. An operation ends once: a second outcome is ignored.

use jiff::Timestamp;
use sqlx::query;
use warren_model::{
    Actor, Code, Error, EventType, Operation, OperationId, OperationKind, OperationState, Outcome,
    Problem, ProjectId, Result, SandboxId, word,
};
use warren_node_api::Purge;

use super::events::NewEvent;
use super::{sandboxes, steps};
use crate::Caller;
use crate::db::{Columns, Connection, Row, Sql, json};

/// An operation, with what only the server knows of it.
#[derive(Clone, Debug)]
pub(crate) struct OperationRow {
    pub operation: Operation,
    pub project: ProjectId,
    pub purge: Purge,
    /// For a new delete, the generation that it demands. [`condition`] reads it back.
    pub condition: Option<u32>,
    /// The control replica that runs the operation.
    pub replica: String,
    pub created_by: Option<String>,
}

impl OperationRow {
    pub(crate) fn new(kind: OperationKind, caller: &Caller, sandbox: &SandboxId) -> Self {
        let operation = Operation {
            id: OperationId::generate(),
            kind,
            state: OperationState::Running,
            sandbox_id: sandbox.clone(),
            result: None,
            error: None,
            created_at: Timestamp::from_millisecond(crate::db::now()).unwrap_or_default(),
        };
        Self {
            operation,
            project: caller.project.clone(),
            purge: Purge::Automatic,
            condition: None,
            replica: String::new(),
            created_by: Some(caller.identity.clone()),
        }
    }
}

fn parse(row: &Row) -> Result<OperationRow> {
    let operation = Operation {
        id: row.id("id")?,
        kind: row.word("kind")?,
        state: row.word("state")?,
        sandbox_id: row.id("sandbox_id")?,
        result: row.maybe_json("result")?,
        error: row.maybe_json::<Error>("error")?.map(Problem::from),
        created_at: row.time("created_at")?,
    };
    let purge = if row.flag("purge")? { Purge::All } else { Purge::Automatic };
    Ok(OperationRow {
        operation,
        project: row.id("project_id")?,
        purge,
        condition: None,
        replica: row.text("replica")?,
        created_by: row.maybe_text("created_by")?,
    })
}

pub(crate) fn missing(id: &OperationId) -> Error {
    Code::NotFound.because(format!("there is no operation {id:?}; operations are kept for a day"))
}

pub(crate) async fn get(db: &mut Connection, id: &OperationId) -> Result<OperationRow> {
    let row =
        query("SELECT * FROM operations WHERE id = $1").bind(id).fetch_optional(db).await.sql()?;
    parse(&row.ok_or_else(|| missing(id))?)
}

pub(crate) async fn unfinished(db: &mut Connection) -> Result<Vec<OperationRow>> {
    let sql = "SELECT * FROM operations WHERE state IN ('pending', 'running')";
    query(sql).fetch_all(db).await.sql()?.iter().map(parse).collect()
}

pub(crate) async fn insert(db: &mut Connection, row: &OperationRow) -> Result<()> {
    let operation = &row.operation;
    query(
        "INSERT INTO operations (id, project_id, sandbox_id, kind, state, purge, created_at, replica, created_by)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)",
    )
    .bind(&operation.id)
    .bind(&row.project)
    .bind(&operation.sandbox_id)
    .bind(word(&operation.kind))
    .bind(word(&operation.state))
    .bind(i64::from(row.purge == Purge::All))
    .bind(operation.created_at.as_millisecond())
    .bind(&row.replica)
    .bind(&row.created_by)
    .execute(&mut *db)
    .await
    .sql()?;
    match row.condition {
        Some(generation) => set_condition(db, &operation.id, generation).await,
        None => Ok(()),
    }
}

async fn set_condition(db: &mut Connection, delete: &OperationId, generation: u32) -> Result<()> {
    let sql = "INSERT INTO delete_conditions (operation_id, generation) VALUES ($1, $2)";
    query(sql).bind(delete).bind(i64::from(generation)).execute(db).await.sql().map(drop)
}

/// The generation that a delete demanded.
pub(crate) async fn condition(db: &mut Connection, delete: &OperationId) -> Result<Option<u32>> {
    let finding =
        query("SELECT generation FROM delete_conditions WHERE operation_id = $1").bind(delete);
    finding.fetch_optional(db).await.sql()?.map(|row| row.number("generation")).transpose()
}

/// False if another replica has taken it over first.
pub(crate) async fn take_over(
    db: &mut Connection,
    row: &OperationRow,
    replica: &str,
) -> Result<bool> {
    let sql = "UPDATE operations SET replica = $3 WHERE id = $1 AND replica = $2";
    let taking = query(sql).bind(&row.operation.id).bind(&row.replica).bind(replica);
    Ok(taking.execute(db).await.sql()?.rows_affected() > 0)
}

/// Aborts the transaction that applies an operation's effect, if the operation has already failed.
pub(crate) async fn require_success(db: &mut Connection, id: &OperationId) -> Result<()> {
    match get(db, id).await?.operation.state {
        OperationState::Succeeded => Ok(()),
        _ => Err(Code::Interrupted.because("the operation was given up before it took effect")),
    }
}

/// Marks an operation on one sandbox as succeeded, with the sandbox's current state as its result.
pub(crate) async fn succeed(db: &mut Connection, id: &OperationId) -> Result<()> {
    let operation = get(db, id).await?.operation;
    let result = match operation.kind {
        OperationKind::Delete => None,
        kind => Some(match sandboxes::get(db, &operation.sandbox_id).await? {
            sandbox if kind == OperationKind::Undo => {
                Outcome::Undone(Box::new(steps::just_undone(db, sandbox).await?))
            }
            sandbox => Outcome::Sandbox(Box::new(sandbox.into())),
        }),
    };
    succeed_with(db, id, result).await
}

pub(crate) async fn succeed_with(
    db: &mut Connection,
    id: &OperationId,
    result: Option<Outcome>,
) -> Result<()> {
    end(db, id, OperationState::Succeeded, result.as_ref().map(json).transpose()?, None)
        .await
        .map(drop)
}

/// The caller holds the lock of the operation's sandbox.
pub(crate) async fn fail(db: &mut Connection, id: &OperationId, error: &Error) -> Result<()> {
    if !end(db, id, OperationState::Failed, None, Some(json(error)?)).await? {
        return Ok(());
    }
    let OperationRow { operation, project, created_by, .. } = get(db, id).await?;
    let kind = match operation.kind {
        OperationKind::Checkpoint => EventType::CheckpointFailed,
        OperationKind::Build => EventType::TemplateFailed,
        _ => EventType::OperationFailed,
    };
    // Without the error's detail, which may quote a command's output.
    let event = NewEvent::new(kind, &project).of_sandbox(&operation.sandbox_id);
    let event = event.with("operation_id", id.as_str()).with("kind", word(&operation.kind));
    event.with("code", word(&error.code)).record(db, &Actor::key(created_by.as_deref())).await
}

/// False if it had ended already.
async fn end(
    db: &mut Connection,
    id: &OperationId,
    state: OperationState,
    result: Option<String>,
    error: Option<String>,
) -> Result<bool> {
    let sql = "UPDATE operations SET state = $2, result = $3, error = $4 WHERE id = $1 AND state IN ('pending', 'running')";
    let ending = query(sql).bind(id).bind(word(&state)).bind(result).bind(error);
    Ok(ending.execute(db).await.sql()?.rows_affected() > 0)
}

pub(crate) async fn forget_before(db: &mut Connection, time: i64) -> Result<()> {
    let sql = "DELETE FROM operations WHERE created_at < $1 AND state IN ('succeeded', 'failed')";
    query(sql).bind(time).execute(db).await.sql()?;
    Ok(())
}
