//! API keys.

use axum::http::StatusCode;
use axum::{Extension, Json};
use utoipa_axum::routes;
use warren_control::Caller;
use warren_model::{CreateKey, CreatedKey, Key, Page, Paging};

use super::state::{Shared, Table};
use crate::base::extract::{Input, Path, Query};
use crate::base::problem::Result;

pub(super) fn routes() -> Table {
    Table::default().routes(routes!(create_key, list_keys)).routes(routes!(delete_key))
}

/// Create a key
#[utoipa::path(post, path = "/v1/keys", tag = "keys", request_body = CreateKey, responses((status = 201, body = CreatedKey), (status = 404)))]
async fn create_key(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Input(create): Input<CreateKey>,
) -> Result<(StatusCode, Json<CreatedKey>)> {
    Ok((StatusCode::CREATED, Json(api.control.access.create_key(&caller, create).await?)))
}

/// List keys, newest first
#[utoipa::path(get, path = "/v1/keys", tag = "keys", params(Paging), responses((status = 200, body = Page<Key>)))]
async fn list_keys(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Key>>> {
    Ok(Json(api.control.access.keys(&caller, &paging).await?))
}

/// Delete a key
#[utoipa::path(delete, path = "/v1/keys/{key}", tag = "keys", responses((status = 204), (status = 409)))]
async fn delete_key(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    api.control.access.delete_key(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
