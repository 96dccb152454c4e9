//! Checkpoints.

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use futures_util::StreamExt;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;
use warren_control::Caller;
use warren_model::{Checkpoint, CreateCheckpoint, Page, Paging};
use warren_node_api::Contents;

use super::access::Subject;
use super::openapi::{AdmissionProblems, Binary};
use super::operations::Progress;
use super::state::{Shared, Table};
use crate::base::download;
use crate::base::extract::{Input, Path, Query, upload};
use crate::base::problem::Result;

pub(super) fn routes() -> Table {
    Table::default()
        .routes(routes!(create_checkpoint, list_sandbox_checkpoints))
        .routes(routes!(list_checkpoints))
        .routes(routes!(get_checkpoint, delete_checkpoint))
        .routes(routes!(export_checkpoint))
        .routes(routes!(import_checkpoint))
}

/// Make a checkpoint
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/checkpoints", tag = "checkpoints", request_body = CreateCheckpoint, responses(Progress, AdmissionProblems))]
async fn create_checkpoint(
    api: Shared,
    subject: Subject,
    Input(create): Input<CreateCheckpoint>,
) -> Result<Progress> {
    Ok(Progress::Begun(api.control.sandboxes.checkpoint(&subject.selected, create).await?))
}

/// List the checkpoints in a sandbox's tree, newest first
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/checkpoints", tag = "checkpoints", params(Paging), responses((status = 200, body = Page<Checkpoint>)))]
async fn list_sandbox_checkpoints(
    api: Shared,
    subject: Subject,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Checkpoint>>> {
    Ok(Json(api.control.sandboxes.checkpoints_of(&subject.selected, &paging).await?))
}

/// List the project's checkpoints, newest first
#[utoipa::path(get, path = "/v1/checkpoints", tag = "checkpoints", params(Paging), responses((status = 200, body = Page<Checkpoint>)))]
async fn list_checkpoints(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Checkpoint>>> {
    Ok(Json(api.control.sandboxes.checkpoints(&caller, &paging).await?))
}

/// Get a checkpoint
#[utoipa::path(get, path = "/v1/checkpoints/{checkpoint}", tag = "checkpoints", responses((status = 200, body = Checkpoint)))]
async fn get_checkpoint(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(reference): Path<String>,
) -> Result<Json<Checkpoint>> {
    Ok(Json(api.control.sandboxes.find_checkpoint(&caller, &reference).await?))
}

/// Delete a checkpoint
///
/// This harms no sandbox or checkpoint that came from it.
#[utoipa::path(delete, path = "/v1/checkpoints/{checkpoint}", tag = "checkpoints", responses((status = 204), (status = 409)))]
async fn delete_checkpoint(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(reference): Path<String>,
) -> Result<StatusCode> {
    api.control.sandboxes.delete_checkpoint(&caller, &reference).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Exported {
    /// True by default. False leaves the checkpoint's memory out.
    memory: Option<bool>,
}

/// Export a checkpoint as one file
///
/// Another installation can import it. If the export fails midway, the reply is cut off.
#[utoipa::path(
    get, path = "/v1/checkpoints/{checkpoint}/export", tag = "checkpoints", params(Exported),
    responses((status = 200, body = Binary, content_type = "application/octet-stream"), AdmissionProblems)
)]
async fn export_checkpoint(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(reference): Path<String>,
    Query(Exported { memory }): Query<Exported>,
) -> Result<Response> {
    let contents = Contents::with_memory(memory);
    Ok(download::opaque(api.control.sandboxes.export(&caller, &reference, contents).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Imported {
    /// A name for the new checkpoint.
    #[param(max_length = 63, pattern = "^[A-Za-z0-9][A-Za-z0-9._-]*$")]
    name: Option<String>,
    /// Whether to keep the file's memory, which only an admin key may. True by default for one.
    memory: Option<bool>,
}

/// Import a checkpoint from an exported file
///
/// Memory that this host cannot load is left out, and `has_memory` says so.
#[utoipa::path(
    post, path = "/v1/checkpoints/import", tag = "checkpoints", params(Imported),
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = 201, body = Checkpoint), AdmissionProblems)
)]
async fn import_checkpoint(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Query(Imported { name, memory }): Query<Imported>,
    body: Body,
) -> Result<(StatusCode, Json<Checkpoint>)> {
    let file = upload(body).boxed();
    Ok((
        StatusCode::CREATED,
        Json(api.control.sandboxes.import(&caller, name, memory, file).await?),
    ))
}
