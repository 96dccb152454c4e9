//! What counts against a project's storage quota: its checkpoints, its volumes' sizes, and what its
//! running sandboxes have written since their last checkpoint.
//!
//! A deleted checkpoint stays for as long as a sandbox runs on it. It then counts only for what
//! that sandbox's disk still has of it, so that deleting files and checkpoints always frees the
//! quota.
//!
//! Checkpoints are compressed and a running disk is not. So a running sandbox counts for at least
//! as much as its disk has grown.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use sqlx::{query, query_as, query_scalar};
use warren_model::{
    CheckpointId, Code, Error, IdKind, ProjectId, Quotas, Result, SandboxId, Size, VmId,
};
use warren_node_api::DiskUse;

use crate::db::{Columns, Connection, Lock, Sql, lock};

const HOLDERS_NAMED: usize = 3;
/// Pauses may take a project past its quota by this much, plus twice its sandboxes' memory.
const OVERDRAFT_BYTES: u64 = 1 << 30;
/// Of the disk that a sandbox started with, this much is taken to be a built-in template's.
const TEMPLATE_BYTES: i64 = 2 << 30;

/// Bytes used by each sandbox and volume, largest first. Templates and cached build steps have the empty name.
pub(crate) async fn usage_by_sandbox(
    db: &mut Connection,
    project: &ProjectId,
) -> Result<Vec<(String, i64)>> {
    let sql = "WITH running AS (SELECT d.*, s.checkpoint_id AS stands_on FROM live_disks d
            JOIN sandboxes s ON s.id = d.sandbox_id AND s.vm_id = d.vm_id WHERE s.project_id = $1)
        SELECT holder, CAST(SUM(bytes) AS BIGINT) FROM (
            SELECT COALESCE(sandbox_id, '') AS holder, stored_bytes AS bytes FROM checkpoints WHERE project_id = $1
            UNION ALL SELECT id, size_mib * 1048576 FROM volumes WHERE project_id = $1
            UNION ALL SELECT sandbox_id, written_bytes FROM running
            UNION ALL SELECT r.sandbox_id, r.kept_bytes - c.stored_bytes FROM running r
                JOIN checkpoints c ON c.id = r.stands_on AND c.id = r.checkpoint_id AND c.sandbox_id = r.sandbox_id
                WHERE c.hidden = 1 AND c.stored_bytes > r.kept_bytes
                AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE origin_id = c.id)
        ) AS parts GROUP BY holder";
    let stored = query_as(sql).bind(project).fetch_all(&mut *db).await.sql()?;
    let (mut holders, mut origins) = (HashMap::<String, i64>::from_iter(stored), HashSet::new());

    let sql = "SELECT s.id, s.origin_id, e.first_bytes, e.bytes FROM expanded_disks e
        JOIN sandboxes s ON s.id = e.sandbox_id WHERE s.project_id = $1 AND s.reserved_mib > 0";
    let running: Vec<(String, String, i64, i64)> =
        query_as(sql).bind(project).fetch_all(db).await.sql()?;
    for (sandbox, origin, first_bytes, bytes) in running {
        let held = holders.entry(sandbox).or_default();
        *held = (*held).max(bytes - first_bytes);
        // Copies share the disk that they started with.
        if origins.insert(origin) {
            *held += (first_bytes.min(bytes) - TEMPLATE_BYTES).max(0);
        }
    }
    let mut holders = Vec::from_iter(holders);
    holders.sort_by_key(|(_, bytes)| Reverse(*bytes));
    Ok(holders)
}

fn excess(holders: &[(String, i64)], quota_mib: u32) -> u64 {
    let used: i64 = holders.iter().map(|(_, bytes)| bytes).sum();
    used.max(0).cast_unsigned().saturating_sub(u64::from(quota_mib) << 20)
}

fn refusal(holders: &[(String, i64)], quota_mib: u32) -> Error {
    let mib = |bytes: i64| bytes.max(0).cast_unsigned().div_ceil(1 << 20);
    let name = |(holder, bytes): &(String, i64)| match holder.as_str() {
        "" => format!("templates and cached build steps ({} MiB)", mib(*bytes)),
        id if IdKind::Volume.matches(id) => format!("volume {id} ({} MiB)", mib(*bytes)),
        sandbox => format!("the disk and checkpoints of sandbox {sandbox} ({} MiB)", mib(*bytes)),
    };
    Code::QuotaExceeded.because(format!(
        "the project's quota is {quota_mib} MiB of storage, and it uses {}, most of it for {}; delete some, or have the quota raised",
        mib(holders.iter().map(|(_, bytes)| bytes).sum()),
        Vec::from_iter(holders.iter().take(HOLDERS_NAMED).map(name)).join(", "),
    ))
}

/// Fails if the project is over its quota. Call it before storing anything that may be refused.
pub(crate) async fn check(db: &mut Connection, project: &ProjectId, quotas: Quotas) -> Result<()> {
    let Some(quota_mib) = quotas.storage_mib else { return Ok(()) };
    lock(db, Lock::Project(project)).await?;
    let holders = usage_by_sandbox(db, project).await?;
    if excess(&holders, quota_mib) > 0 { Err(refusal(&holders, quota_mib)) } else { Ok(()) }
}

/// A sandbox must be able to resume over the quota, or its files could never be deleted. But each
/// resume and pause can store a little more, so the overdraft is limited.
pub(crate) async fn check_resume(
    db: &mut Connection,
    project: &ProjectId,
    quotas: Quotas,
) -> Result<()> {
    let Some(quota_mib) = quotas.storage_mib else { return Ok(()) };
    let holders = usage_by_sandbox(db, project).await?;
    let Some(mut beyond) = excess(&holders, quota_mib).checked_sub(OVERDRAFT_BYTES) else {
        return Ok(());
    };
    let sizes = query("SELECT size FROM sandboxes WHERE project_id = $1").bind(project);
    for row in sizes.fetch_all(db).await.sql()? {
        beyond = beyond.saturating_sub(2 * (u64::from(row.json::<Size>("size")?.memory_mib) << 20));
    }
    if beyond > 0 { Err(refusal(&holders, quota_mib)) } else { Ok(()) }
}

pub(crate) async fn excess_bytes(
    db: &mut Connection,
    project: &ProjectId,
    quotas: Quotas,
    unrecorded_bytes: u64,
) -> Result<u64> {
    let Some(quota_mib) = quotas.storage_mib else { return Ok(0) };
    let mut holders = usage_by_sandbox(db, project).await?;
    holders.push((String::new(), unrecorded_bytes.cast_signed()));
    Ok(excess(&holders, quota_mib))
}

pub(crate) async fn is_on_record(
    db: &mut Connection,
    sandbox: &SandboxId,
    vm: &VmId,
    used: &DiskUse,
) -> Result<bool> {
    let sql = "SELECT vm_id FROM live_disks JOIN expanded_disks USING (sandbox_id)
        WHERE sandbox_id = $1 AND checkpoint_id = $2 AND written_bytes = $3 AND kept_bytes = $4 AND bytes = $5";
    let finding = query_scalar(sql).bind(sandbox).bind(&used.checkpoint);
    let finding =
        finding.bind(used.written_bytes.cast_signed()).bind(used.kept_bytes.cast_signed());
    let finding = finding.bind(used.expanded_bytes.cast_signed());
    let found: Option<String> = finding.fetch_optional(db).await.sql()?;
    Ok(found.as_deref() == Some(vm))
}

pub(crate) async fn record(
    db: &mut Connection,
    sandbox: &SandboxId,
    vm: &VmId,
    used: &DiskUse,
) -> Result<()> {
    forget(db, sandbox).await?;
    let sql = "INSERT INTO live_disks (sandbox_id, vm_id, checkpoint_id, written_bytes, kept_bytes)
        VALUES ($1, $2, $3, $4, $5)";
    let adding = query(sql).bind(sandbox).bind(vm).bind(&used.checkpoint);
    let adding = adding.bind(used.written_bytes.cast_signed()).bind(used.kept_bytes.cast_signed());
    adding.execute(&mut *db).await.sql()?;
    let sql = "INSERT INTO expanded_disks (sandbox_id, first_bytes, bytes) VALUES ($1, $2, $3)
        ON CONFLICT (sandbox_id) DO UPDATE SET bytes = $3";
    let first_bytes = used.expanded_bytes.saturating_sub(used.written_bytes).cast_signed();
    let noting = query(sql).bind(sandbox).bind(first_bytes).bind(used.expanded_bytes.cast_signed());
    noting.execute(db).await.sql().map(drop)
}

async fn forget(db: &mut Connection, sandbox: &SandboxId) -> Result<()> {
    query("DELETE FROM live_disks WHERE sandbox_id = $1")
        .bind(sandbox)
        .execute(db)
        .await
        .sql()
        .map(drop)
}

/// What the sandbox had written before this checkpoint is now in it, and must not count twice.
pub(crate) async fn forget_before(
    db: &mut Connection,
    sandbox: &SandboxId,
    checkpoint: &CheckpointId,
) -> Result<()> {
    let sql = "DELETE FROM live_disks WHERE sandbox_id = $1 AND checkpoint_id <> $2";
    query(sql).bind(sandbox).bind(checkpoint).execute(db).await.sql().map(drop)
}
