//! Lifecycle events, their webhooks, and a sandbox's log, which is made of its events.

use std::time::Duration;

use axum::http::StatusCode;
use axum::routing::get;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use warren_control::{Caller, E2bQuery, E2bWebhook, EventQuery};

use super::access::Subject;
use super::state::{Routes, Shared};
use crate::base::extract::{Input, Path, Query};
use crate::base::problem::Result;

const DEFAULT_LIMIT: u32 = 10;
const LOG_LINES: u32 = 1000;

pub(super) fn routes() -> Routes {
    Routes::new()
        .route("/sandboxes/{id}/logs", get(log))
        .route("/events/sandboxes", get(list))
        .route("/events/sandboxes/{id}", get(list))
        .route("/events/webhooks", get(webhooks).post(create))
        .route("/events/webhooks/{id}", get(inspect).patch(update).delete(remove))
}

#[derive(Deserialize)]
struct Of {
    id: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stretch {
    offset: Option<u32>,
    limit: Option<u32>,
    order_asc: Option<String>,
}

async fn list(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Path(Of { id }): Path<Of>,
    Query(Stretch { offset, limit, order_asc }): Query<Stretch>,
    Query(pairs): Query<Vec<(String, String)>>,
) -> Result<Json<Value>> {
    let types = pairs.iter().filter(|(name, _)| name == "types").flat_map(|it| it.1.split(','));
    let query = E2bQuery {
        sandbox: id,
        types: types.map(Into::into).collect(),
        offset: offset.unwrap_or(0),
        limit: limit.unwrap_or(DEFAULT_LIMIT),
        // Python writes `True`.
        oldest_first: order_asc.is_some_and(|word| word.eq_ignore_ascii_case("true")),
    };
    Ok(Json(e2b.control.events.e2b_events(&caller, query).await?))
}

#[derive(Deserialize)]
struct Since {
    /// In milliseconds since 1970.
    start: Option<i64>,
}

async fn log(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Subject(selected, _): Subject,
    Query(Since { start }): Query<Since>,
) -> Result<Json<Value>> {
    let sandbox = Some(selected.id().to_string());
    let query = EventQuery { sandbox, newest_first: true, ..EventQuery::default() };
    let mut reader = e2b.control.events.reader(&caller, query).await?;
    let events = reader.next(LOG_LINES, Duration::ZERO).await?.items.into_iter().rev();
    let lines = events.filter(|it| Some(it.time.as_millisecond()) >= start).map(|event| {
        let line =
            json!({"level": "info", "logger": "warren", "message": event.kind, "data": event.data});
        json!({"timestamp": event.time, "line": line.to_string()})
    });
    Ok(Json(json!({"logs": Vec::from_iter(lines), "logEntries": []})))
}

async fn webhooks(e2b: Shared, Extension(caller): Extension<Caller>) -> Result<Json<Value>> {
    Ok(Json(e2b.control.events.e2b_webhooks(&caller).await?))
}

async fn create(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Input(new): Input<E2bWebhook>,
) -> Result<(StatusCode, Json<Value>)> {
    Ok((StatusCode::CREATED, Json(e2b.control.events.put_e2b_webhook(&caller, None, new).await?)))
}

async fn inspect(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Json<Value>> {
    Ok(Json(e2b.control.events.e2b_webhook(&caller, &id).await?))
}

async fn update(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(changes): Input<E2bWebhook>,
) -> Result<Json<Value>> {
    Ok(Json(e2b.control.events.put_e2b_webhook(&caller, Some(&id), changes).await?))
}

async fn remove(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    e2b.control.events.delete_webhook(&caller, &id).await?;
    Ok(StatusCode::OK)
}
