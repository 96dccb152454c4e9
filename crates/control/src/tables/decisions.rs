//! The `decisions` table: each sandbox's network log.

use sqlx::{query, query_scalar};
use warren_gateway::limits::DECISIONS;
use warren_model::{Decision, NetworkLog, Result, SandboxId};

use crate::db::{Columns, Connection, Row, Sql, Statement, json};

pub(crate) async fn last_seq(db: &mut Connection, sandbox: &SandboxId) -> Result<u64> {
    let sql = "SELECT COALESCE(MAX(seq), 0) FROM decisions WHERE sandbox_id = $1";
    query_scalar(sql).bind(sandbox).fetch_one(db).await.sql().map(i64::cast_unsigned)
}

/// Numbers the decisions, leaving a gap for those that were dropped, and returns the last number.
pub(crate) async fn append(
    db: &mut Connection,
    sandbox: &SandboxId,
    dropped: u64,
    decisions: &[Decision],
) -> Result<u64> {
    let mut seq = last_seq(db, sandbox).await?;
    if decisions.is_empty() {
        return Ok(seq);
    }
    seq += dropped.min(u32::MAX.into());
    let mut sql = Statement::new("INSERT INTO decisions (sandbox_id, seq, decision) VALUES ");
    for (index, decision) in decisions.iter().enumerate() {
        seq += 1;
        sql.push(if index == 0 { "(" } else { ", (" }).push_bind(sandbox).push(", ");
        sql.push_bind(seq.cast_signed()).push(", ").push_bind(json(decision)?).push(")");
    }
    sql.build().execute(&mut *db).await.sql()?;
    let trimming = query("DELETE FROM decisions WHERE sandbox_id = $1 AND seq <= $2").bind(sandbox);
    trimming.bind(seq.cast_signed() - DECISIONS as i64).execute(db).await.sql().map(|_| seq)
}

pub(crate) async fn list(
    db: &mut Connection,
    sandbox: &SandboxId,
    after: u64,
    limit: u32,
) -> Result<NetworkLog> {
    let sql = "SELECT * FROM decisions WHERE sandbox_id = $1 AND seq > $2 ORDER BY seq LIMIT $3";
    let reading = query(sql).bind(sandbox).bind(after.cast_signed()).bind(i64::from(limit));
    let parse = |row: &Row| Ok(Decision { seq: row.number("seq")?, ..row.json("decision")? });
    let items: Vec<_> =
        reading.fetch_all(db).await.sql()?.iter().map(parse).collect::<Result<_>>()?;
    let next = items.last().map_or(after, |decision| decision.seq);
    Ok(NetworkLog {
        missed: next - after - items.len() as u64,
        next_cursor: next.to_string(),
        items,
    })
}
