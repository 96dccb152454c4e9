//! The `replicas` table: the control replicas that are taken to be alive.

use std::collections::HashSet;

use sqlx::query;
use warren_model::Result;

use crate::db::{Connection, Sql};

pub(crate) async fn beat(db: &mut Connection, id: &str) -> Result<()> {
    let sql = "INSERT INTO replicas (id, beats) VALUES ($1, 0)
        ON CONFLICT (id) DO UPDATE SET beats = replicas.beats + 1";
    query(sql).bind(id).execute(db).await.sql().map(drop)
}

/// Every replica with its heartbeat count, in order of id.
pub(crate) async fn all(db: &mut Connection) -> Result<Vec<(String, i64)>> {
    sqlx::query_as("SELECT id, beats FROM replicas ORDER BY id").fetch_all(db).await.sql()
}

pub(crate) async fn remove(db: &mut Connection, id: &str) -> Result<()> {
    query("DELETE FROM replicas WHERE id = $1").bind(id).execute(db).await.sql().map(drop)
}

/// Always includes `own`, since a single machine has no row here.
pub(crate) async fn living(db: &mut Connection, own: &str) -> Result<HashSet<String>> {
    Ok(all(db).await?.into_iter().map(|(id, _)| id).chain([own.to_owned()]).collect())
}
