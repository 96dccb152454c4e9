//! The `objects` and `loose_objects` tables. Every key in the object store is in one of them, or in
//! `uploads`, from before it is written until after it is deleted.

use std::collections::HashMap;

use sqlx::{query, query_scalar};
use warren_cluster::{Bucket, Object};
use warren_model::{Code, IdKind, ProjectId, Result};
use warren_store::{LayerUse, checkpoint_of};

use super::checkpoints;
use crate::db::{Columns, Connection, Sql, Statement, now};

/// An upload that has not been finished in this time never will be.
const ARRIVAL_MS: i64 = 24 * 3_600_000;

pub(crate) struct Catalogued {
    pub object: Object,
    pub dead: bool,
}

/// These objects and all that they need, by name.
pub(crate) async fn chains(
    db: &mut Connection,
    names: &[String],
) -> Result<HashMap<String, Catalogued>> {
    let mut sql = Statement::new("WITH RECURSIVE chain AS (SELECT * FROM objects WHERE name IN ");
    sql.push_list(names);
    sql.push(
        " UNION SELECT o.* FROM objects o JOIN chain c ON o.name IN (c.parent, c.disk)) SELECT * FROM chain",
    );
    let parse = |row: &crate::db::Row| {
        let (name, parent) = (row.text("name")?, row.maybe_text("parent")?);
        let object = Object {
            name: name.clone(),
            parent,
            disk: row.maybe_text("disk")?,
            key: row.text("key")?,
            bytes: row.number("bytes")?,
        };
        Ok((name, Catalogued { object, dead: row.flag("dead")? }))
    };
    sql.build().fetch_all(db).await.sql()?.iter().map(parse).collect()
}

/// The objects that the project's checkpoints need.
pub(crate) async fn of_project(db: &mut Connection, project: &ProjectId) -> Result<Vec<LayerUse>> {
    let sql = "WITH RECURSIVE chain AS (
            SELECT o.* FROM objects o JOIN checkpoints c ON c.id = o.checkpoint_id WHERE c.project_id = $1
            UNION SELECT o.* FROM objects o JOIN chain c ON o.name IN (c.parent, c.disk))
        SELECT * FROM chain";
    let parse = |row: &crate::db::Row| {
        let beneath =
            row.maybe_text("parent")?.into_iter().chain(row.maybe_text("disk")?).collect();
        let (name, bytes) = (row.text("name")?, row.number("bytes")?);
        Ok(LayerUse { name, beneath, bytes, is_live: !row.flag("dead")? })
    };
    query(sql).bind(project).fetch_all(db).await.sql()?.iter().map(parse).collect()
}

/// Allocates a key to upload to. It is garbage-collected unless the upload finishes.
pub(crate) async fn allocate_key(db: &mut Connection) -> Result<String> {
    let (key, sql) =
        (Bucket::new_key(), "INSERT INTO loose_objects (key, arriving, since) VALUES ($1, 1, $2)");
    query(sql).bind(&key).bind(now()).execute(db).await.sql().map(|_| key)
}

/// Marks an upload as finished, in the transaction that stores a reference to its key.
pub(super) async fn finish_upload(db: &mut Connection, key: &str) -> Result<()> {
    let sql = "DELETE FROM loose_objects WHERE key = $1 AND arriving = 1 AND since > $2";
    match query(sql).bind(key).bind(now() - ARRIVAL_MS / 2).execute(db).await.sql()?.rows_affected()
    {
        0 => Err(Code::Interrupted.because("the upload took too long, or was finished already")),
        _ => Ok(()),
    }
}

pub(super) async fn queue_deletion(
    db: &mut Connection,
    keys: impl IntoIterator<Item = String>,
) -> Result<()> {
    for key in Vec::from_iter(keys) {
        let sql = "INSERT INTO loose_objects (key, arriving, since) VALUES ($1, 0, $2)";
        query(sql).bind(key).bind(now()).execute(&mut *db).await.sql()?;
    }
    Ok(())
}

/// Replaces any object with the same name. Those that it needs must exist already.
pub(crate) async fn put(db: &mut Connection, object: &Object) -> Result<()> {
    finish_upload(db, &object.key).await?;
    let finding = query_scalar("SELECT key FROM objects WHERE name = $1").bind(&object.name);
    let replaced: Option<String> = finding.fetch_optional(&mut *db).await.sql()?;
    queue_deletion(db, replaced).await?;
    // A kernel's modules have no row and no ordinary id, and are kept for good.
    let checkpoint = checkpoint_of(&object.name);
    let dead = IdKind::Checkpoint.matches(checkpoint)
        && !checkpoints::exists(db, &checkpoint.into()).await?;
    let sql = "INSERT INTO objects (name, parent, checkpoint_id, key, bytes, dead, disk) VALUES ($1, $2, $3, $4, $5, $6, $7)
        ON CONFLICT (name) DO UPDATE SET parent = $2, key = $4, bytes = $5, dead = $6, disk = $7";
    let putting =
        query(sql).bind(&object.name).bind(&object.parent).bind(checkpoint).bind(&object.key);
    putting
        .bind(object.bytes.cast_signed())
        .bind(i64::from(dead))
        .bind(&object.disk)
        .execute(db)
        .await
        .sql()
        .map(drop)
}

/// Marks the checkpoint's objects as live, and returns how many there are.
pub(crate) async fn mark_live(db: &mut Connection, checkpoint: &str) -> Result<u64> {
    let sql = "UPDATE objects SET dead = 0 WHERE checkpoint_id = $1";
    Ok(query(sql).bind(checkpoint).execute(db).await.sql()?.rows_affected())
}

pub(super) async fn release(db: &mut Connection, checkpoint: &str) -> Result<()> {
    let sql = "UPDATE objects SET dead = 1 WHERE checkpoint_id = $1";
    query(sql).bind(checkpoint).execute(db).await.sql().map(drop)
}

/// A batch of dead objects that no other needs.
pub(crate) async fn unneeded(db: &mut Connection) -> Result<Vec<String>> {
    let sql = "SELECT name FROM objects o WHERE dead = 1
        AND NOT EXISTS (SELECT 1 FROM objects WHERE parent = o.name)
        AND NOT EXISTS (SELECT 1 FROM objects WHERE disk = o.name) LIMIT 256";
    query_scalar(sql).fetch_all(db).await.sql()
}

/// Queues these objects for deletion, except any that are live again or are needed by now.
pub(crate) async fn remove(db: &mut Connection, names: &[String]) -> Result<()> {
    let mut sql = Statement::new("DELETE FROM objects AS o WHERE dead = 1 AND name IN ");
    sql.push_list(names)
        .push(" AND NOT EXISTS (SELECT 1 FROM objects WHERE parent = o.name)")
        .push(" AND NOT EXISTS (SELECT 1 FROM objects WHERE disk = o.name) RETURNING key");
    let rows = sql.build().fetch_all(&mut *db).await.sql()?;
    queue_deletion(db, rows.iter().map(|row| row.text("key")).collect::<Result<Vec<_>>>()?).await
}

/// A batch of keys to delete: those released before `time`, and abandoned uploads.
pub(crate) async fn loose_before(db: &mut Connection, time: i64) -> Result<Vec<String>> {
    let sql = "SELECT key FROM loose_objects WHERE (arriving = 0 AND since < $1) OR (arriving = 1 AND since < $2) LIMIT 256";
    query_scalar(sql).bind(time).bind(now() - ARRIVAL_MS).fetch_all(db).await.sql()
}

pub(crate) async fn deleted(db: &mut Connection, key: &str) -> Result<()> {
    query("DELETE FROM loose_objects WHERE key = $1").bind(key).execute(db).await.sql().map(drop)
}
