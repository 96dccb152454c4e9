//! The `boots` table: a template's disk, booted at one size with one VMM, kernel and agent.

use sqlx::{query, query_scalar};
use warren_model::{Result, Size};
use warren_node::NewCheckpoint;

use super::checkpoints;
use super::templates::Version;
use crate::db::{Connection, Sql, json, now};

/// Beyond this many sizes of one version, the one that was booted first is dropped.
const KEPT: i64 = 32;

pub(crate) async fn find(
    db: &mut Connection,
    version: &Version,
    size: Size,
    fingerprint: &str,
) -> Result<Option<String>> {
    let sql =
        "SELECT checkpoint_id FROM boots WHERE version_id = $1 AND size = $2 AND fingerprint = $3";
    query_scalar(sql)
        .bind(&version.id)
        .bind(json(&size)?)
        .bind(fingerprint)
        .fetch_optional(db)
        .await
        .sql()
}

/// If the version has gone meanwhile, the checkpoint is stored as expendable.
pub(crate) async fn insert(
    db: &mut Connection,
    version: &Version,
    checkpoint: &NewCheckpoint,
    fingerprint: &str,
) -> Result<()> {
    checkpoints::insert_for_template(db, checkpoint, version.project.as_deref()).await?;
    query("INSERT INTO boots (checkpoint_id, version_id, size, fingerprint, created_at) VALUES ($1, $2, $3, $4, $5)")
        .bind(&checkpoint.id)
        .bind(&version.id)
        .bind(json(&checkpoint.size)?)
        .bind(fingerprint)
        .bind(now())
        .execute(&mut *db)
        .await
        .sql()?;
    let sql = "DELETE FROM boots WHERE version_id = $1 AND checkpoint_id NOT IN (SELECT checkpoint_id FROM boots
        WHERE version_id = $1 AND fingerprint = $2 ORDER BY created_at DESC LIMIT $3) RETURNING checkpoint_id";
    let outdated = query_scalar(sql).bind(&version.id).bind(fingerprint).bind(KEPT);
    let outdated = outdated.fetch_all(&mut *db).await.sql()?;
    checkpoints::release_all(db, outdated).await?;
    remove_orphans(db).await
}

pub(super) async fn remove_orphans(db: &mut Connection) -> Result<()> {
    let sql = "DELETE FROM boots WHERE version_id NOT IN (SELECT id FROM template_versions) RETURNING checkpoint_id";
    let orphans = query_scalar(sql).fetch_all(&mut *db).await.sql()?;
    checkpoints::release_all(db, orphans).await
}
