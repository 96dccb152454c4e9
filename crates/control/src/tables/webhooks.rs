//! The `webhooks` table. Each row is a cursor into `events`, so no delivery is stored.

use sqlx::{Row as _, query, query_scalar};
use warren_model::{ProjectId, Result, Webhook};

use crate::db::{Columns, Connection, Row, Sql, json, now};

pub(crate) struct WebhookRow {
    pub webhook: Webhook,
    pub sealed: Vec<u8>,
    pub e2b_name: Option<String>,
    pub enabled: bool,
    pub delivered_seq: i64,
}

fn parse(row: &Row) -> Result<WebhookRow> {
    let webhook = Webhook {
        id: row.text("id")?,
        project_id: row.maybe_id("project_id")?,
        url: row.text("url")?,
        types: row.json("types")?,
        failure: row.maybe_text("failure")?,
        failing_since: row.maybe_time("failing_since")?,
        created_by: row.text("created_by")?,
        created_at: row.time("created_at")?,
    };
    Ok(WebhookRow {
        webhook,
        sealed: row.try_get("sealed").sql()?,
        e2b_name: row.maybe_text("e2b_name")?,
        enabled: row.flag("enabled")?,
        delivered_seq: row.number("delivered_seq")?,
    })
}

pub(crate) async fn get(db: &mut Connection, id: &str) -> Result<Option<WebhookRow>> {
    let finding = query("SELECT * FROM webhooks WHERE id = $1").bind(id);
    finding.fetch_optional(db).await.sql()?.as_ref().map(parse).transpose()
}

/// The project's, by id. An admin also gets those that are for all projects.
pub(crate) async fn list(
    db: &mut Connection,
    project: &ProjectId,
    is_admin: bool,
) -> Result<Vec<WebhookRow>> {
    let sql = "SELECT * FROM webhooks WHERE project_id = $1 OR (project_id IS NULL AND $2 = 1) ORDER BY id";
    let listing = query(sql).bind(project).bind(i64::from(is_admin));
    listing.fetch_all(db).await.sql()?.iter().map(parse).collect()
}

/// Adds the webhook, or changes its settings. A change ends the wait for a retry.
pub(crate) async fn put(db: &mut Connection, row: &WebhookRow) -> Result<()> {
    let sql = "INSERT INTO webhooks (id, project_id, url, types, sealed, e2b_name, enabled, delivered_seq, created_by, created_at)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) ON CONFLICT (id) DO UPDATE
        SET url = $3, types = $4, sealed = $5, e2b_name = $6, enabled = $7, delivered_seq = $8,
            retry_at = 0, failure = NULL, failing_since = NULL";
    let Webhook { id, project_id, url, types, created_by, created_at, .. } = &row.webhook;
    let putting = query(sql).bind(id).bind(project_id).bind(url).bind(json(types)?);
    let putting = putting.bind(&row.sealed).bind(&row.e2b_name).bind(i64::from(row.enabled));
    let putting =
        putting.bind(row.delivered_seq).bind(created_by).bind(created_at.as_millisecond());
    putting.execute(db).await.sql().map(drop)
}

pub(crate) async fn remove(db: &mut Connection, id: &str) -> Result<()> {
    query("DELETE FROM webhooks WHERE id = $1").bind(id).execute(db).await.sql().map(drop)
}

/// Those with events to look at, and no reason to wait.
pub(crate) async fn due(db: &mut Connection, head: i64) -> Result<Vec<String>> {
    let sql = "SELECT id FROM webhooks w WHERE enabled = 1 AND retry_at <= $1 AND delivered_seq < $2
        AND (project_id IS NULL OR EXISTS
            (SELECT 1 FROM events e WHERE e.project_id = w.project_id AND e.seq > w.delivered_seq))";
    query_scalar(sql).bind(now()).bind(head).fetch_all(db).await.sql()
}

pub(crate) async fn note_delivered(db: &mut Connection, id: &str, seq: i64) -> Result<()> {
    let sql = "UPDATE webhooks SET delivered_seq = $2, failure = NULL, failing_since = NULL
        WHERE id = $1 AND delivered_seq < $2";
    query(sql).bind(id).bind(seq).execute(db).await.sql().map(drop)
}

/// The wait is half the time that it has been failing, within `least_ms` and `most_ms`.
pub(crate) async fn note_failure(
    db: &mut Connection,
    id: &str,
    failure: &str,
    (least_ms, most_ms): (i64, i64),
) -> Result<()> {
    let sql = "UPDATE webhooks SET failure = $2, failing_since = COALESCE(failing_since, $3)
        WHERE id = $1 RETURNING failing_since";
    let noting = query_scalar(sql).bind(id).bind(failure).bind(now());
    let since: i64 = noting.fetch_optional(&mut *db).await.sql()?.unwrap_or_default();
    let retry_at = now() + ((now() - since) / 2).clamp(least_ms, most_ms);
    let sql = "UPDATE webhooks SET retry_at = $2 WHERE id = $1";
    query(sql).bind(id).bind(retry_at).execute(db).await.sql().map(drop)
}

pub(crate) async fn count_failing(db: &mut Connection) -> Result<u64> {
    let sql = "SELECT COUNT(*) FROM webhooks WHERE failure IS NOT NULL";
    query_scalar(sql).fetch_one(db).await.sql().map(i64::cast_unsigned)
}
