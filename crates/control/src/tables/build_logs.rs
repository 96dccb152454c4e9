//! The `build_logs` table, by which any replica can show or cancel a build that another runs.

use sqlx::{query, query_scalar};
use warren_model::{OperationId, Result};

use crate::db::{Connection, Sql};

/// Stores the log, if one is given. True if the build has been cancelled.
pub(crate) async fn share(
    db: &mut Connection,
    operation: &OperationId,
    log: Option<String>,
) -> Result<bool> {
    let sql = "INSERT INTO build_logs (operation_id, log, cancelled) VALUES ($1, $2, 0)
        ON CONFLICT (operation_id) DO UPDATE SET log = COALESCE($2, build_logs.log) RETURNING cancelled";
    let cancelled: i64 = query_scalar(sql).bind(operation).bind(log).fetch_one(db).await.sql()?;
    Ok(cancelled != 0)
}

pub(crate) async fn get(db: &mut Connection, operation: &OperationId) -> Result<Option<String>> {
    let finding =
        query_scalar("SELECT log FROM build_logs WHERE operation_id = $1").bind(operation);
    Ok(finding.fetch_optional(db).await.sql()?.flatten())
}

pub(crate) async fn cancel(db: &mut Connection, operation: &OperationId) -> Result<()> {
    let sql = "INSERT INTO build_logs (operation_id, cancelled) VALUES ($1, 1)
        ON CONFLICT (operation_id) DO UPDATE SET cancelled = 1";
    query(sql).bind(operation).execute(db).await.sql().map(drop)
}
