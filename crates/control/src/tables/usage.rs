//! The `usage` table: a row for each sandbox and hour, and for each day once they are old.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use sqlx::query;
use warren_model::{ProjectId, Result, Usage, limits};
use warren_node_api::Used;

use super::labels;
use super::sandbox_row::SandboxRow;
use crate::db::{Columns, Connection, Sql, Statement, now};

const HOUR_MS: i64 = 3_600_000;
const DAY_MS: i64 = 24 * HOUR_MS;
/// Longer than a month's billing period, and than a year's.
const HOURS_KEPT_MS: i64 = 35 * DAY_MS;
const DAYS_KEPT_MS: i64 = 400 * DAY_MS;
const MOST_PERIODS: usize = 1000;

macro_rules! add_rows {
    ($rows:literal) => {
        concat!(
            "INSERT INTO usage (project_id, period_start, sandbox_id, running_ms, cpu_ms, memory_mib_ms,
                 storage_kib_s, egress_bytes) ",
            $rows,
            " ON CONFLICT (project_id, period_start, sandbox_id) DO UPDATE SET
                 running_ms = usage.running_ms + excluded.running_ms,
                 cpu_ms = usage.cpu_ms + excluded.cpu_ms,
                 memory_mib_ms = usage.memory_mib_ms + excluded.memory_mib_ms,
                 storage_kib_s = usage.storage_kib_s + excluded.storage_kib_s,
                 egress_bytes = usage.egress_bytes + excluded.egress_bytes"
        )
    };
}

fn floor(time: i64, unit: i64) -> i64 {
    time - time.rem_euclid(unit)
}

pub(crate) async fn add(db: &mut Connection, sandbox: &SandboxRow, used: Used) -> Result<()> {
    let running_ms = used.running.as_millis() as i64;
    query(add_rows!("VALUES ($1, $2, $3, $4, $5, $6, 0, $7)"))
        .bind(&sandbox.project)
        .bind(floor(now(), HOUR_MS))
        .bind(&sandbox.id)
        .bind(running_ms)
        .bind(used.cpu.as_millis() as i64)
        .bind(running_ms * i64::from(sandbox.record.state.size.memory_mib))
        .bind(used.egress_bytes.cast_signed())
        .execute(db)
        .await
        .sql()?;
    Ok(())
}

/// Charges every checkpoint to the sandbox that made it, for `elapsed`. Templates have none.
pub(crate) async fn add_storage(db: &mut Connection, elapsed: Duration) -> Result<()> {
    let sql = add_rows!(
        "SELECT project_id, $1, COALESCE(sandbox_id, ''), 0, 0, 0, SUM(stored_bytes) / 1024 * $2, 0 FROM checkpoints
         WHERE project_id IS NOT NULL GROUP BY project_id, sandbox_id"
    );
    query(sql)
        .bind(floor(now(), HOUR_MS))
        .bind(elapsed.as_secs().cast_signed())
        .execute(db)
        .await
        .sql()?;
    Ok(())
}

/// Rolls old hourly rows up into daily rows, and deletes old daily rows.
pub(crate) async fn condense(db: &mut Connection) -> Result<()> {
    let old = floor(now() - HOURS_KEPT_MS, DAY_MS);
    let into_days = add_rows!(
        "SELECT project_id, period_start - period_start % $2, sandbox_id, SUM(running_ms), SUM(cpu_ms),
             SUM(memory_mib_ms), SUM(storage_kib_s), SUM(egress_bytes)
         FROM usage WHERE period_start < $1 AND period_start % $2 <> 0 GROUP BY 1, 2, 3"
    );
    query(into_days).bind(old).bind(DAY_MS).execute(&mut *db).await.sql()?;
    let sql = "DELETE FROM usage WHERE period_start < $1 AND (period_start % $2 <> 0 OR period_start < $3)";
    query(sql).bind(old).bind(DAY_MS).bind(now() - DAYS_KEPT_MS).execute(db).await.sql()?;
    Ok(())
}

/// The length of each of several periods.
#[derive(Clone, Copy)]
pub enum UsageStep {
    Hour,
    Day,
}

/// A total for each `step`, in order, or else one for the whole time.
pub(crate) async fn totals(
    db: &mut Connection,
    project: &ProjectId,
    (from, to): (Timestamp, Timestamp),
    step: Option<UsageStep>,
    metadata: &BTreeMap<String, String>,
) -> Result<Vec<Usage>> {
    let unit = if matches!(step, Some(UsageStep::Day)) { DAY_MS } else { HOUR_MS };
    let (start, end) =
        (floor(from.as_millisecond(), unit), floor(to.as_millisecond() + unit - 1, unit));
    let (length, count) = step.map_or((end - start, 1), |_| (unit, (end - start) / unit));
    limits::check_total("from", count as usize, MOST_PERIODS, "periods until `to`")?;
    let mut sql = Statement::new("SELECT (period_start - ");
    sql.push_bind(start).push(") / ").push_bind(length.max(1)).push(
        " AS number, COUNT(DISTINCT NULLIF(sandbox_id, '')) AS sandboxes,
             CAST(SUM(running_ms) AS BIGINT) AS running_ms, CAST(SUM(cpu_ms) AS BIGINT) AS cpu_ms,
             CAST(SUM(memory_mib_ms) AS BIGINT) AS memory_mib_ms,
             CAST(SUM(storage_kib_s) AS BIGINT) AS storage_kib_s,
             CAST(SUM(egress_bytes) AS BIGINT) AS egress_bytes
         FROM usage WHERE period_start >= $1 AND period_start < ",
    );
    sql.push_bind(end).push(" AND project_id = ").push_bind(project);
    labels::require(&mut sql, "usage.sandbox_id", metadata)?;
    let mut rows = BTreeMap::new();
    for row in sql.push(" GROUP BY 1").build().fetch_all(db).await.sql()? {
        rows.insert(row.number::<i64>("number")?, row);
    }
    let total = |number: i64| {
        let sum = |column| rows.get(&number).map_or(Ok(0), |row| row.number::<u64>(column));
        Ok(Usage {
            from: Timestamp::from_millisecond(start + number * length).unwrap_or(from),
            to: Timestamp::from_millisecond(start + (number + 1) * length).unwrap_or(to),
            sandboxes: sum("sandboxes")?,
            running_seconds: sum("running_ms")? as f64 / 1000.0,
            cpu_seconds: sum("cpu_ms")? as f64 / 1000.0,
            memory_mib_seconds: sum("memory_mib_ms")? as f64 / 1000.0,
            storage_mib_seconds: sum("storage_kib_s")? as f64 / 1024.0,
            egress_bytes: sum("egress_bytes")?,
        })
    };
    (0..count).map(total).collect()
}
