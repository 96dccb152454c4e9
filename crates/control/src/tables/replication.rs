//! The replication columns of the `checkpoints` table: where each checkpoint's data is.

use std::collections::HashMap;

use jiff::Timestamp;
use sqlx::{query, query_scalar};
use warren_cluster::{ReplicationStatus, Unreplicated};
use warren_model::{CheckpointId, Result, SandboxId};

use super::{checkpoints, templates};
use crate::db::{Columns, Connection, Row, Sql, Statement};

pub(crate) struct Whereabouts {
    pub id: CheckpointId,
    /// The VMM, CPU and kernel that saved its memory. `None` if it has no memory.
    pub series: Option<String>,
    /// The node that has the only copy, until it is replicated.
    pub holder: Option<String>,
    pub is_template: bool,
    pub created_at: Timestamp,
}

fn parse(row: &Row) -> Result<Whereabouts> {
    Ok(Whereabouts {
        id: row.id("id")?,
        series: row.maybe_text("series")?,
        holder: row.maybe_text("holder")?,
        is_template: row.maybe_text("sandbox_id")?.is_none(),
        created_at: row.time("created_at")?,
    })
}

macro_rules! select {
    () => {
        "SELECT id, series, holder, sandbox_id, created_at FROM checkpoints "
    };
}

/// Ids that do not exist are left out.
pub(crate) async fn find(
    db: &mut Connection,
    ids: &[CheckpointId],
) -> Result<HashMap<CheckpointId, Whereabouts>> {
    let mut sql = Statement::new(concat!(select!(), "WHERE id IN "));
    let rows = sql.push_list(ids).build().fetch_all(db).await.sql()?;
    rows.iter().map(|row| parse(row).map(|found| (found.id.clone(), found))).collect()
}

pub(crate) async fn holder(db: &mut Connection, id: &CheckpointId) -> Result<Option<String>> {
    Ok(find(db, std::slice::from_ref(id)).await?.remove(id).and_then(|found| found.holder))
}

pub(crate) async fn replication_statuses(
    db: &mut Connection,
    ids: &[CheckpointId],
) -> Result<Vec<ReplicationStatus>> {
    let found = find(db, ids).await?;
    let replication_status = |id| match found.get(id) {
        None => ReplicationStatus::Deleted,
        Some(Whereabouts { holder: None, .. }) => ReplicationStatus::Replicated,
        Some(_) => ReplicationStatus::Unreplicated,
    };
    Ok(ids.iter().map(replication_status).collect())
}

/// Whether the node has the only copy of any checkpoint, saved yet or not.
pub(crate) async fn holds_any(db: &mut Connection, node: &str) -> Result<bool> {
    let sql = "SELECT id FROM checkpoints WHERE holder = $1 LIMIT 1";
    Ok(query(sql).bind(node).fetch_optional(db).await.sql()?.is_some())
}

/// The saved checkpoints that exist only on this node, oldest first.
pub(crate) async fn held_by(
    db: &mut Connection,
    node: &str,
    limit: i64,
) -> Result<Vec<Unreplicated>> {
    let sql = "SELECT id, sandbox_id, project_id FROM checkpoints WHERE holder = $1 AND saving = 0 ORDER BY created_at LIMIT $2";
    let rows = sqlx::query_as(sql).bind(node).bind(limit).fetch_all(db).await.sql()?;
    Ok(rows
        .into_iter()
        .map(|(checkpoint, sandbox, project)| Unreplicated { checkpoint, sandbox, project })
        .collect())
}

/// Marks a checkpoint as replicated. `series` fills in for memory saved before `warren import`.
pub(crate) async fn finish(db: &mut Connection, id: &CheckpointId, series: &str) -> Result<()> {
    let sql = "UPDATE checkpoints SET replicated = 1, holder = NULL,
        series = CASE has_memory WHEN 1 THEN COALESCE(series, $2) END WHERE id = $1";
    query(sql).bind(id).bind(series).execute(db).await.sql().map(drop)
}

/// The recovery point: the newest replicated checkpoint in the sandbox's current lineage, else the
/// one that it started from, else its template's. Never an ancestor of its origin, which may hold
/// data that was deleted before the fork was shared.
pub(crate) async fn recovery_point(
    db: &mut Connection,
    sandbox: &SandboxId,
) -> Result<Option<Whereabouts>> {
    let sql = concat!(
        "WITH RECURSIVE line (link) AS (SELECT checkpoint_id FROM sandboxes WHERE id = $1
            UNION SELECT p.id FROM line JOIN checkpoints c ON c.id = link JOIN checkpoints p ON p.id = c.parent_id
            WHERE c.holder IS NOT NULL AND p.sandbox_id = $1),
        choices (link, rank) AS (SELECT link, 1 FROM line
            UNION SELECT origin_id, 2 FROM sandboxes WHERE id = $1
            UNION SELECT v.checkpoint_id, 3 FROM sandboxes s
                JOIN template_names n ON n.name = s.template AND COALESCE(n.project_id, s.project_id) = s.project_id
                JOIN template_versions v ON v.id = n.version_id WHERE s.id = $1) ",
        select!(),
        "JOIN choices ON id = link WHERE holder IS NULL ORDER BY rank LIMIT 1"
    );
    query(sql).bind(sandbox).fetch_optional(db).await.sql()?.as_ref().map(parse).transpose()
}

/// Drops what only a lost node has and can be rebuilt: boots, build steps and built-in templates.
pub(crate) async fn forget_remakeable(db: &mut Connection, node: &str) -> Result<()> {
    for sql in [
        "DELETE FROM boots WHERE checkpoint_id IN (SELECT id FROM checkpoints WHERE holder = $1) RETURNING checkpoint_id",
        "DELETE FROM build_steps WHERE checkpoint_id IN (SELECT id FROM checkpoints WHERE holder = $1) RETURNING checkpoint_id",
    ] {
        let forgotten = query_scalar(sql).bind(node).fetch_all(&mut *db).await.sql()?;
        checkpoints::release_all(db, forgotten).await?;
    }
    let sql = "DELETE FROM template_names WHERE project_id IS NULL AND version_id IN
        (SELECT v.id FROM template_versions v JOIN checkpoints c ON c.id = v.checkpoint_id WHERE holder = $1)";
    query(sql).bind(node).execute(&mut *db).await.sql()?;
    templates::remove_nameless(db).await
}
