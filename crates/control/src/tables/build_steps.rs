//! The `build_steps` table: each project's cache of finished steps.

use sqlx::{query, query_as, query_scalar};
use warren_model::{ProjectId, Result};
use warren_node_api::NewCheckpoint;

use super::checkpoints;
use crate::db::{Connection, Sql, now};

/// The cache's limits for each project. The least recently used steps are evicted first.
const KEPT: i64 = 1000;
const KEPT_BYTES: i64 = 32 << 30;
const KEPT_MS: i64 = 14 * 24 * 3_600_000;

/// The step's checkpoint, and its size including its ancestors. Marks the step as used.
pub(crate) async fn get_and_touch(
    db: &mut Connection,
    project: &ProjectId,
    key: &str,
) -> Result<Option<(String, i64)>> {
    let sql = "UPDATE build_steps SET used_at = $3 WHERE project_id = $1 AND key = $2
               RETURNING checkpoint_id, total_bytes";
    query_as(sql).bind(project).bind(key).bind(now()).fetch_optional(db).await.sql()
}

/// Replaces any step with the same key.
pub(crate) async fn put(
    db: &mut Connection,
    project: &ProjectId,
    key: &str,
    checkpoint: &NewCheckpoint,
    total_bytes: u64,
) -> Result<()> {
    let sql = "DELETE FROM build_steps WHERE project_id = $1 AND key = $2 RETURNING checkpoint_id";
    let replaced = query_scalar(sql).bind(project).bind(key).fetch_all(&mut *db).await.sql()?;
    checkpoints::release_all(db, replaced).await?;
    checkpoints::insert_for_template(db, checkpoint, Some(project)).await?;
    query("INSERT INTO build_steps (project_id, key, checkpoint_id, total_bytes, used_at) VALUES ($1, $2, $3, $4, $5)")
        .bind(project)
        .bind(key)
        .bind(&checkpoint.id)
        .bind(total_bytes.cast_signed())
        .bind(now())
        .execute(&mut *db)
        .await
        .sql()?;
    trim(db).await
}

pub(crate) async fn trim(db: &mut Connection) -> Result<()> {
    trim_to(db, KEPT, KEPT_BYTES, now() - KEPT_MS).await
}

async fn trim_to(db: &mut Connection, count: i64, bytes: i64, oldest: i64) -> Result<()> {
    let sql = "DELETE FROM build_steps WHERE checkpoint_id IN (SELECT id FROM (
            SELECT c.id, s.used_at, ROW_NUMBER() OVER newer AS place, SUM(c.stored_bytes) OVER newer AS bytes
            FROM build_steps s JOIN checkpoints c ON c.id = s.checkpoint_id
            WINDOW newer AS (PARTITION BY s.project_id ORDER BY s.used_at DESC, c.id)
        ) AS ranked WHERE place > $1 OR bytes > $2 OR used_at < $3) RETURNING checkpoint_id";
    let surplus = query_scalar(sql).bind(count).bind(bytes).bind(oldest);
    let surplus = surplus.fetch_all(&mut *db).await.sql()?;
    checkpoints::release_all(db, surplus).await
}

pub(crate) async fn clear(db: &mut Connection, project: &ProjectId) -> Result<()> {
    let sql = "DELETE FROM build_steps WHERE project_id = $1 RETURNING checkpoint_id";
    let all = query_scalar(sql).bind(project).fetch_all(&mut *db).await.sql()?;
    checkpoints::release_all(db, all).await
}

#[cfg(test)]
mod tests {
    use warren_model::{Cause, Size};

    use super::*;
    use crate::db::Pools;

    #[tokio::test]
    async fn each_projects_cache_is_cut_by_count_bytes_and_age() {
        let folder = tempfile::tempdir().unwrap();
        let mut tx = Pools::open(&folder.path().join("db")).await.unwrap().write().await.unwrap();
        let sql = "INSERT INTO projects VALUES ('a', 'a', '{}', 0), ('b', 'b', '{}', 0)";
        query(sql).execute(&mut *tx).await.unwrap();
        for id in ["a1", "a2", "a3", "a4", "b2"] {
            let (cause, size) = (Cause::Template, Size::default());
            let new = NewCheckpoint {
                id: id.into(),
                name: None,
                note: None,
                next_step: None,
                cause,
                size,
                series: None,
                stored_bytes: 10,
                holder: None,
            };
            put(&mut tx, &id[..1].into(), &id[1..], &new, 0).await.unwrap();
        }
        query("UPDATE build_steps SET used_at = CAST(key AS BIGINT)")
            .execute(&mut *tx)
            .await
            .unwrap();
        for (count, bytes, oldest, left) in
            [(3, 99, 0, "a2 a3 a4 b2"), (9, 29, 0, "a3 a4 b2"), (9, 99, 4, "a4")]
        {
            trim_to(&mut tx, count, bytes, oldest).await.unwrap();
            crate::tables::pruning::prune(&mut tx, None).await.unwrap();
            let listing = query_scalar("SELECT id FROM checkpoints ORDER BY id");
            let ids: Vec<String> = listing.fetch_all(&mut *tx).await.unwrap();
            assert_eq!(ids.join(" "), left);
        }
    }
}
