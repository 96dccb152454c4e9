//! The `checkpoints` table.
//!
//! A checkpoint's files are garbage-collected once it has no row. `parent_id` is the tree that
//! users see, and always skips hidden and removed rows. The store tracks how layers depend on each
//! other.

use std::collections::BTreeSet;

use sqlx::query;
use warren_model::{
    Actor, Cause, Checkpoint, CheckpointId, Code, EventType, Page, ProjectId, Result, SandboxId,
    Size, StepId, Trigger, word,
};
use warren_node_api::{CommandDefaults, NewCheckpoint, Purge};

use super::events::NewEvent;
use super::sandbox_row::SandboxRow;
use super::{history, made_by_another, thinning};
use crate::db::{Columns, Connection, Cursor, Row, Sql, Statement, json, now};

/// The checkpoints that a caller may name.
#[derive(Clone, Copy)]
pub(crate) enum Among<'a> {
    /// With a `creator`, [`find`] refuses all but those of that key and of its sandboxes.
    Project { id: &'a ProjectId, creator: Option<&'a str> },
    /// A sandbox's own, the one that it started from, and that one's ancestors.
    Tree(&'a SandboxId),
    /// `Tree` without the ancestors, which may hold data that was deleted before the fork was
    /// shared.
    Own(&'a SandboxId),
}

/// A checkpoint, and what a sandbox that starts from it inherits.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    pub id: CheckpointId,
    pub has_memory: bool,
    /// Whether it is what a rollback has left, and has no files yet.
    pub is_saving: bool,
    pub template: String,
    pub size: Size,
    pub defaults: CommandDefaults,
}

impl Source {
    pub(crate) fn parse(row: &Row) -> Result<Self> {
        Ok(Self {
            id: row.id("id")?,
            has_memory: row.flag("has_memory")?,
            is_saving: row.flag("saving")?,
            template: row.text("template")?,
            size: row.json("size")?,
            defaults: row.json("defaults")?,
        })
    }
}

fn parse(row: &Row) -> Result<Checkpoint> {
    let cause = row.word("cause")?;
    Ok(Checkpoint {
        id: row.id("id")?,
        name: row.maybe_text("name")?,
        note: row.maybe_text("note")?,
        parent_id: row.maybe_id("parent_id")?,
        sandbox_id: row.id("sandbox_id")?,
        automatic: cause != Cause::Request,
        cause,
        has_memory: row.flag("has_memory")?,
        stored_bytes: row.number("stored_bytes")?,
        replicated: row.maybe_integer("replicated")?.map(|flag| flag != 0),
        created_by: row.maybe_text("created_by")?,
        created_at: row.time("created_at")?,
    })
}

fn select(among: Among<'_>) -> Statement {
    let mut sql = Statement::default();
    match among {
        Among::Project { id: project, .. } => {
            sql.push("SELECT * FROM checkpoints WHERE project_id = ").push_bind(project)
        }
        Among::Tree(sandbox) | Among::Own(sandbox) => {
            sql.push(
                "WITH RECURSIVE inherited (id) AS (SELECT origin_id FROM sandboxes WHERE id = ",
            )
            .push_bind(sandbox);
            if matches!(among, Among::Tree(_)) {
                sql.push(
                    " UNION SELECT c.parent_id FROM checkpoints c JOIN inherited i ON c.id = i.id",
                );
            }
            sql.push(") SELECT * FROM checkpoints WHERE (id IN (SELECT id FROM inherited) OR sandbox_id = ");
            sql.push_bind(sandbox).push(")")
        }
    };
    sql.push(" AND hidden = 0");
    sql
}

pub(crate) async fn list(
    db: &mut Connection,
    among: Among<'_>,
    cursor: Cursor,
) -> Result<Page<Checkpoint>> {
    page(db, select(among), cursor).await
}

/// Lists only the checkpoints that a user asked for.
pub(crate) async fn list_explicit(
    db: &mut Connection,
    among: Among<'_>,
    sandbox: Option<&SandboxId>,
    name: Option<&str>,
    cursor: Cursor,
) -> Result<Page<Checkpoint>> {
    let mut sql = select(among);
    sql.push(" AND cause = 'request'");
    if let Some(sandbox) = sandbox {
        sql.push(" AND sandbox_id = ").push_bind(sandbox);
    }
    if let Some(name) = name {
        sql.push(" AND (name = ").push_bind(name).push(" OR id = ").push_bind(name).push(")");
    }
    page(db, sql, cursor).await
}

async fn page(db: &mut Connection, mut sql: Statement, cursor: Cursor) -> Result<Page<Checkpoint>> {
    sql.push(" AND (created_at, id) < (")
        .push_bind(cursor.created_at)
        .push(", ")
        .push_bind(&cursor.id);
    sql.push(") ORDER BY created_at DESC, id DESC LIMIT ").push_bind(cursor.rows());
    let checkpoints =
        sql.build().fetch_all(db).await.sql()?.iter().map(parse).collect::<Result<_>>()?;
    Ok(Page::cut(checkpoints, cursor.limit, |checkpoint| {
        Cursor::after(checkpoint.created_at, &checkpoint.id)
    }))
}

/// By id or name. In a tree, a name means the nearest checkpoint that has it.
pub(crate) async fn find(
    db: &mut Connection,
    among: Among<'_>,
    reference: &str,
) -> Result<(Checkpoint, Source)> {
    let mut sql = select(among);
    sql.push(" AND (id = ").push_bind(reference).push(" OR name = ").push_bind(reference);
    sql.push(") ORDER BY created_at DESC LIMIT 2");
    match (sql.build().fetch_all(&mut *db).await.sql()?.as_slice(), among) {
        ([_, _], Among::Project { .. }) => Err(Code::InvalidRequest.because(format!(
            "several sandboxes have a checkpoint called {reference:?}; give its id"
        ))),
        ([row, ..], _) => {
            let checkpoint = parse(row)?;
            if let Among::Project { creator: Some(creator), .. } = among {
                check_made(db, &checkpoint, creator).await?;
            }
            Ok((checkpoint, Source::parse(row)?))
        }
        ([], Among::Project { .. }) => {
            Err(Code::CheckpointNotFound.because(format!("there is no checkpoint {reference:?}")))
        }
        ([], _) => Err(Code::CheckpointNotFound
            .because(format!("the sandbox has no checkpoint {reference:?} in its tree"))),
    }
}

async fn check_made(db: &mut Connection, checkpoint: &Checkpoint, key: &str) -> Result<()> {
    let sql = "SELECT id FROM sandboxes WHERE id = $1 AND created_by = $2";
    let own_sandbox = query(sql).bind(&checkpoint.sandbox_id).bind(key).fetch_optional(db);
    match checkpoint.created_by.as_deref() {
        maker if maker == Some(key) || own_sandbox.await.sql()?.is_some() => Ok(()),
        maker => Err(made_by_another("checkpoint", maker)),
    }
}

/// The oldest that deleted sandboxes have left, but for those that a user meant to keep.
pub(crate) async fn prunable(
    db: &mut Connection,
    among: Among<'_>,
    before: i64,
    limit: usize,
) -> Result<Vec<Checkpoint>> {
    let mut sql = select(among);
    if let Among::Project { creator: Some(creator), .. } = among {
        sql.push(" AND created_by = ").push_bind(creator);
    }
    sql.push(
        " AND cause = 'request' AND name IS NULL AND lasting = 0
        AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = checkpoints.sandbox_id)
        AND id NOT IN (WITH RECURSIVE in_trees (id) AS (
                SELECT origin_id FROM sandboxes WHERE project_id = $1
                UNION SELECT checkpoint_id FROM sandboxes WHERE project_id = $1
                UNION SELECT c.parent_id FROM checkpoints c JOIN in_trees t ON c.id = t.id WHERE c.parent_id IS NOT NULL)
            SELECT id FROM in_trees)
        AND created_at <= ",
    );
    sql.push_bind(before).push(" ORDER BY created_at, id LIMIT ").push_bind(limit as i64);
    sql.build().fetch_all(db).await.sql()?.iter().map(parse).collect()
}

/// Keeps the checkpoint from being pruned.
pub(crate) async fn make_lasting(db: &mut Connection, id: &CheckpointId) -> Result<()> {
    query("UPDATE checkpoints SET lasting = 1 WHERE id = $1")
        .bind(id)
        .execute(db)
        .await
        .sql()
        .map(drop)
}

pub(crate) async fn get(db: &mut Connection, id: &CheckpointId) -> Result<Checkpoint> {
    parse(&query("SELECT * FROM checkpoints WHERE id = $1").bind(id).fetch_one(db).await.sql()?)
}

/// `None` unless it is a template's, which no user's list has.
pub(crate) async fn of_template(db: &mut Connection, id: &CheckpointId) -> Result<Option<Source>> {
    let finding = query("SELECT * FROM checkpoints WHERE id = $1 AND sandbox_id IS NULL").bind(id);
    finding.fetch_optional(db).await.sql()?.as_ref().map(Source::parse).transpose()
}

/// The oldest of a project's checkpoints that are kept for undo, with their sizes.
pub(crate) async fn oldest_for_undo(
    db: &mut Connection,
    project: &ProjectId,
) -> Result<Vec<(CheckpointId, i64)>> {
    let sql = "SELECT id, stored_bytes FROM checkpoints c WHERE project_id = $1 AND hidden = 0
        AND (cause = 'step' OR (cause = 'interval' AND EXISTS (SELECT 1 FROM steps WHERE before_id = c.id AND is_change = 1)))
        ORDER BY created_at LIMIT 100";
    sqlx::query_as(sql).bind(project).fetch_all(db).await.sql()
}

pub(crate) async fn exists(db: &mut Connection, id: &CheckpointId) -> Result<bool> {
    Ok(query("SELECT id FROM checkpoints WHERE id = $1")
        .bind(id)
        .fetch_optional(db)
        .await
        .sql()?
        .is_some())
}

/// The projects that own these checkpoints, in lock order. Built-in templates give the empty id.
pub(crate) async fn projects_of(db: &mut Connection, ids: &[&str]) -> Result<BTreeSet<ProjectId>> {
    let mut sql =
        Statement::new("SELECT COALESCE(project_id, '') AS project FROM checkpoints WHERE id IN ");
    let rows = sql.push_list(ids).build().fetch_all(db).await.sql()?;
    rows.iter().map(|row| row.id("project")).collect()
}

pub(crate) async fn has_memory(db: &mut Connection, id: &CheckpointId) -> Result<bool> {
    let finding = query("SELECT has_memory FROM checkpoints WHERE id = $1").bind(id);
    finding.fetch_one(db).await.sql()?.flag("has_memory")
}

/// The stored bytes that a checkpoint and its ancestors add to their template.
pub(crate) async fn bytes_in_line(db: &mut Connection, id: &CheckpointId) -> Result<u64> {
    let sql = "WITH RECURSIVE line (id) AS (SELECT $1 UNION SELECT c.parent_id FROM checkpoints c JOIN line l ON c.id = l.id)
        SELECT CAST(COALESCE(SUM(stored_bytes), 0) AS BIGINT) FROM checkpoints WHERE id IN (SELECT id FROM line)";
    sqlx::query_scalar(sql).bind(id).fetch_one(db).await.sql().map(i64::cast_unsigned)
}

/// Lets a taken name be refused before the work of a capture.
pub(crate) async fn check_name_free(
    db: &mut Connection,
    sandbox: &SandboxId,
    name: &str,
) -> Result<()> {
    let sql = "SELECT id FROM checkpoints WHERE name = $1 AND sandbox_id = $2 AND hidden = 0";
    match query(sql).bind(name).bind(sandbox).fetch_optional(db).await.sql()? {
        Some(_) => Err(Code::NameTaken.because(format!(
            "the sandbox has a checkpoint called {name:?} already; choose another name"
        ))),
        None => Ok(()),
    }
}

/// Takes the name from the sandbox's checkpoint that has it, if any, and gives it to `id`.
pub(crate) async fn move_name(
    db: &mut Connection,
    sandbox: &SandboxId,
    name: &str,
    id: &CheckpointId,
) -> Result<()> {
    let sql = "UPDATE checkpoints SET name = NULL WHERE sandbox_id = $1 AND name = $2";
    query(sql).bind(sandbox).bind(name).execute(&mut *db).await.sql()?;
    let sql = "UPDATE checkpoints SET name = $2 WHERE sandbox_id = $1 AND id = $3";
    query(sql).bind(sandbox).bind(name).bind(id).execute(db).await.sql()?;
    Ok(())
}

/// Inserts a child of the sandbox's current checkpoint.
pub(crate) async fn insert(
    db: &mut Connection,
    new: &NewCheckpoint,
    sandbox: &SandboxRow,
    actor: &Actor,
) -> Result<()> {
    let last_step = history::head(db, &sandbox.id, new.next_step).await?;
    insert_of(db, new, sandbox, Some(&sandbox.record.state.checkpoint), last_step, actor).await
}

/// Inserts a copy of another sandbox's checkpoint. It hangs from where that sandbox was forked, if
/// this one's tree has that.
pub(crate) async fn insert_promoted(
    db: &mut Connection,
    new: &NewCheckpoint,
    sandbox: &SandboxRow,
    fork: &SandboxId,
    original: &CheckpointId,
    actor: &Actor,
) -> Result<()> {
    let finding = query("SELECT last_step_id FROM checkpoints WHERE id = $1").bind(original);
    let found = finding.fetch_optional(&mut *db).await.sql()?;
    let deleted = || Code::SandboxNotFound.because("the fork was deleted meanwhile");
    let last_step = found.ok_or_else(deleted)?.maybe_id("last_step_id")?;
    let mut sql = select(Among::Tree(&sandbox.id));
    sql.push(" AND id = (SELECT origin_id FROM sandboxes WHERE id = ").push_bind(fork).push(")");
    let parent = sql.build().fetch_optional(&mut *db).await.sql()?;
    let parent = parent.map(|row| row.id("id")).transpose()?;
    insert_of(db, new, sandbox, parent.as_ref(), last_step, actor).await
}

async fn insert_of(
    db: &mut Connection,
    new: &NewCheckpoint,
    sandbox: &SandboxRow,
    parent: Option<&CheckpointId>,
    last_step: Option<StepId>,
    actor: &Actor,
) -> Result<()> {
    let SandboxRow { id, project, template, record, .. } = sandbox;
    let (defaults, last_step) = (&record.defaults, last_step.as_ref());
    let created_by = actor.key_id.as_deref().or(sandbox.created_by.as_deref());
    let owner = Owner { id, parent, last_step, template, defaults, created_by };
    insert_row(db, new, Some(project), Some(owner)).await?;
    let event =
        NewEvent::about(EventType::CheckpointCreated, sandbox).with("cause", word(&new.cause));
    described(event, &new.id, new.name.as_deref(), new.cause).record(db, actor).await
}

fn described<'a>(event: NewEvent<'a>, id: &str, name: Option<&str>, cause: Cause) -> NewEvent<'a> {
    let event = event.with("checkpoint_id", id).with("name", name);
    event.with("automatic", (cause != Cause::Request).then_some(true))
}

/// Inserts an import. It is like a deleted sandbox's checkpoint: no sandbox has its `sandbox_id`.
pub(crate) async fn insert_import(
    db: &mut Connection,
    new: &NewCheckpoint,
    project: &ProjectId,
    template: &str,
    defaults: &CommandDefaults,
    actor: &Actor,
) -> Result<()> {
    let (id, created_by) = (&SandboxId::generate(), actor.key_id.as_deref());
    let owner = Owner { id, parent: None, last_step: None, template, defaults, created_by };
    insert_row(db, new, Some(project), Some(owner)).await?;
    make_lasting(db, &new.id).await?;
    let event = NewEvent::new(EventType::CheckpointCreated, project).with("imported", true);
    described(event, &new.id, new.name.as_deref(), new.cause).record(db, actor).await
}

/// Marks a checkpoint that has just been inserted as having no files yet.
pub(crate) async fn begin_saving(db: &mut Connection, id: &CheckpointId) -> Result<()> {
    query("UPDATE checkpoints SET saving = 1 WHERE id = $1")
        .bind(id)
        .execute(db)
        .await
        .sql()
        .map(drop)
}

pub(crate) async fn finish_saving(db: &mut Connection, saved: &NewCheckpoint) -> Result<()> {
    let sql = "UPDATE checkpoints SET saving = 0, has_memory = $2, series = $3, stored_bytes = $4 WHERE id = $1";
    let finishing = query(sql).bind(&saved.id).bind(i64::from(saved.series.is_some()));
    let finishing = finishing.bind(&saved.series).bind(saved.stored_bytes.cast_signed());
    finishing.execute(db).await.sql().map(drop)
}

pub(super) async fn drop_if_unsaved(db: &mut Connection, id: &CheckpointId) -> Result<()> {
    let finding = query("SELECT id FROM checkpoints WHERE id = $1 AND saving = 1").bind(id);
    match finding.fetch_optional(&mut *db).await.sql()? {
        Some(_) => hide(db, id, &Trigger::Crash.into()).await,
        None => Ok(()),
    }
}

/// Inserts a hidden checkpoint, for a template, a boot or a cached build step.
pub(crate) async fn insert_for_template(
    db: &mut Connection,
    new: &NewCheckpoint,
    project: Option<&ProjectId>,
) -> Result<()> {
    insert_row(db, new, project, None).await
}

/// The sandbox that a checkpoint is of.
#[derive(Clone, Copy)]
struct Owner<'a> {
    id: &'a SandboxId,
    parent: Option<&'a CheckpointId>,
    last_step: Option<&'a StepId>,
    template: &'a str,
    defaults: &'a CommandDefaults,
    created_by: Option<&'a str>,
}

async fn insert_row(
    db: &mut Connection,
    new: &NewCheckpoint,
    project: Option<&ProjectId>,
    owner: Option<Owner<'_>>,
) -> Result<()> {
    query(
        "INSERT INTO checkpoints (id, project_id, sandbox_id, parent_id, name, cause, has_memory, stored_bytes,
             template, size, defaults, hidden, created_at, series, holder, replicated, expendable, note, last_step_id,
             created_by, lasting)
         VALUES ($1, $2, $3, (SELECT CASE hidden WHEN 0 THEN id ELSE parent_id END FROM checkpoints WHERE id = $4),
             $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, 0, $17, $18, $19, 0)",
    )
    .bind(&new.id)
    .bind(project)
    .bind(owner.map(|owner| owner.id))
    .bind(owner.and_then(|owner| owner.parent))
    .bind(&new.name)
    .bind(word(&new.cause))
    .bind(i64::from(new.series.is_some()))
    .bind(new.stored_bytes.cast_signed())
    .bind(owner.map_or("", |owner| owner.template))
    .bind(json(&new.size)?)
    .bind(json(owner.map_or(&CommandDefaults::default(), |owner| owner.defaults))?)
    .bind(i64::from(owner.is_none()))
    .bind(now())
    .bind(&new.series)
    .bind(&new.holder)
    .bind(new.holder.as_ref().map(|_| 0_i64))
    .bind(&new.note)
    .bind(owner.and_then(|owner| owner.last_step))
    .bind(owner.and_then(|owner| owner.created_by))
    .execute(db)
    .await
    .sql_named("checkpoint", new.name.as_deref())?;
    Ok(())
}

/// Hides the checkpoint from users. Its row stays while a sandbox needs it.
pub(crate) async fn hide(db: &mut Connection, id: &CheckpointId, actor: &Actor) -> Result<()> {
    announce_deletion(db, id, Some(actor)).await?;
    query("UPDATE checkpoints SET hidden = 1, expendable = 1 WHERE id = $1")
        .bind(id)
        .execute(&mut *db)
        .await
        .sql()?;
    hand_on_children(db, id).await
}

/// Without an `actor`, nothing needs it any longer. Makes no event for one that users do not see,
/// or for an automatic one that is only going with its sandbox.
pub(super) async fn announce_deletion(
    db: &mut Connection,
    id: &CheckpointId,
    actor: Option<&Actor>,
) -> Result<()> {
    let sql = "SELECT c.*, s.id AS live_id, s.name AS sandbox_name
        FROM checkpoints c LEFT JOIN sandboxes s ON s.id = c.sandbox_id WHERE c.id = $1 AND c.hidden = 0";
    let Some(row) = query(sql).bind(id).fetch_optional(&mut *db).await.sql()? else {
        return Ok(());
    };
    let Checkpoint { name, cause, sandbox_id, .. } = parse(&row)?;
    let actor = match (actor, row.maybe_text("live_id")?) {
        (Some(actor), _) => actor.clone(),
        (None, Some(_)) => Trigger::Thinning.into(),
        (None, None) if cause == Cause::Request => Trigger::Purge.into(),
        (None, None) => return Ok(()),
    };
    let project: ProjectId = row.id("project_id")?;
    let event = NewEvent::new(EventType::CheckpointDeleted, &project).of_sandbox(&sandbox_id);
    let event = event.with("sandbox_name", row.maybe_text("sandbox_name")?);
    described(event, id, name.as_deref(), cause).record(db, &actor).await
}

pub(crate) async fn release(db: &mut Connection, id: &CheckpointId) -> Result<()> {
    query("UPDATE checkpoints SET expendable = 1 WHERE id = $1")
        .bind(id)
        .execute(db)
        .await
        .sql()?;
    Ok(())
}

pub(super) async fn release_all(db: &mut Connection, ids: Vec<CheckpointId>) -> Result<()> {
    for id in &ids {
        release(db, id).await?;
    }
    Ok(())
}

pub(super) async fn release_of_sandbox(
    db: &mut Connection,
    sandbox: &SandboxId,
    purge: Purge,
) -> Result<()> {
    let sql = "UPDATE checkpoints SET expendable = 1 WHERE sandbox_id = $1 AND (cause <> 'request' OR $2 = 1)";
    query(sql).bind(sandbox).bind(i64::from(purge == Purge::All)).execute(db).await.sql()?;
    Ok(())
}

/// Relabels the routine checkpoint that a reboot or the rollback of a paused sandbox leaves behind,
/// so that thinning keeps it.
pub(crate) async fn count_as_left_behind(
    db: &mut Connection,
    id: &CheckpointId,
    sandbox: &SandboxId,
    cause: Cause,
) -> Result<()> {
    let sql = "UPDATE checkpoints SET cause = $3, expendable = hidden
        WHERE id = $1 AND sandbox_id = $2 AND cause IN ('step', 'interval', 'pause', 'fork')";
    query(sql).bind(id).bind(sandbox).bind(warren_model::word(&cause)).execute(db).await.sql()?;
    Ok(())
}

/// Marks as expendable the sandbox's automatic checkpoints that `thinning` does not keep.
pub(crate) async fn thin(db: &mut Connection, sandbox: &SandboxId) -> Result<()> {
    let sql =
        "SELECT * FROM checkpoints WHERE sandbox_id = $1 AND cause <> 'request' AND expendable = 0";
    let rows = query(sql).bind(sandbox).fetch_all(&mut *db).await.sql()?;
    let mut automatic = rows.iter().map(parse).collect::<Result<Vec<_>>>()?;
    // Keep the newest replicated one: during an object store outage, it is all that would survive
    // the loss of the node.
    let replicated = automatic.iter().filter(|checkpoint| checkpoint.replicated == Some(true));
    let safest = replicated.max_by_key(|checkpoint| checkpoint.created_at).map(|it| it.id.clone());
    let for_undo = history::kept_checkpoints(db, sandbox).await?;
    automatic.retain(|checkpoint| !for_undo.contains(&checkpoint.id));
    for id in thinning::surplus(&automatic, jiff::Timestamp::now()) {
        if Some(id) != safest.as_ref() {
            release(db, id).await?;
        }
    }
    Ok(())
}

pub(super) async fn hand_on_children(db: &mut Connection, id: &CheckpointId) -> Result<()> {
    let sql = "UPDATE checkpoints SET parent_id = (SELECT parent_id FROM checkpoints WHERE id = $1) WHERE parent_id = $1";
    query(sql).bind(id).execute(db).await.sql()?;
    Ok(())
}

pub(crate) async fn sizes(db: &mut Connection) -> Result<Vec<(CheckpointId, i64)>> {
    sqlx::query_as("SELECT id, stored_bytes FROM checkpoints").fetch_all(db).await.sql()
}

pub(crate) async fn set_size(db: &mut Connection, id: &CheckpointId, bytes: i64) -> Result<()> {
    query("UPDATE checkpoints SET stored_bytes = $2 WHERE id = $1")
        .bind(id)
        .bind(bytes)
        .execute(db)
        .await
        .sql()?;
    Ok(())
}
