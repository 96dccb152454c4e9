//! Sandboxes and their lifecycle.

use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;
use warren_control::{Caller, Filter};
use warren_model::{
    CreateSandbox, ForkSandbox, GENERATION_HEADER, Options, Page, Paging, PauseSandbox,
    ResumeSandbox, RollbackSandbox, Sandbox, SandboxMetrics, State,
};
use warren_node_api::{Purge, Waking};

use super::access::Subject;
use super::openapi::{AdmissionProblems, GuestProblems};
use super::operations::Progress;
use super::state::{Shared, Table};
use crate::base::extract::{Input, MetadataFilter, Query};
use crate::base::problem::Result;

pub(super) fn routes() -> Table {
    Table::default()
        .routes(routes!(create_sandbox, list_sandboxes))
        .routes(routes!(get_sandbox, update_sandbox, delete_sandbox))
        .routes(routes!(pause_sandbox))
        .routes(routes!(resume_sandbox))
        .routes(routes!(rollback_sandbox))
        .routes(routes!(fork_sandbox))
        .routes(routes!(get_sandbox_metrics))
}

/// Create a sandbox
#[utoipa::path(post, path = "/v1/sandboxes", tag = "sandboxes", request_body = CreateSandbox, responses(Progress, AdmissionProblems))]
async fn create_sandbox(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Input(create): Input<CreateSandbox>,
) -> Result<Progress> {
    Ok(Progress::Begun(api.control.sandboxes.create(&caller, create).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct StateFilter {
    /// Only sandboxes in this state.
    state: Option<State>,
}

/// List sandboxes, newest first
#[utoipa::path(get, path = "/v1/sandboxes", tag = "sandboxes", params(StateFilter, MetadataFilter, Paging), responses((status = 200, body = Page<Sandbox>)))]
async fn list_sandboxes(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Query(StateFilter { state }): Query<StateFilter>,
    MetadataFilter(metadata): MetadataFilter,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Sandbox>>> {
    let filter = Filter { states: Vec::from_iter(state), metadata, ..Filter::default() };
    Ok(Json(api.control.sandboxes.list(&caller, &filter, &paging).await?))
}

/// Get a sandbox
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}", tag = "sandboxes", responses((status = 200, body = Sandbox)))]
async fn get_sandbox(api: Shared, subject: Subject) -> Result<Json<Sandbox>> {
    Ok(Json(api.control.sandboxes.with_replicated_at(&subject.selected).await?))
}

/// Change a sandbox's options
#[utoipa::path(patch, path = "/v1/sandboxes/{sandbox}", tag = "sandboxes", request_body = Options, responses((status = 200, body = Sandbox), GuestProblems))]
async fn update_sandbox(
    api: Shared,
    subject: Subject,
    Input(options): Input<Options>,
) -> Result<impl IntoResponse> {
    let sandbox = api.control.sandboxes.update(&subject.selected, options).await?;
    Ok(([(GENERATION_HEADER, sandbox.generation)], Json(sandbox)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Purging {
    /// Deletes the sandbox's explicit checkpoints too.
    purge: Option<bool>,
}

/// Delete a sandbox, in any state
#[utoipa::path(
    delete,
    path = "/v1/sandboxes/{sandbox}",
    tag = "sandboxes",
    params(Purging),
    responses(Progress)
)]
async fn delete_sandbox(
    api: Shared,
    subject: Subject,
    Query(Purging { purge }): Query<Purging>,
) -> Result<Progress> {
    let purge = if purge == Some(true) { Purge::All } else { Purge::Automatic };
    Ok(Progress::Begun(api.control.sandboxes.delete(&subject.selected, purge).await?))
}

/// Pause a sandbox
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/pause", tag = "sandboxes", request_body = PauseSandbox, responses(Progress))]
async fn pause_sandbox(
    api: Shared,
    subject: Subject,
    Input(pause): Input<PauseSandbox>,
) -> Result<Progress> {
    Ok(Progress::Begun(api.control.sandboxes.pause(&subject.selected, pause).await?))
}

/// Resume a sandbox
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/resume", tag = "sandboxes", request_body = ResumeSandbox, responses(Progress, AdmissionProblems))]
async fn resume_sandbox(
    api: Shared,
    subject: Subject,
    Input(resume): Input<ResumeSandbox>,
) -> Result<Progress> {
    Ok(Progress::Begun(api.control.sandboxes.resume(&subject.selected, resume).await?))
}

/// Roll a sandbox back to a checkpoint
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/rollback", tag = "sandboxes", request_body = RollbackSandbox, responses(Progress))]
async fn rollback_sandbox(
    api: Shared,
    subject: Subject,
    Input(rollback): Input<RollbackSandbox>,
) -> Result<Progress> {
    Ok(Progress::Begun(api.control.sandboxes.rollback(&subject.selected, rollback).await?))
}

/// Fork a sandbox into copies, all or none
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/fork", tag = "sandboxes", request_body = ForkSandbox, responses(Progress, AdmissionProblems))]
async fn fork_sandbox(
    api: Shared,
    subject: Subject,
    Input(fork): Input<ForkSandbox>,
) -> Result<Progress> {
    Ok(Progress::Begun(api.control.sandboxes.fork(&subject.selected, fork).await?))
}

/// Measure a running sandbox
///
/// This does not wake a paused one.
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/metrics", tag = "sandboxes", responses((status = 200, body = SandboxMetrics), GuestProblems))]
async fn get_sandbox_metrics(subject: Subject) -> Result<Json<SandboxMetrics>> {
    Ok(Json(subject.enter(Waking::NeverAndUncounted).await?.metrics().await?))
}
