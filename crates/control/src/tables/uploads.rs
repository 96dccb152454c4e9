//! The `uploads` table: a cluster's build contexts and image archives, in the object store.

use sqlx::{query, query_as, query_scalar};
use warren_model::{ProjectId, Result};

use super::objects;
use crate::db::{Connection, Sql, now};

/// The upload's object key and size. Marks the upload as used.
pub(crate) async fn get_and_touch(
    db: &mut Connection,
    project: &ProjectId,
    id: &str,
) -> Result<Option<(String, i64)>> {
    let sql =
        "UPDATE uploads SET used_at = $3 WHERE project_id = $1 AND id = $2 RETURNING key, bytes";
    query_as(sql).bind(project).bind(id).bind(now()).fetch_optional(db).await.sql()
}

/// Replaces any upload with the same id.
pub(crate) async fn put(
    db: &mut Connection,
    project: &ProjectId,
    id: &str,
    key: &str,
    bytes: u64,
) -> Result<()> {
    remove(db, project, id).await?;
    objects::finish_upload(db, key).await?;
    let sql =
        "INSERT INTO uploads (project_id, id, key, bytes, used_at) VALUES ($1, $2, $3, $4, $5)";
    let putting = query(sql).bind(project).bind(id).bind(key).bind(bytes.cast_signed());
    putting.bind(now()).execute(db).await.sql().map(drop)
}

pub(crate) async fn sizes(db: &mut Connection, project: &ProjectId) -> Result<Vec<u64>> {
    let listing = query_scalar("SELECT bytes FROM uploads WHERE project_id = $1").bind(project);
    Ok(listing.fetch_all(db).await.sql()?.into_iter().map(i64::cast_unsigned).collect())
}

pub(crate) async fn remove(db: &mut Connection, project: &ProjectId, id: &str) -> Result<()> {
    let sql = "DELETE FROM uploads WHERE project_id = $1 AND id = $2 RETURNING key";
    let keys: Vec<String> =
        query_scalar(sql).bind(project).bind(id).fetch_all(&mut *db).await.sql()?;
    objects::queue_deletion(db, keys).await
}

pub(crate) async fn forget_before(db: &mut Connection, time: i64) -> Result<()> {
    let sql = "DELETE FROM uploads WHERE used_at < $1 RETURNING key";
    let keys: Vec<String> = query_scalar(sql).bind(time).fetch_all(&mut *db).await.sql()?;
    objects::queue_deletion(db, keys).await
}
