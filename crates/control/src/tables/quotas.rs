//! Limits on projects and on the node. Checks run inside the transaction that takes the resource,
//! after its rows are written, so two requests cannot both take the last of it.

use sqlx::query_scalar;
use warren_model::{Code, ProjectId, ProjectUse, Quotas, Result, SandboxId};

use super::storage;
use crate::db::{Columns, Connection, Lock, Sql, lock};

/// Each checkpoint lengthens the chain that a launch has to read.
const EXPLICIT_CHECKPOINTS_PER_SANDBOX: i64 = 1000;

const SANDBOXES: &str = "SELECT COUNT(*) FROM sandboxes WHERE project_id = $1";
const MEMORY_MIB: &str = "SELECT CAST(COALESCE(SUM(reserved_mib), 0) AS BIGINT) FROM sandboxes WHERE reserved_mib > 0 AND project_id = $1";

pub(crate) async fn used_by(db: &mut Connection, project: &ProjectId) -> Result<ProjectUse> {
    let sandboxes: i64 = query_scalar(SANDBOXES).bind(project).fetch_one(&mut *db).await.sql()?;
    let memory: i64 = query_scalar(MEMORY_MIB).bind(project).fetch_one(&mut *db).await.sql()?;
    let stored: i64 = storage::usage_by_sandbox(db, project).await?.iter().map(|it| it.1).sum();
    Ok(ProjectUse {
        sandboxes: sandboxes.cast_unsigned(),
        memory_mib: memory.cast_unsigned(),
        storage_mib: stored.max(0).cast_unsigned().div_ceil(1 << 20),
    })
}

pub(crate) async fn of_project(db: &mut Connection, project: &ProjectId) -> Result<Quotas> {
    sqlx::query("SELECT quotas FROM projects WHERE id = $1")
        .bind(project)
        .fetch_one(db)
        .await
        .sql()?
        .json("quotas")
}

pub(crate) async fn check_sandboxes(
    db: &mut Connection,
    project: &ProjectId,
    quotas: Quotas,
) -> Result<()> {
    check(db, project, quotas.sandboxes, SANDBOXES, "sandboxes; delete some").await
}

pub(crate) async fn check_memory(
    db: &mut Connection,
    project: &ProjectId,
    quotas: Quotas,
) -> Result<()> {
    check(db, project, quotas.memory_mib, MEMORY_MIB, "MiB of memory; pause or delete a sandbox")
        .await
}

/// The caller holds [`Lock::Capacity`].
pub(crate) async fn check_capacity(
    db: &mut Connection,
    node: &str,
    capacity_mib: u64,
) -> Result<()> {
    if reserved_mib(db, node).await? > capacity_mib {
        return Err(Code::NoCapacity.because(format!(
            "this would take the host past its {capacity_mib} MiB for sandboxes; try again when some have paused or ended"
        )));
    }
    Ok(())
}

pub(crate) async fn reserved_mib(db: &mut Connection, node: &str) -> Result<u64> {
    let sql = "SELECT CAST(COALESCE(SUM(reserved_mib), 0) AS BIGINT) FROM sandboxes WHERE reserved_mib > 0 AND node = $1";
    query_scalar(sql).bind(node).fetch_one(db).await.sql().map(i64::cast_unsigned)
}

pub(crate) async fn check_room_for_checkpoint(
    db: &mut Connection,
    sandbox: &SandboxId,
) -> Result<()> {
    let sql = "SELECT COUNT(*) FROM checkpoints WHERE sandbox_id = $1 AND cause = 'request' AND hidden = 0";
    let count: i64 = query_scalar(sql).bind(sandbox).fetch_one(db).await.sql()?;
    if count >= EXPLICIT_CHECKPOINTS_PER_SANDBOX {
        return Err(Code::QuotaExceeded.because(format!(
            "the sandbox has {count} explicit checkpoints, which is the limit; delete some"
        )));
    }
    Ok(())
}

async fn check(
    db: &mut Connection,
    project: &ProjectId,
    quota: Option<u32>,
    sql: &'static str,
    what: &str,
) -> Result<()> {
    let Some(quota) = quota else { return Ok(()) };
    lock(db, Lock::Project(project)).await?;
    let used: i64 = query_scalar(sql).bind(project).fetch_one(db).await.sql()?;
    if used > quota.into() {
        return Err(Code::QuotaExceeded
            .because(format!("the project's quota is {quota} {what}, or have the quota raised")));
    }
    Ok(())
}
