//! Templates, their builds, and the uploads that builds read.

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use axum::{Extension, Json};
use futures_util::StreamExt;
use utoipa_axum::routes;
use warren_control::Caller;
use warren_model::{
    BuildLog, OperationId, Page, Paging, TagTemplate, Template, UpdateTemplate, Upload,
};
use warren_recipe::BuildTemplate;

use super::openapi::Binary;
use super::operations::{Progress, preferred_wait};
use super::state::{Shared, Table};
use crate::base::extract::{self, Input, Path, Query};
use crate::base::problem::Result;

pub(super) fn routes() -> Table {
    Table::default()
        .routes(routes!(build_template, list_templates))
        .routes(routes!(get_template, tag_template, share_template, delete_template))
        .routes(routes!(get_build_log))
        .routes(routes!(cancel_build))
        .routes(routes!(clear_build_cache))
        .routes(routes!(put_upload, get_upload, delete_upload))
}

/// Build a template
///
/// If the build fails, the name stays with the version that it had.
#[utoipa::path(post, path = "/v1/templates", tag = "templates", request_body = BuildTemplate, responses(Progress, (status = 404), (status = 429)))]
async fn build_template(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Input(request): Input<BuildTemplate>,
) -> Result<Progress> {
    Ok(Progress::Begun(api.control.templates.build(&caller, request).await?))
}

/// List templates, by name
#[utoipa::path(get, path = "/v1/templates", tag = "templates", params(Paging), responses((status = 200, body = Page<Template>)))]
async fn list_templates(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Template>>> {
    Ok(Json(api.control.templates.list(&caller, &paging).await?))
}

/// Get a template
#[utoipa::path(get, path = "/v1/templates/{template}", tag = "templates", responses((status = 200, body = Template)))]
async fn get_template(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(reference): Path<String>,
) -> Result<Json<Template>> {
    Ok(Json(api.control.templates.get(&caller, &reference).await?))
}

/// Point a name at a version
#[utoipa::path(put, path = "/v1/templates/{template}", tag = "templates", request_body = TagTemplate, responses((status = 200, body = Template), (status = 409)))]
async fn tag_template(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Input(tag): Input<TagTemplate>,
) -> Result<Json<Template>> {
    Ok(Json(api.control.templates.tag(&caller, &name, &tag.template).await?))
}

/// Offer a template to every project, or take it back (admin)
#[utoipa::path(patch, path = "/v1/templates/{template}", tag = "templates", request_body = UpdateTemplate, responses((status = 200, body = Template), (status = 409)))]
async fn share_template(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(reference): Path<String>,
    Input(UpdateTemplate { shared }): Input<UpdateTemplate>,
) -> Result<Json<Template>> {
    Ok(Json(api.control.templates.set_shared(&caller, &reference, shared).await?))
}

/// Delete a name or, given an id, all the names of a version
///
/// This harms no sandbox, checkpoint or template that came from it.
#[utoipa::path(delete, path = "/v1/templates/{template}", tag = "templates", responses((status = 204), (status = 409)))]
async fn delete_template(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(reference): Path<String>,
) -> Result<StatusCode> {
    api.control.templates.delete(&caller, &reference).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Read a build's events, oldest first
#[utoipa::path(
    get,
    path = "/v1/templates/builds/{operation}/log",
    tag = "templates",
    params(Paging, ("Prefer" = Option<String>, Header, nullable = false, description = "`wait=SECONDS` holds the reply until there is an event after the cursor.")),
    responses((status = 200, body = BuildLog))
)]
async fn get_build_log(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<OperationId>,
    Query(paging): Query<Paging>,
    headers: HeaderMap,
) -> Result<Json<BuildLog>> {
    let wait = preferred_wait(&headers)?.unwrap_or_default();
    Ok(Json(api.control.templates.build_log(&caller, &id, &paging, wait).await?))
}

/// Cancel a build
///
/// The reply is the build's own operation, which fails as `cancelled` unless it ends first.
#[utoipa::path(
    post,
    path = "/v1/templates/builds/{operation}/cancel",
    tag = "templates",
    responses(Progress)
)]
async fn cancel_build(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<OperationId>,
) -> Result<Progress> {
    Ok(Progress::Begun(api.control.templates.cancel_build(&caller, &id).await?))
}

/// Empty the project's cache of build steps
#[utoipa::path(delete, path = "/v1/templates/builds/cache", tag = "templates", responses((status = 204)))]
async fn clear_build_cache(
    api: Shared,
    Extension(caller): Extension<Caller>,
) -> Result<StatusCode> {
    api.control.templates.clear_build_cache(&caller).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Upload a build context or an image, under an id of your choice
///
/// It is a tar archive: plain, gzip or zstd. It lapses after six hours without use, and on one
/// machine also when the server stops.
#[utoipa::path(
    put, path = "/v1/templates/uploads/{upload}", tag = "templates",
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = 200, body = Upload))
)]
async fn put_upload(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    body: Body,
) -> Result<Json<Upload>> {
    Ok(Json(api.control.templates.put_upload(&caller, &id, extract::upload(body).boxed()).await?))
}

/// Check that an upload is there
#[utoipa::path(get, path = "/v1/templates/uploads/{upload}", tag = "templates", responses((status = 200, body = Upload)))]
async fn get_upload(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Json<Upload>> {
    Ok(Json(api.control.templates.upload(&caller, &id).await?))
}

/// Delete an upload
#[utoipa::path(delete, path = "/v1/templates/uploads/{upload}", tag = "templates", responses((status = 204)))]
async fn delete_upload(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    api.control.templates.delete_upload(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
