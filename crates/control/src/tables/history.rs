//! The `history` table: which steps a sandbox has, in what order, and which are undone.
//!
//! Steps form a tree through their parents, as commits do. A checkpoint names its last step, so
//! going back to one, in whatever way, leaves exactly that step and its ancestors not undone.

use std::collections::HashSet;

use sqlx::{query, query_as, query_scalar};
use warren_model::limits::HISTORY_STEPS;
use warren_model::{CheckpointId, OperationId, Result, SandboxId, StepId};

use crate::db::{Connection, Sql, now};

/// The newest steps that change something keep their checkpoints. One more, since the newest may
/// still turn out to change nothing.
const KEPT_CHANGES: i64 = 100 + 1;
/// A fork or a promotion brings along at most this many steps.
const INHERITED_STEPS: i64 = 1000;
const TRIM_INTERVAL: u64 = 100;

pub(crate) async fn last_n(db: &mut Connection, sandbox: &SandboxId) -> Result<u64> {
    let sql = "SELECT COALESCE(MAX(n), 0) FROM history WHERE sandbox_id = $1";
    query_scalar(sql).bind(sandbox).fetch_one(db).await.sql().map(i64::cast_unsigned)
}

/// The newest step that is not undone, among those before `next_step` if that is given.
pub(crate) async fn head(
    db: &mut Connection,
    sandbox: &SandboxId,
    next_step: Option<u64>,
) -> Result<Option<StepId>> {
    let sql = "SELECT step_id FROM history WHERE sandbox_id = $1 AND n < $2 AND undone_in IS NULL
        ORDER BY n DESC LIMIT 1";
    let below = next_step.map_or(i64::MAX, u64::cast_signed);
    query_scalar(sql).bind(sandbox).bind(below).fetch_optional(db).await.sql()
}

pub(super) async fn append(
    db: &mut Connection,
    sandbox: &SandboxId,
    n: u64,
    step: &StepId,
    undone_in: Option<u32>,
) -> Result<()> {
    let sql = "INSERT INTO history (sandbox_id, n, step_id, undone_in, kept) VALUES ($1, $2, $3, NULLIF($4, 0), 1)";
    let adding = query(sql).bind(sandbox).bind(n.cast_signed()).bind(step);
    adding.bind(i64::from(undone_in.unwrap_or(0))).execute(&mut *db).await.sql()?;
    match n.checked_sub(HISTORY_STEPS.into()) {
        Some(oldest) if n.is_multiple_of(TRIM_INTERVAL) => {
            forget_through(db, sandbox, oldest.cast_signed()).await
        }
        _ => Ok(()),
    }
}

/// Marks what a sandbox lacks, and has again, now that it has gone to this checkpoint.
pub(super) async fn go_to(
    db: &mut Connection,
    sandbox: &SandboxId,
    checkpoint: &CheckpointId,
    generation: u32,
) -> Result<()> {
    // From the checkpoint's last step back to the first that is not undone.
    let sql = "WITH RECURSIVE line (id, depth) AS (
            SELECT last_step_id, 0 FROM checkpoints WHERE id = $2
            UNION ALL SELECT s.parent_id, l.depth + 1 FROM line l JOIN steps s ON s.id = l.id
            WHERE NOT EXISTS (SELECT 1 FROM history WHERE step_id = l.id AND sandbox_id = $1 AND undone_in IS NULL))
        SELECT s.id, COALESCE(h.n, 0), COALESCE(h.undone_in, 0) FROM line l JOIN steps s ON s.id = l.id
        LEFT JOIN history h ON h.step_id = s.id AND h.sandbox_id = $1 ORDER BY l.depth";
    let line: Vec<(StepId, i64, i64)> =
        query_as(sql).bind(sandbox).bind(checkpoint).fetch_all(&mut *db).await.sql()?;

    let common = line.last().filter(|(_, _, undone_in)| *undone_in == 0).map_or(0, |step| step.1);
    let sql =
        "UPDATE history SET undone_in = $3 WHERE sandbox_id = $1 AND n > $2 AND undone_in IS NULL";
    query(sql)
        .bind(sandbox)
        .bind(common)
        .bind(i64::from(generation))
        .execute(&mut *db)
        .await
        .sql()?;
    for (_, n, _) in line.iter().filter(|(_, _, undone_in)| *undone_in > 0) {
        let sql = "UPDATE history SET undone_in = NULL WHERE sandbox_id = $1 AND n = $2";
        query(sql).bind(sandbox).bind(n).execute(&mut *db).await.sql()?;
    }

    // A job that ran when the memory was saved runs again, so the node must wait for its end again.
    let sql = "UPDATE steps SET ended_at = NULL, is_change = 1 WHERE sandbox_id = $1
        AND id IN (SELECT step_id FROM history WHERE sandbox_id = $1 AND undone_in IS NULL)
        AND COALESCE(after_id, '') <> $2
        AND ended_at > (SELECT created_at FROM checkpoints WHERE id = $2 AND has_memory = 1)";
    query(sql).bind(sandbox).bind(checkpoint).execute(&mut *db).await.sql()?;

    let missing = line.iter().take_while(|(_, n, _)| *n == 0).take(INHERITED_STEPS as usize);
    let missing = Vec::from_iter(missing);
    if !missing.is_empty() && is_promotion(db, checkpoint).await? {
        let first_n = last_n(db, sandbox).await? + 1;
        for (n, (step, ..)) in (first_n..).zip(missing.into_iter().rev()) {
            append(db, sandbox, n, step, None).await?;
        }
    }
    Ok(())
}

async fn is_promotion(db: &mut Connection, checkpoint: &CheckpointId) -> Result<bool> {
    let sql = "SELECT id FROM checkpoints WHERE id = $1 AND cause = 'promote'";
    Ok(query(sql).bind(checkpoint).fetch_optional(db).await.sql()?.is_some())
}

/// Begins the histories of a fork's copies with the steps that led to the checkpoint of their origin.
pub(crate) async fn inherit(
    db: &mut Connection,
    parent: &SandboxId,
    fork: &OperationId,
    origin: &CheckpointId,
) -> Result<()> {
    let sql = "WITH RECURSIVE line (id, depth) AS (
            SELECT last_step_id, 1 FROM checkpoints WHERE id = $3
            UNION ALL SELECT s.parent_id, l.depth + 1 FROM line l JOIN steps s ON s.id = l.id WHERE l.depth < $4)
        INSERT INTO history (sandbox_id, n, step_id, kept)
        SELECT c.id, h.n, h.step_id, h.kept FROM line l
        JOIN history h ON h.step_id = l.id AND h.sandbox_id = $1 JOIN sandboxes c ON c.operation_id = $2";
    let copying = query(sql).bind(parent).bind(fork).bind(origin).bind(INHERITED_STEPS);
    copying.execute(db).await.sql().map(drop)
}

/// The checkpoints that the sandbox's newest changes can be undone to, or compared by.
pub(super) async fn kept_checkpoints(
    db: &mut Connection,
    sandbox: &SandboxId,
) -> Result<HashSet<CheckpointId>> {
    let sql = "SELECT h.n, COALESCE(s.before_id, ''), COALESCE(s.after_id, '') FROM history h
        JOIN steps s ON s.id = h.step_id WHERE h.sandbox_id = $1 AND s.is_change = 1 ORDER BY h.n DESC LIMIT $2";
    let changes: Vec<(i64, CheckpointId, CheckpointId)> =
        query_as(sql).bind(sandbox).bind(KEPT_CHANGES).fetch_all(&mut *db).await.sql()?;
    if let Some((oldest, ..)) = changes.get(KEPT_CHANGES as usize - 1) {
        let sql = "UPDATE history SET kept = 0 WHERE sandbox_id = $1 AND n < $2 AND kept = 1";
        query(sql).bind(sandbox).bind(oldest).execute(db).await.sql()?;
    }
    Ok(changes.into_iter().flat_map(|(_, before, after)| [before, after]).collect())
}

/// For a sandbox that is being deleted. Its forks keep the steps that they have.
pub(super) async fn remove(db: &mut Connection, sandbox: &SandboxId) -> Result<()> {
    forget_through(db, sandbox, i64::MAX).await?;
    let sql = "UPDATE steps SET ended_at = $2 WHERE sandbox_id = $1 AND ended_at IS NULL";
    query(sql).bind(sandbox).bind(now()).execute(db).await.sql().map(drop)
}

async fn forget_through(db: &mut Connection, sandbox: &SandboxId, n: i64) -> Result<()> {
    for sql in [
        "DELETE FROM steps WHERE id IN (SELECT step_id FROM history WHERE sandbox_id = $1 AND n <= $2)
            AND NOT EXISTS (SELECT 1 FROM history WHERE step_id = steps.id AND sandbox_id <> $1)",
        "DELETE FROM history WHERE sandbox_id = $1 AND n <= $2",
    ] {
        query(sql).bind(sandbox).bind(n).execute(&mut *db).await.sql()?;
    }
    Ok(())
}

/// Two sandboxes that were deleted at once may each have left a step to the other.
pub(crate) async fn forget_unused(db: &mut Connection) -> Result<()> {
    let sql = "DELETE FROM steps WHERE NOT EXISTS (SELECT 1 FROM history WHERE step_id = steps.id)";
    query(sql).execute(db).await.sql().map(drop)
}
