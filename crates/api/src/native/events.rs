//! Events, as a list or a stream, and the webhooks that they are sent to.

use std::time::Duration;

use axum::http::header::ACCEPT;
use axum::http::{HeaderMap, StatusCode};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::{TryStreamExt, stream};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;
use warren_control::{Caller, EventQuery, EventReader};
use warren_model::{CreateWebhook, CreatedWebhook, Event, EventType, Page, Paging, Webhook};

use super::operations::preferred_wait;
use super::state::{Shared, Table};
use crate::base::extract::{Input, Path, Query, header};
use crate::base::problem::{Result, invalid};

const STREAM_TYPE: &str = "text/event-stream";
const STREAM_WAIT: Duration = Duration::from_secs(60);

pub(super) fn routes() -> Table {
    Table::default()
        .routes(routes!(list_events))
        .routes(routes!(create_webhook, list_webhooks))
        .routes(routes!(delete_webhook))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Asked {
    /// Only the events of the sandbox with this id or name, which may be deleted.
    sandbox: Option<String>,
    /// Only events of these types, such as `key.created,sandbox.*`.
    #[serde(rename = "type")]
    types: Option<String>,
    /// Reverses the order of the list.
    newest_first: Option<bool>,
}

/// List or follow events, oldest first
///
/// Any event's id works as `cursor`. With `Accept: text/event-stream` the reply is a stream that
/// goes on with new events. An admin gets every project's, unless `Warren-Project` names one.
#[utoipa::path(
    get, path = "/v1/events", tag = "events",
    params(
        Asked, Paging,
        ("Prefer" = Option<String>, Header, nullable = false, description = "`wait=SECONDS` holds the reply until there is an event after the cursor."),
        ("Last-Event-ID" = Option<String>, Header, nullable = false, description = "Overrides `cursor`."),
    ),
    responses((status = 200, content((Page<Event> = "application/json"), ("text/event-stream"))), (status = 404))
)]
async fn list_events(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Query(Asked { sandbox, types, newest_first }): Query<Asked>,
    Query(paging): Query<Paging>,
    headers: HeaderMap,
) -> Result<Response> {
    let (limit, newest_first) = (paging.checked_limit()?, newest_first == Some(true));
    let patterns = Vec::from_iter(types.iter().flat_map(|types| types.split(',').map(str::trim)));
    let cursor = header(&headers, "Last-Event-ID")?.map(str::to_owned).or(paging.cursor);
    let query =
        EventQuery { sandbox, types: EventType::matching(&patterns)?, cursor, newest_first };
    let mut reader = api.control.events.reader(&caller, query).await?;

    let mut accepted = headers.get_all(ACCEPT).into_iter().filter_map(|it| it.to_str().ok());
    match (accepted.any(|types| types.contains(STREAM_TYPE)), newest_first) {
        (true, true) => Err(invalid("a stream is oldest first; leave out `newest_first`")),
        (true, false) => Ok(follow(reader, limit)),
        (false, _) => {
            let wait = preferred_wait(&headers)?.unwrap_or_default();
            Ok(Json(reader.next(limit, wait).await?).into_response())
        }
    }
}

fn follow(reader: EventReader, limit: u32) -> Response {
    let pages = stream::try_unfold(reader, move |mut reader| async move {
        let events = reader.next(limit, STREAM_WAIT).await.map_err(axum::Error::new)?.items;
        let is_over = events.is_empty() && reader.is_stopping();
        let encode = |event: Event| sse::Event::default().id(&event.id).json_data(&event);
        let encoded = stream::iter(events.into_iter().map(encode));
        Ok::<_, axum::Error>((!is_over).then_some((encoded, reader)))
    });
    let events = Sse::new(pages.try_flatten()).keep_alive(KeepAlive::new());
    // Without this, nginx in front of us would hold events back.
    ([("x-accel-buffering", "no")], events).into_response()
}

/// Create a webhook
///
/// It is sent each later event, in order and at least once.
#[utoipa::path(post, path = "/v1/webhooks", tag = "events", request_body = CreateWebhook, responses((status = 201, body = CreatedWebhook)))]
async fn create_webhook(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Input(create): Input<CreateWebhook>,
) -> Result<(StatusCode, Json<CreatedWebhook>)> {
    Ok((StatusCode::CREATED, Json(api.control.events.create_webhook(&caller, create).await?)))
}

/// List webhooks, with why any is failing
#[utoipa::path(get, path = "/v1/webhooks", tag = "events", params(Paging), responses((status = 200, body = Page<Webhook>)))]
async fn list_webhooks(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Webhook>>> {
    Ok(Json(api.control.events.webhooks(&caller, &paging).await?))
}

/// Delete a webhook
#[utoipa::path(delete, path = "/v1/webhooks/{webhook}", tag = "events", responses((status = 204)))]
async fn delete_webhook(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    api.control.events.delete_webhook(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
