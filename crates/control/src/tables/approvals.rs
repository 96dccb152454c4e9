//! The `approvals` table. Each change of a row is also an event.

use jiff::Timestamp;
use sqlx::query;
use warren_model::{
    Actor, Approval, ApprovalState, Code, Error, EventType, Page, Paging, ProjectId, Result,
    SandboxId, word,
};
use warren_node_api::NewApproval;

use super::events::NewEvent;
use crate::db::{Columns, Connection, Cursor, Row, Sql, Statement, json, now};

pub(crate) struct ApprovalRow {
    pub approval: Approval,
    pub project: ProjectId,
    /// The key that made its sandbox.
    pub created_by: Option<String>,
}

/// The caller appends the conditions.
fn select() -> Statement {
    Statement::new(
        "SELECT a.id, a.sandbox_id, a.held, a.state, a.created_at, a.expires_at, s.name, s.project_id,
            s.created_by FROM approvals a JOIN sandboxes s ON s.id = a.sandbox_id WHERE ",
    )
}

fn parse(row: &Row) -> Result<ApprovalRow> {
    let approval = Approval {
        id: row.text("id")?,
        sandbox_id: row.id("sandbox_id")?,
        sandbox_name: row.maybe_text("name")?,
        held: row.json("held")?,
        state: row.word("state")?,
        created_at: row.time("created_at")?,
        expires_at: row.time("expires_at")?,
    };
    Ok(ApprovalRow {
        approval,
        project: row.id("project_id")?,
        created_by: row.maybe_text("created_by")?,
    })
}

async fn fetch(db: &mut Connection, sql: &mut Statement) -> Result<Vec<ApprovalRow>> {
    sql.build().fetch_all(db).await.sql()?.iter().map(parse).collect()
}

pub(crate) fn missing(id: &str) -> Error {
    Code::NotFound.because(format!("there is no approval {id:?}"))
}

impl ApprovalRow {
    /// It has no query, since every key of the project reads events.
    pub(crate) fn event(&self, kind: EventType) -> NewEvent<'_> {
        let Approval { id, sandbox_id, sandbox_name, held, .. } = &self.approval;
        NewEvent::new(kind, &self.project)
            .of_sandbox(sandbox_id)
            .with("sandbox_name", sandbox_name.as_deref())
            .with("approval_id", &**id)
            .with("host", &*held.host)
            .with("port", held.port)
            .with("method", held.method.as_deref())
            .with("path", held.path.as_deref())
    }
}

pub(crate) async fn get(db: &mut Connection, id: &str) -> Result<ApprovalRow> {
    fetch(db, select().push("a.id = ").push_bind(id)).await?.pop().ok_or_else(|| missing(id))
}

pub(crate) async fn insert(
    db: &mut Connection,
    sandbox: &SandboxId,
    new: &NewApproval,
) -> Result<()> {
    let sql = "INSERT INTO approvals (id, sandbox_id, held, state, created_at, expires_at)
               VALUES ($1, $2, $3, 'pending', $4, $5) ON CONFLICT (id) DO NOTHING";
    let inserting = query(sql).bind(&new.id).bind(sandbox).bind(json(&new.held)?).bind(now());
    let inserted = inserting.bind(new.expires_at.as_millisecond()).execute(&mut *db).await.sql()?;
    if inserted.rows_affected() > 0 {
        let row = get(db, &new.id).await?;
        let event = row.event(EventType::ApprovalRequested);
        let event = event.with("expires_at", row.approval.expires_at.to_string());
        event.record(db, &Actor::default()).await?;
    }
    Ok(())
}

/// Oldest first.
pub(crate) async fn pending(
    db: &mut Connection,
    project: &ProjectId,
    sandbox: Option<&SandboxId>,
    paging: &Paging,
) -> Result<Page<ApprovalRow>> {
    let (cursor, mut sql) = (Cursor::parse(paging)?, select());
    sql.push("a.state = 'pending' AND a.expires_at > ").push_bind(now());
    sql.push(" AND s.project_id = ").push_bind(project);
    if let Some(sandbox) = sandbox {
        sql.push(" AND s.id = ").push_bind(sandbox);
    }
    if paging.cursor.is_some() {
        sql.push(" AND (a.created_at, a.id) > (").push_bind(cursor.created_at);
        sql.push(", ").push_bind(&cursor.id).push(")");
    }
    sql.push(" ORDER BY a.created_at, a.id LIMIT ").push_bind(cursor.rows());
    let after = |row: &ApprovalRow| Cursor::after(row.approval.created_at, &row.approval.id);
    Ok(Page::cut(fetch(db, &mut sql).await?, cursor.limit, after))
}

/// Returns whether it was pending.
pub(crate) async fn end(db: &mut Connection, id: &str, state: ApprovalState) -> Result<bool> {
    let sql = "UPDATE approvals SET state = $2 WHERE id = $1 AND state = 'pending'";
    Ok(query(sql).bind(id).bind(word(&state)).execute(db).await.sql()?.rows_affected() > 0)
}

/// The pending approvals for which nothing waits any more.
pub(crate) enum Abandoned<'a> {
    One(&'a SandboxId, &'a str),
    OfSandbox(&'a SandboxId),
    OnNode(&'a str),
    Overdue,
}

pub(crate) async fn close(db: &mut Connection, which: Abandoned<'_>) -> Result<()> {
    let mut sql = select();
    sql.push("a.state = 'pending' AND ");
    match which {
        Abandoned::One(sandbox, id) => {
            sql.push("s.id = ").push_bind(sandbox).push(" AND a.id = ").push_bind(id)
        }
        Abandoned::OfSandbox(sandbox) => sql.push("a.sandbox_id = ").push_bind(sandbox),
        Abandoned::OnNode(node) => sql.push("s.node = ").push_bind(node),
        Abandoned::Overdue => sql.push("a.expires_at <= ").push_bind(now()),
    };
    for row in fetch(db, &mut sql).await? {
        let (state, kind) = match row.approval.expires_at <= Timestamp::now() {
            true => (ApprovalState::Expired, EventType::ApprovalExpired),
            false => (ApprovalState::Cancelled, EventType::ApprovalCancelled),
        };
        if end(db, &row.approval.id, state).await? {
            row.event(kind).record(db, &Actor::default()).await?;
        }
    }
    Ok(())
}

pub(crate) async fn forget_before(db: &mut Connection, time: i64) -> Result<()> {
    let sql = "DELETE FROM approvals WHERE expires_at < $1";
    query(sql).bind(time).execute(db).await.sql().map(drop)
}
