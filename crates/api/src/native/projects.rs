//! Projects, and what they have used.

use axum::http::StatusCode;
use axum::{Extension, Json};
use jiff::Timestamp;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;
use warren_control::{Caller, UsageStep};
use warren_model::{Code, CreateProject, Page, Paging, Project, UpdateProject, Usage};

use super::state::{Shared, Table};
use crate::base::extract::{Input, MetadataFilter, Path, Query};
use crate::base::problem::Result;

pub(super) fn routes() -> Table {
    Table::default()
        .routes(routes!(create_project, list_projects))
        .routes(routes!(get_project, update_project, delete_project))
        .routes(routes!(get_usage))
        .routes(routes!(get_usage_by_period))
}

/// Create a project (admin)
#[utoipa::path(post, path = "/v1/projects", tag = "projects", request_body = CreateProject, responses((status = 201, body = Project)))]
async fn create_project(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Input(create): Input<CreateProject>,
) -> Result<(StatusCode, Json<Project>)> {
    Ok((StatusCode::CREATED, Json(api.control.access.create_project(&caller, create).await?)))
}

/// List projects, newest first
///
/// Only an admin sees more than one.
#[utoipa::path(get, path = "/v1/projects", tag = "projects", params(Paging), responses((status = 200, body = Page<Project>)))]
async fn list_projects(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Project>>> {
    Ok(Json(api.control.access.projects(&caller, &paging).await?))
}

/// Get a project
#[utoipa::path(get, path = "/v1/projects/{project}", tag = "projects", responses((status = 200, body = Project)))]
async fn get_project(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(reference): Path<String>,
) -> Result<Json<Project>> {
    Ok(Json(api.control.access.project(&caller, &reference).await?))
}

/// Set a project's quotas (admin)
#[utoipa::path(patch, path = "/v1/projects/{project}", tag = "projects", request_body = UpdateProject, responses((status = 200, body = Project)))]
async fn update_project(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(reference): Path<String>,
    Input(update): Input<UpdateProject>,
) -> Result<Json<Project>> {
    Ok(Json(api.control.access.update_project(&caller, &reference, update).await?))
}

/// Delete a project that has no sandbox or checkpoint (admin)
#[utoipa::path(delete, path = "/v1/projects/{project}", tag = "projects", responses((status = 204), (status = 409)))]
async fn delete_project(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(reference): Path<String>,
) -> Result<StatusCode> {
    api.control.access.delete_project(&caller, &reference).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Period {
    /// 30 days before `to` by default.
    from: Option<Timestamp>,
    /// Now by default.
    to: Option<Timestamp>,
}

/// Total what the project's sandboxes have used
#[utoipa::path(get, path = "/v1/usage", tag = "projects", params(Period, MetadataFilter), responses((status = 200, body = Usage)))]
async fn get_usage(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Query(Period { from, to }): Query<Period>,
    MetadataFilter(metadata): MetadataFilter,
) -> Result<Json<Usage>> {
    let total = api.control.access.usage(&caller, from, to, None, &metadata).await?.pop();
    Ok(Json(total.ok_or_else(|| Code::Internal.because("there is no total"))?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Step {
    /// By the hour, which is kept for 35 days. By the day in UTC by default.
    hourly: Option<bool>,
}

/// Total what was used in each day or hour, oldest first
///
/// There may be up to 1,000, on one page.
#[utoipa::path(get, path = "/v1/usage/periods", tag = "projects", params(Period, Step, MetadataFilter), responses((status = 200, body = Page<Usage>)))]
async fn get_usage_by_period(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Query(Period { from, to }): Query<Period>,
    Query(Step { hourly }): Query<Step>,
    MetadataFilter(metadata): MetadataFilter,
) -> Result<Json<Page<Usage>>> {
    let step = if hourly == Some(true) { UsageStep::Hour } else { UsageStep::Day };
    let items = api.control.access.usage(&caller, from, to, Some(step), &metadata).await?;
    Ok(Json(Page { items, next_cursor: None }))
}
