//! The `nodes` table.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::query;
use warren_cluster::Credentials;
use warren_model::{EventType, Result, word};
use warren_node_api::Report;

use super::events::NewEvent;
use crate::db::{Columns, Connection, Row, Sql, json, now};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Membership {
    Joined,
    /// The node is shutting down, and takes no new sandboxes.
    Leaving,
    /// Its lease has expired. Until it rejoins, its writes are rejected and its sandboxes may be
    /// moved.
    Lost,
}

#[derive(Clone)]
pub(crate) struct NodeRow {
    pub credentials: Credentials,
    pub address: String,
    pub report: Report,
    pub membership: Membership,
    pub cordoned: bool,
    pub lease: Duration,
    pub beats: i64,
}

impl NodeRow {
    fn parse(row: &Row) -> Result<Self> {
        Ok(Self {
            credentials: Credentials { node: row.text("name")?, pass: row.text("pass")? },
            address: row.text("address")?,
            report: row.json("report")?,
            membership: row.word("membership")?,
            cordoned: row.flag("cordoned")?,
            lease: Duration::from_millis(row.number("lease_ms")?),
            beats: row.number("beats")?,
        })
    }

    pub(crate) fn name(&self) -> &str {
        &self.credentials.node
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.membership == Membership::Lost
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.membership == Membership::Leaving
    }

    pub(crate) fn takes_sandboxes(&self) -> bool {
        self.membership == Membership::Joined && !self.cordoned
    }
}

pub(crate) fn event(kind: EventType, node: &str) -> NewEvent<'static> {
    NewEvent::new(kind, None).with("node", node)
}

pub(crate) async fn get(db: &mut Connection, name: &str) -> Result<Option<NodeRow>> {
    let finding = query("SELECT * FROM nodes WHERE name = $1").bind(name);
    finding.fetch_optional(db).await.sql()?.as_ref().map(NodeRow::parse).transpose()
}

/// Every node, with the memory that its sandboxes have reserved.
pub(crate) async fn all(db: &mut Connection) -> Result<Vec<(NodeRow, u64)>> {
    let sql = "SELECT n.*, (SELECT CAST(COALESCE(SUM(reserved_mib), 0) AS BIGINT) FROM sandboxes
        WHERE node = n.name AND reserved_mib > 0) AS reserved FROM nodes n";
    let rows = query(sql).fetch_all(db).await.sql()?;
    rows.iter().map(|row| Ok((NodeRow::parse(row)?, row.number("reserved")?))).collect()
}

/// A node that rejoins stays cordoned if it was.
pub(crate) async fn join(
    db: &mut Connection,
    credentials: &Credentials,
    address: &str,
    lease: Duration,
    report: &Report,
) -> Result<()> {
    let sql = "INSERT INTO nodes (name, pass, address, report, lease_ms, seen_at, membership, cordoned, beats)
        VALUES ($1, $2, $3, $4, $5, $6, 'joined', 0, 0) ON CONFLICT (name) DO UPDATE
        SET address = $3, report = $4, lease_ms = $5, seen_at = $6, membership = 'joined', beats = nodes.beats + 1";
    let joining = query(sql).bind(&credentials.node).bind(&credentials.pass).bind(address);
    let joining = joining.bind(json(report)?).bind(lease.as_millis() as i64).bind(now());
    joining.execute(db).await.sql().map(drop)
}

/// Records a heartbeat. False if the node is lost. A late heartbeat cannot undo `Leaving`.
pub(crate) async fn beat(
    db: &mut Connection,
    name: &str,
    report: &Report,
    leaving: bool,
) -> Result<bool> {
    let sql = "UPDATE nodes SET beats = beats + 1, report = $2, seen_at = $3,
        membership = COALESCE($4, membership) WHERE name = $1 AND membership <> 'lost'";
    let beating = query(sql).bind(name).bind(json(report)?).bind(now());
    let beating = beating.bind(leaving.then(|| word(&Membership::Leaving)));
    Ok(beating.execute(db).await.sql()?.rows_affected() > 0)
}

/// Marks the node lost. False if it has sent a heartbeat since its row was read.
pub(crate) async fn lose(db: &mut Connection, node: &NodeRow) -> Result<bool> {
    let sql = "UPDATE nodes SET membership = 'lost' WHERE name = $1 AND beats = $2 AND membership <> 'lost'";
    Ok(query(sql).bind(node.name()).bind(node.beats).execute(db).await.sql()?.rows_affected() > 0)
}

/// False if that changes nothing.
pub(crate) async fn cordon(db: &mut Connection, name: &str, cordoned: bool) -> Result<bool> {
    let sql = "UPDATE nodes SET cordoned = $2 WHERE name = $1 AND cordoned <> $2";
    Ok(query(sql).bind(name).bind(i64::from(cordoned)).execute(db).await.sql()?.rows_affected() > 0)
}

/// Renames the node, also in the rows of its sandboxes and checkpoints.
pub(crate) async fn rename(db: &mut Connection, name: &str, new: &str) -> Result<()> {
    for sql in [
        "UPDATE nodes SET name = $2 WHERE name = $1",
        "UPDATE sandboxes SET node = $2 WHERE node = $1",
        "UPDATE checkpoints SET holder = $2 WHERE holder = $1",
    ] {
        query(sql).bind(name).bind(new).execute(&mut *db).await.sql()?;
    }
    Ok(())
}

/// Keeps any node that has a running sandbox, or the only copy of a checkpoint.
pub(crate) async fn forget_lost_before(db: &mut Connection, time: i64) -> Result<()> {
    let sql = "DELETE FROM nodes WHERE membership = 'lost' AND seen_at < $1
        AND NOT EXISTS (SELECT 1 FROM checkpoints WHERE holder = nodes.name)
        AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE node = nodes.name AND reserved_mib > 0)";
    query(sql).bind(time).execute(db).await.sql().map(drop)
}
