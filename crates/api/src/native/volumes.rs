//! Volumes. Their files are served by [`super::files`].

use axum::http::StatusCode;
use axum::{Extension, Json};
use utoipa_axum::routes;
use warren_control::Caller;
use warren_model::{CreateVolume, Page, Paging, Volume};

use super::state::{Shared, Table};
use crate::base::extract::{Input, Path, Query};
use crate::base::problem::Result;

pub(super) fn routes() -> Table {
    Table::default()
        .routes(routes!(create_volume, list_volumes))
        .routes(routes!(get_volume, delete_volume))
}

/// Create a volume
#[utoipa::path(post, path = "/v1/volumes", tag = "volumes", request_body = CreateVolume, responses((status = 201, body = Volume)))]
async fn create_volume(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Input(create): Input<CreateVolume>,
) -> Result<(StatusCode, Json<Volume>)> {
    Ok((StatusCode::CREATED, Json(api.control.volumes.create(&caller, create).await?)))
}

/// List volumes by name
#[utoipa::path(get, path = "/v1/volumes", tag = "volumes", params(Paging), responses((status = 200, body = Page<Volume>)))]
async fn list_volumes(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Volume>>> {
    Ok(Json(api.control.volumes.list(&caller, &paging).await?))
}

/// Get a volume
#[utoipa::path(get, path = "/v1/volumes/{volume}", tag = "volumes", responses((status = 200, body = Volume)))]
async fn get_volume(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(volume): Path<String>,
) -> Result<Json<Volume>> {
    Ok(Json(api.control.volumes.get(&caller, &volume).await?))
}

/// Delete a volume, and all that is in it
///
/// It is refused while any sandbox has it, paused or not.
#[utoipa::path(delete, path = "/v1/volumes/{volume}", tag = "volumes", responses((status = 204)))]
async fn delete_volume(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(volume): Path<String>,
) -> Result<StatusCode> {
    api.control.volumes.delete(&caller, &volume).await?;
    Ok(StatusCode::NO_CONTENT)
}
