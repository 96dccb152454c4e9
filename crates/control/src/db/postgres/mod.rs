//! Connecting to PostgreSQL, directly or through a pooler such as PgBouncer.

mod driver;
mod unused_types;

use anyhow::{Context, anyhow, ensure};
use sqlx::{Connection as _, Executor, Row as _};

pub(super) use self::driver::DRIVER;
use super::Connection;

/// Connects without a pool, which would hide the cause of a failure behind its own timeout.
pub(super) async fn check(url: &str) -> anyhow::Result<()> {
    let connect = async || {
        let connecting = Connection::connect(url).await;
        connecting.map_err(|error| anyhow!("cannot connect to the database: {error}"))
    };
    let (mut one, mut other) = (connect().await?, connect().await?);
    // A pooler in transaction mode gives two idle clients the same session, or one client several.
    // One client could then run another's prepared statement.
    let sessions = [session(&mut one).await?, session(&mut other).await?, session(&mut one).await?];
    ensure!(
        sessions[0] != sessions[1] && sessions[0] == sessions[2],
        "the database's pooler shares sessions between clients; set its pool_mode to session"
    );
    Ok(())
}

/// With no arguments the query is not prepared, so any pooler passes it.
async fn session(db: &mut Connection) -> anyhow::Result<i32> {
    let row = db.fetch_one("SELECT pg_backend_pid()").await;
    row.and_then(|row| row.try_get(0)).context("cannot query the database")
}
