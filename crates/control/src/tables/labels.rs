//! The `labels` table: sandboxes' metadata, one row a pair, for filtering sandboxes and usage.

use std::collections::BTreeMap;

use sqlx::query;
use warren_model::{Result, SandboxId, limits};

use crate::db::{Connection, Sql, Statement};

type Metadata = BTreeMap<String, String>;

pub(super) async fn add(
    db: &mut Connection,
    sandbox: &SandboxId,
    metadata: &Metadata,
) -> Result<()> {
    if !metadata.is_empty() {
        let mut sql = Statement::new("INSERT INTO labels (sandbox_id, key, value) VALUES ");
        for (index, (key, value)) in metadata.iter().enumerate() {
            sql.push(if index == 0 { "(" } else { ", (" }).push_bind(sandbox);
            sql.push(", ").push_bind(key).push(", ").push_bind(value).push(")");
        }
        sql.build().execute(db).await.sql()?;
    }
    Ok(())
}

pub(super) async fn replace(
    db: &mut Connection,
    sandbox: &SandboxId,
    metadata: &Metadata,
) -> Result<()> {
    query("DELETE FROM labels WHERE sandbox_id = $1")
        .bind(sandbox)
        .execute(&mut *db)
        .await
        .sql()?;
    add(db, sandbox, metadata).await
}

pub(crate) async fn of(db: &mut Connection, sandbox: &SandboxId) -> Result<Metadata> {
    let listing =
        sqlx::query_as("SELECT key, value FROM labels WHERE sandbox_id = $1").bind(sandbox);
    Ok(listing.fetch_all(db).await.sql()?.into_iter().collect())
}

/// Narrows a `WHERE` clause to the sandboxes, named by `column`, that have all of `metadata`.
pub(super) fn require(
    sql: &mut Statement,
    column: &'static str,
    metadata: &Metadata,
) -> Result<()> {
    limits::check_metadata(metadata)?;
    for (key, value) in metadata {
        sql.push(" AND EXISTS (SELECT 1 FROM labels WHERE labels.sandbox_id = ").push(column);
        sql.push(" AND key = ").push_bind(key).push(" AND value = ").push_bind(value).push(")");
    }
    Ok(())
}

pub(crate) async fn forget_unused(db: &mut Connection) -> Result<()> {
    query(
        "DELETE FROM labels WHERE NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = labels.sandbox_id)
             AND NOT EXISTS (SELECT 1 FROM usage WHERE usage.sandbox_id = labels.sandbox_id)",
    )
    .execute(db)
    .await
    .sql()?;
    Ok(())
}
