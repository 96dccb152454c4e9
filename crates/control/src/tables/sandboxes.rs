//! The `sandboxes` table.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sqlx::query;
use warren_model::{
    Actor, CheckpointId, Code, Error, EventType, HOST_PROJECT, OperationId, Page, Policy,
    ProjectId, Result, Sandbox, SandboxId, State, word,
};
use warren_node_api::lifecycle::{Input, PauseKind, Phase, Saving};
use warren_node_api::{Purge, Unsettled};

use super::announced::Announced;
use super::approvals::{self, Abandoned};
use super::events::NewEvent;
use super::sandbox_row::{BY_DAMAGE, BY_MOVE, BY_PRESSURE, SandboxRow};
use super::{checkpoints, history, labels, volumes};
use crate::db::{Columns, Connection, Cursor, Lock, Sql, Statement, json, lock};

/// Also selects the sandbox's current and kept checkpoints, as users see them.
macro_rules! select {
    ($rest:literal) => {
        concat!(
            "SELECT s.*,
                (SELECT CASE hidden WHEN 0 THEN id ELSE parent_id END FROM checkpoints WHERE id = s.checkpoint_id) AS shown_checkpoint,
                (SELECT id FROM checkpoints WHERE id = s.kept_checkpoint_id AND hidden = 0) AS shown_kept
             FROM sandboxes s ",
            $rest
        )
    };
}

#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Empty matches every state.
    pub states: Vec<State>,
    pub metadata: BTreeMap<String, String>,
    /// Empty matches every template.
    pub templates: Vec<String>,
    pub created_since: Option<Timestamp>,
    pub oldest_first: bool,
}

pub(crate) fn missing(reference: &str) -> Error {
    Code::SandboxNotFound
        .because(format!("there is no sandbox {reference:?}; it may have been deleted"))
}

/// For an admin, the error that says which other project has the sandbox.
pub(crate) async fn elsewhere(db: &mut Connection, reference: &str) -> Result<Option<Error>> {
    let sql = "SELECT p.name FROM sandboxes s JOIN projects p ON p.id = s.project_id WHERE s.id = $1
        UNION ALL SELECT p.name FROM projects p JOIN sandboxes s ON s.project_id = p.id AND s.name = $1 LIMIT 1";
    let project: Option<String> =
        sqlx::query_scalar(sql).bind(reference).fetch_optional(db).await.sql()?;
    Ok(project.map(|project| {
        Code::SandboxNotFound.because(format!(
            "there is no sandbox {reference:?} in this project, but {project} has one; name that with `--project`, or the Warren-Project header"
        ))
    }))
}

pub(crate) async fn get(db: &mut Connection, id: &SandboxId) -> Result<SandboxRow> {
    let row = query(select!("WHERE s.id = $1")).bind(id).fetch_optional(db).await.sql()?;
    SandboxRow::parse(&row.ok_or_else(|| missing(id))?)
}

/// By id or name.
pub(crate) async fn find(
    db: &mut Connection,
    project: &ProjectId,
    reference: &str,
) -> Result<SandboxRow> {
    let sql =
        select!("WHERE (s.id = $2 AND s.project_id = $1) OR (s.project_id = $1 AND s.name = $2)");
    let row = query(sql).bind(project).bind(reference).fetch_optional(db).await.sql()?;
    SandboxRow::parse(&row.ok_or_else(|| missing(reference))?)
}

pub(crate) async fn list(
    db: &mut Connection,
    project: &ProjectId,
    only: Option<&SandboxId>,
    filter: &Filter,
    cursor: Cursor,
) -> Result<Page<Sandbox>> {
    let mut sql = Statement::new(select!("WHERE s.project_id = "));
    sql.push_bind(project);
    let (beyond, order) = match filter.oldest_first {
        true => (" AND (s.created_at, s.id) > (", " ORDER BY s.created_at, s.id"),
        false => (" AND (s.created_at, s.id) < (", " ORDER BY s.created_at DESC, s.id DESC"),
    };
    if !cursor.id.is_empty() {
        sql.push(beyond).push_bind(cursor.created_at).push(", ").push_bind(&cursor.id).push(")");
    }
    if let Some(id) = only {
        sql.push(" AND s.id = ").push_bind(id);
    }
    if !filter.states.is_empty() {
        sql.push(" AND s.state IN ").push_list(filter.states.iter().map(word));
    }
    if !filter.templates.is_empty() {
        sql.push(" AND s.template IN ").push_list(filter.templates.iter().cloned());
    }
    if let Some(time) = filter.created_since {
        sql.push(" AND s.created_at >= ").push_bind(time.as_millisecond());
    }
    labels::require(&mut sql, "s.id", &filter.metadata)?;
    sql.push(order).push(" LIMIT ").push_bind(cursor.rows());
    let rows = sql.build().fetch_all(db).await.sql()?;
    let sandboxes =
        rows.iter().map(|row| SandboxRow::parse(row).map(Sandbox::from)).collect::<Result<_>>()?;
    Ok(Page::cut(sandboxes, cursor.limit, |sandbox| Cursor::after(sandbox.created_at, &sandbox.id)))
}

pub(crate) async fn insert(
    db: &mut Connection,
    sandbox: &SandboxRow,
    operation: &OperationId,
) -> Result<()> {
    let SandboxRow { record, .. } = sandbox;
    query(
        "INSERT INTO sandboxes (id, project_id, name, template, metadata, defaults, schedule, operation_id,
             origin_id, checkpoint_id, created_at, since, timeout_set_at, size, node, vmm, reserved_mib,
             generation, network, created_by, volumes, state)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $9, $10, $10, $10, $11, $12, $13, $14, $15, $16, $17, $18, 'starting')",
    )
    .bind(&sandbox.id)
    .bind(&sandbox.project)
    .bind(&sandbox.name)
    .bind(&sandbox.template)
    .bind(json(&sandbox.metadata)?)
    .bind(json(&record.defaults)?)
    .bind(json(&record.settings)?)
    .bind(operation)
    .bind(&record.state.checkpoint)
    .bind(sandbox.created_at.as_millisecond())
    .bind(json(&record.state.size)?)
    .bind(&sandbox.node)
    .bind(word(&sandbox.vmm))
    .bind(i64::from(sandbox.reserved_mib()))
    .bind(i64::from(record.state.generation))
    .bind(json(&record.network)?)
    .bind(&sandbox.created_by)
    .bind(json(&record.volumes)?)
    .execute(&mut *db)
    .await
    .sql_named("sandbox", sandbox.name.as_deref())?;
    volumes::mount(db, &sandbox.project, &sandbox.id, &record.volumes).await?;
    labels::add(db, &sandbox.id, &sandbox.metadata).await
}

/// Writes what users choose.
pub(crate) async fn update_options(db: &mut Connection, sandbox: &SandboxRow) -> Result<()> {
    let SandboxRow { record, .. } = sandbox;
    query(
        "UPDATE sandboxes SET name = $2, metadata = $3, defaults = $4, schedule = $5, timeout_set_at = $6,
             expires_at = $7 WHERE id = $1",
    )
    .bind(&sandbox.id)
    .bind(&sandbox.name)
    .bind(json(&sandbox.metadata)?)
    .bind(json(&record.defaults)?)
    .bind(json(&record.settings)?)
    .bind(record.timeout_set_at.as_millisecond())
    .bind(record.expires_at().map(Timestamp::as_millisecond))
    .execute(&mut *db)
    .await
    .sql_named("sandbox", sandbox.name.as_deref())?;
    labels::replace(db, &sandbox.id, &sandbox.metadata).await
}

pub(crate) async fn update_network(
    db: &mut Connection,
    id: &SandboxId,
    policy: &Policy,
) -> Result<()> {
    let sql = "UPDATE sandboxes SET network = $2 WHERE id = $1";
    query(sql).bind(id).bind(json(policy)?).execute(db).await.sql()?;
    Ok(())
}

/// Writes what the sandbox's task decides, and the event that it makes.
pub(crate) async fn update_state(
    db: &mut Connection,
    sandbox: &SandboxRow,
    actor: &Actor,
) -> Result<()> {
    let state = &sandbox.record.state;
    let is_rewound = state.generation > sandbox.stored_generation;
    let news = sandbox.announced.next((sandbox.stored_state, state.phase.public()), is_rewound);
    if let Some((_, kind)) = news {
        let event = NewEvent::about(kind, sandbox).with("reason", state.reason.as_deref());
        event.with("generation", is_rewound.then_some(state.generation)).record(db, actor).await?;
    }
    let has_stopped = news.is_some_and(|(now, _)| now != Announced::Running);
    if (has_stopped || is_rewound) && sandbox.record.network.may_ask() {
        approvals::close(db, Abandoned::OfSandbox(&sandbox.id)).await?;
    }
    if let (Some(checkpoint), None) = (&sandbox.was_saving, &state.saving) {
        checkpoints::drop_if_unsaved(db, checkpoint).await?;
    }
    if is_rewound {
        history::go_to(db, &sandbox.id, &state.checkpoint, state.generation).await?;
    }
    query(
        "UPDATE sandboxes SET state = $2, reason = $3, since = $4, generation = $5, size = $6, checkpoint_id = $7,
             kept_checkpoint_id = $8, vm_id = $9, saving = $10, node = $11, vmm = $12, expires_at = $13,
             reserved_mib = $14, displaced = $15, revision = $16, rewound = $17, announced = $18 WHERE id = $1",
    )
    .bind(&sandbox.id)
    .bind(word(&state.phase.public()))
    .bind(&state.reason)
    .bind(state.since.as_millisecond())
    .bind(i64::from(state.generation))
    .bind(json(&state.size)?)
    .bind(&state.checkpoint)
    .bind(&state.kept_checkpoint)
    .bind(state.phase.vm())
    .bind(state.saving.as_ref().map(json).transpose()?)
    .bind(&sandbox.node)
    .bind(word(&sandbox.vmm))
    .bind(sandbox.record.expires_at().map(Timestamp::as_millisecond))
    .bind(i64::from(sandbox.reserved_mib()))
    .bind(match state.phase.pause().kind {
        _ if matches!(state.phase, Phase::Failed { is_damaged: true, .. }) => BY_DAMAGE,
        PauseKind::Ordinary => 0,
        PauseKind::Move => BY_MOVE,
        PauseKind::Pressure => BY_PRESSURE,
    })
    .bind(sandbox.record.revision.cast_signed())
    .bind(i64::from(state.phase.pause().after_loss))
    .bind(word(&news.map_or(sandbox.announced, |(announced, _)| announced)))
    .execute(db)
    .await
    .sql()?;
    Ok(())
}

/// Sets the `reason` of the sandboxes paused on this checkpoint, which have no task to set it.
pub(crate) async fn explain_paused_on(
    db: &mut Connection,
    checkpoint: &CheckpointId,
    reason: &str,
) -> Result<()> {
    let sql = "SELECT id FROM sandboxes
        WHERE checkpoint_id = $1 AND state = 'paused' AND COALESCE(reason, '') <> $2";
    let finding = sqlx::query_scalar(sql).bind(checkpoint).bind(reason);
    let paused: Vec<SandboxId> = finding.fetch_all(&mut *db).await.sql()?;
    for sandbox in paused {
        advance(db, &sandbox, Input::SetReason(Some(reason.into()))).await?;
    }
    Ok(())
}

/// Passes an input to the lifecycle of a sandbox that has no task. False, with nothing changed, if
/// the sandbox is gone or the input has an effect, which only a node can carry out.
pub(crate) async fn advance(db: &mut Connection, id: &SandboxId, input: Input) -> Result<bool> {
    lock(db, Lock::Sandbox(id)).await?;
    let mut sandbox = match get(db, id).await {
        Err(error) if error.code == Code::SandboxNotFound => return Ok(false),
        found => found?,
    };
    let (state, None) = sandbox.record.next(input)? else { return Ok(false) };
    sandbox.record.state = state;
    update_state(db, &sandbox, &Actor::default()).await.map(|()| true)
}

/// Points an operation's new sandboxes at the checkpoint that has been made for them.
pub(crate) async fn set_origin(
    db: &mut Connection,
    operation: &OperationId,
    checkpoint: &CheckpointId,
) -> Result<()> {
    for sandbox in made_by(db, operation).await? {
        advance(db, &sandbox, Input::OriginMade(checkpoint.clone())).await?;
    }
    let sql = "UPDATE sandboxes SET origin_id = $2 WHERE operation_id = $1";
    query(sql).bind(operation).bind(checkpoint).execute(db).await.sql()?;
    Ok(())
}

/// The checkpoint that the sandbox was created or forked from.
pub(crate) async fn origin(db: &mut Connection, id: &SandboxId) -> Result<CheckpointId> {
    let finding = sqlx::query_scalar("SELECT origin_id FROM sandboxes WHERE id = $1").bind(id);
    finding.fetch_optional(db).await.sql()?.ok_or_else(|| missing(id))
}

pub(crate) async fn made_by(
    db: &mut Connection,
    operation: &OperationId,
) -> Result<Vec<SandboxId>> {
    let sql = "SELECT id FROM sandboxes WHERE operation_id = $1 ORDER BY id";
    sqlx::query_scalar(sql).bind(operation).fetch_all(db).await.sql()
}

/// The sandboxes that a create or a fork made before it failed.
pub(crate) async fn left_by_failure(db: &mut Connection) -> Result<Vec<SandboxId>> {
    let sql = "SELECT s.id FROM operations o JOIN sandboxes s ON s.operation_id = o.id
        WHERE o.state = 'failed' LIMIT 256";
    sqlx::query_scalar(sql).fetch_all(db).await.sql()
}

/// Matches the sandboxes that have a VM, or that reserve memory after their create or fork has
/// ended.
macro_rules! unsettled {
    () => {
        "(vm_id IS NOT NULL OR (reserved_mib > 0 AND operation_id NOT IN
            (SELECT id FROM operations WHERE state IN ('pending', 'running'))))"
    };
}

/// The sandboxes that a starting node must reconcile, with the ids of their VMs.
pub(crate) async fn unsettled(db: &mut Connection, node: &str) -> Result<Unsettled> {
    let sql = concat!("SELECT id, vm_id FROM sandboxes WHERE node = $1 AND ", unsettled!());
    let mut found: Unsettled = sqlx::query_as(sql).bind(node).fetch_all(&mut *db).await.sql()?;
    let sql = "SELECT id, saving FROM sandboxes WHERE node = $1 AND saving IS NOT NULL";
    for row in query(sql).bind(node).fetch_all(db).await.sql()? {
        found.push((row.id("id")?, Some(row.json::<Saving>("saving")?.vm)));
    }
    Ok(found)
}

/// Sandboxes that should be running, but whose node is lost or has evicted them.
pub(crate) async fn stranded(db: &mut Connection) -> Result<Vec<SandboxId>> {
    let sql = concat!(
        "SELECT id FROM (SELECT id FROM sandboxes WHERE displaced = 1 AND state = 'paused'
         UNION SELECT s.id FROM nodes n JOIN sandboxes s ON s.node = n.name
         WHERE n.membership = 'lost' AND reserved_mib > 0 AND ",
        unsettled!(),
        ") AS stranded ORDER BY RANDOM() LIMIT 64"
    );
    sqlx::query_scalar(sql).fetch_all(db).await.sql()
}

/// Whether one of the node's sandboxes is on its way to another.
pub(crate) async fn any_leaving(db: &mut Connection, node: &str) -> Result<bool> {
    let sql = "SELECT id FROM sandboxes WHERE displaced = 1 AND node = $1
        UNION SELECT id FROM sandboxes WHERE reserved_mib > 0 AND node = $1 AND state = 'pausing'";
    Ok(query(sql).bind(node).fetch_optional(db).await.sql()?.is_some())
}

pub(crate) async fn running_on(
    db: &mut Connection,
    node: &str,
    limit: i64,
) -> Result<Vec<SandboxRow>> {
    let sql = select!(
        "WHERE node = $1 AND reserved_mib > 0 AND state = 'running' ORDER BY RANDOM() LIMIT $2"
    );
    query(sql)
        .bind(node)
        .bind(limit)
        .fetch_all(db)
        .await
        .sql()?
        .iter()
        .map(SandboxRow::parse)
        .collect()
}

/// On one machine, whose name may have changed, every sandbox is that machine's.
pub(crate) async fn give_all_to(db: &mut Connection, node: &str) -> Result<()> {
    query("UPDATE sandboxes SET node = $1 WHERE node <> $1").bind(node).execute(db).await.sql()?;
    Ok(())
}

pub(crate) async fn past_retention(db: &mut Connection, now: i64) -> Result<Vec<SandboxId>> {
    let sql = "SELECT id FROM sandboxes WHERE state = 'paused' AND expires_at <= $1 LIMIT 256";
    sqlx::query_scalar(sql).bind(now).fetch_all(db).await.sql()
}

pub(crate) async fn count_by_state(db: &mut Connection) -> Result<Vec<(State, u64)>> {
    let rows = query("SELECT state, COUNT(*) AS count FROM sandboxes GROUP BY state")
        .fetch_all(db)
        .await
        .sql()?;
    rows.iter().map(|row| Ok((row.word("state")?, row.number("count")?))).collect()
}

/// The sandbox's automatic checkpoints (all, with `Purge::All`) become expendable, and are left for
/// pruning.
pub(crate) async fn remove(
    db: &mut Connection,
    id: &SandboxId,
    purge: Purge,
    actor: &Actor,
) -> Result<()> {
    let sandbox = match get(db, id).await {
        Err(error) if error.code == Code::SandboxNotFound => None,
        found => Some(found?),
    };
    lock(db, Lock::CheckpointsShared(sandbox.as_ref().map_or(HOST_PROJECT, |it| &it.project)))
        .await?;
    if let Some(sandbox) = &sandbox {
        let event = NewEvent::about(EventType::SandboxDeleted, sandbox);
        event.with("purge", purge == Purge::All).record(db, actor).await?;
    }
    history::remove(db, id).await?;
    query("DELETE FROM sandboxes WHERE id = $1").bind(id).execute(&mut *db).await.sql()?;
    checkpoints::release_of_sandbox(db, id, purge).await
}
