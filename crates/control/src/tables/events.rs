//! The `events` table. Each row is written in the transaction of the change that it tells of.
//!
//! Readers follow `seq`, so a row must never appear below one that they have seen. SQLite has one
//! writer, which takes the next number. PostgreSQL's transactions commit in any order, so there a
//! row is numbered after its commit, by whoever reads next.

use serde_json::{Map, Value};
use sqlx::{query, query_scalar};
use warren_model::{Actor, Code, Event, EventType, ProjectId, Result, SandboxId, word};

use super::sandbox_row::SandboxRow;
use crate::db::{Columns, Connection, Row, Sql, Statement, is_shared, json, now};

const ID_PREFIX: &str = "ev";
const SEQ_DIGITS: usize = 12;

#[must_use]
pub(crate) struct NewEvent<'a> {
    kind: EventType,
    project: Option<&'a ProjectId>,
    sandbox: Option<&'a SandboxId>,
    data: Map<String, Value>,
}

impl<'a> NewEvent<'a> {
    /// Without a project, only admins see it.
    pub(crate) fn new(kind: EventType, project: impl Into<Option<&'a ProjectId>>) -> Self {
        Self { kind, project: project.into(), sandbox: None, data: Map::new() }
    }

    pub(crate) fn about(kind: EventType, sandbox: &'a SandboxRow) -> Self {
        let event = Self::new(kind, &sandbox.project).of_sandbox(&sandbox.id);
        event.with("sandbox_name", sandbox.name.as_deref()).with("template", &*sandbox.template)
    }

    /// Left out if that is deleted, so that `sandbox.deleted` stays its last event.
    pub(crate) fn of_sandbox(self, sandbox: &'a SandboxId) -> Self {
        Self { sandbox: Some(sandbox), ..self }
    }

    /// Every key of the project can read it, so it must be no secret. A null is left out.
    pub(crate) fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.data.extend(Some(value.into()).filter(|it| !it.is_null()).map(|it| (name.into(), it)));
        self
    }

    pub(crate) async fn record(mut self, db: &mut Connection, actor: &Actor) -> Result<()> {
        if let Some(cause) = actor.cause {
            self.data.entry("cause").or_insert(word(&cause).into());
        }
        let is_routine = self.data.get("automatic") == Some(&Value::Bool(true));
        let name = self.data.get("sandbox_name").filter(|_| self.kind == EventType::SandboxDeleted);
        let mut sql = Statement::new(
            "INSERT INTO events (seq, type, created_at, project_id, sandbox_id, key_id, data, deleted_name, routine) VALUES (",
        );
        sql.push(if is_shared(db) {
            "NULL"
        } else {
            "(SELECT COALESCE(MAX(seq), 0) + 1 FROM events)"
        });
        sql.push(", ").push_bind(self.kind.name()).push(", ").push_bind(now());
        sql.push(", ").push_bind(self.project);
        sql.push(", (SELECT id FROM sandboxes WHERE id = ").push_bind(self.sandbox);
        sql.push("), ").push_bind(&actor.key_id).push(", ").push_bind(json(&self.data)?);
        sql.push(", ").push_bind(name.and_then(Value::as_str));
        sql.push(", ").push_bind(i64::from(is_routine)).push(")");
        sql.build().execute(db).await.sql().map(drop)
    }
}

/// Which events to read.
#[derive(Clone, Debug, Default)]
pub(crate) struct Selection {
    /// `None` for every project's, and for those of none.
    pub project: Option<ProjectId>,
    pub sandbox: Option<SandboxId>,
    /// Empty for all.
    pub types: Vec<EventType>,
    /// Only those of a sandbox, and none about automatic checkpoints.
    pub lifecycle_only: bool,
    pub newest_first: bool,
    pub skipped: u32,
}

pub(crate) struct Numbered {
    pub seq: i64,
    pub is_routine: bool,
    pub event: Event,
}

fn parse(row: &Row) -> Result<Numbered> {
    let (seq, time) = (row.number("seq")?, row.time("created_at")?);
    // With the time, so that an id is not used again after a backup is restored.
    let id = format!("{ID_PREFIX}{seq:0SEQ_DIGITS$x}{:08x}", time.as_millisecond() as u32);
    let event = Event {
        id,
        kind: row.text("type")?,
        time,
        project_id: row.maybe_id("project_id")?,
        sandbox_id: row.maybe_id("sandbox_id")?,
        key_id: row.maybe_text("key_id")?,
        data: row.json("data")?,
    };
    Ok(Numbered { seq, is_routine: row.flag("routine")?, event })
}

/// The event need not be kept any more. But if another has its number, a backup has been restored.
pub(crate) async fn seq_of(db: &mut Connection, id: &str, head: i64) -> Result<i64> {
    let digits = id.strip_prefix(ID_PREFIX).and_then(|rest| rest.get(..SEQ_DIGITS));
    let seq = digits.and_then(|digits| i64::from_str_radix(digits, 16).ok());
    if let Some(seq) = seq.filter(|seq| (1..=head).contains(seq)) {
        let found = list(db, &Selection::default(), seq - 1, seq, 1).await?;
        if found.iter().all(|found| found.event.id == id) {
            return Ok(seq);
        }
    }
    Err(Code::InvalidRequest.because(
        "`cursor` is not the id of an event here, as after a backup is restored; start without it",
    ))
}

/// Those whose `seq` is above `after`, up to `until`.
pub(crate) async fn list(
    db: &mut Connection,
    selection: &Selection,
    after: i64,
    until: i64,
    limit: u32,
) -> Result<Vec<Numbered>> {
    let mut sql = Statement::new(
        "SELECT seq, type, created_at, project_id, sandbox_id, key_id, data, routine FROM events WHERE seq > ",
    );
    sql.push_bind(after).push(" AND seq <= ").push_bind(until);
    if let Some(project) = &selection.project {
        sql.push(" AND project_id = ").push_bind(project);
    }
    if let Some(sandbox) = &selection.sandbox {
        sql.push(" AND sandbox_id = ").push_bind(sandbox);
    }
    if !selection.types.is_empty() {
        sql.push(" AND type IN ").push_list(selection.types.iter().map(|kind| kind.name()));
    }
    if selection.lifecycle_only {
        sql.push(" AND routine <> 1 AND sandbox_id IS NOT NULL");
    }
    sql.push(if selection.newest_first { " ORDER BY seq DESC" } else { " ORDER BY seq" });
    sql.push(" LIMIT ").push_bind(i64::from(limit));
    sql.push(" OFFSET ").push_bind(i64::from(selection.skipped));
    sql.build().fetch_all(db).await.sql()?.iter().map(parse).collect()
}

/// The last sandbox of that name to be deleted.
pub(crate) async fn deleted_sandbox(
    db: &mut Connection,
    project: &ProjectId,
    name: &str,
) -> Result<Option<SandboxId>> {
    let sql = "SELECT sandbox_id FROM events WHERE project_id = $1 AND deleted_name = $2
        ORDER BY created_at DESC LIMIT 1";
    query_scalar(sql).bind(project).bind(name).fetch_optional(db).await.sql()
}

/// The highest `seq`, and whether any row has none yet.
pub(crate) async fn head(db: &mut Connection) -> Result<(i64, bool)> {
    let sql = "SELECT (SELECT COALESCE(MAX(seq), 0) FROM events) AS head,
        (SELECT MIN(created_at) FROM events WHERE seq IS NULL) AS waiting";
    let row = query(sql).fetch_one(db).await.sql()?;
    Ok((row.number("head")?, row.maybe_integer("waiting")?.is_some()))
}

/// The caller holds [`Lock::Events`](crate::db::Lock::Events).
pub(crate) async fn number_committed(db: &mut Connection) -> Result<()> {
    let sql = "UPDATE events SET seq = numbered.seq FROM (
            SELECT arrival, (SELECT COALESCE(MAX(seq), 0) FROM events) + ROW_NUMBER() OVER (ORDER BY arrival) AS seq
            FROM events WHERE seq IS NULL) AS numbered
        WHERE events.seq IS NULL AND events.arrival = numbered.arrival";
    query(sql).execute(db).await.sql().map(drop)
}

/// The newest row always stays, so that no number is used twice.
pub(crate) async fn forget_before(db: &mut Connection, routine: bool, time: i64) -> Result<()> {
    let sql = "DELETE FROM events WHERE routine = $1 AND created_at < $2
        AND seq < (SELECT MAX(seq) FROM events)";
    query(sql).bind(i64::from(routine)).bind(time).execute(db).await.sql().map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::db::Pools;

    #[tokio::test]
    async fn a_cursor_outlasts_its_event_but_not_a_restore() {
        let folder = tempfile::tempdir().unwrap();
        let pools = Pools::open(&folder.path().join("db")).await.unwrap();
        let mut db = pools.write().await.unwrap();
        for automatic in [true, false, false] {
            let event = NewEvent::new(EventType::CheckpointCreated, None);
            event.with("automatic", automatic).record(&mut db, &Actor::default()).await.unwrap();
        }
        let all = Selection::default();
        let first = list(&mut db, &all, 0, 3, 9).await.unwrap().remove(0).event.id;
        for (routine, kept) in [(true, vec![2, 3]), (false, vec![3])] {
            forget_before(&mut db, routine, i64::MAX).await.unwrap();
            let left = list(&mut db, &all, 0, 3, 9).await.unwrap();
            assert_eq!(Vec::from_iter(left.iter().map(|it| it.seq)), kept);
        }
        assert_eq!(seq_of(&mut db, &first, 3).await, Ok(1));

        query("UPDATE events SET seq = 1, created_at = 0").execute(&mut *db).await.unwrap();
        assert!(seq_of(&mut db, &first, 1).await.is_err());
    }
}
