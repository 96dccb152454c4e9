//! A sandbox's history, and going back in it.

use axum::Json;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;
use warren_model::{Page, Paging, PromoteFork, Step, UndoSteps};

use super::access::Subject;
use super::operations::Progress;
use super::state::{Shared, Table};
use crate::base::extract::{Input, Path, Query};
use crate::base::problem::{Result, invalid};

pub(super) fn routes() -> Table {
    Table::default()
        .routes(routes!(list_steps))
        .routes(routes!(get_step))
        .routes(routes!(undo_steps))
        .routes(routes!(promote_fork))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Order {
    /// Reverses the order.
    newest_first: Option<bool>,
}

/// List a sandbox's steps, oldest first
///
/// This does not wake a paused one.
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/steps", tag = "history", params(Order, Paging), responses((status = 200, body = Page<Step>)))]
async fn list_steps(
    api: Shared,
    subject: Subject,
    Query(Order { newest_first }): Query<Order>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Step>>> {
    let newest_first = newest_first == Some(true);
    Ok(Json(api.control.sandboxes.steps(&subject.selected, &paging, newest_first).await?))
}

/// Get a step, with the end of its output
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/steps/{step}", tag = "history", responses((status = 200, body = Step)))]
async fn get_step(
    api: Shared,
    subject: Subject,
    Path((_, step)): Path<(String, String)>,
) -> Result<Json<Step>> {
    let n = step.parse().map_err(|_| invalid(format!("{step:?} is not a step's number")))?;
    Ok(Json(api.control.sandboxes.step(&subject.selected, n).await?))
}

/// Undo steps, with their files and memory
///
/// If the state before them is gone, it fails with `state_gone` and changes nothing.
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/undo", tag = "history", request_body = UndoSteps, responses(Progress))]
async fn undo_steps(
    api: Shared,
    subject: Subject,
    Input(undo): Input<UndoSteps>,
) -> Result<Progress> {
    Ok(Progress::Begun(api.control.sandboxes.undo(&subject.selected, undo).await?))
}

/// Take over the state of a fork
///
/// The sandbox keeps its id, name, options, policy, tokens and ports. The state that it leaves is
/// kept, as in a rollback.
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/promote", tag = "history", request_body = PromoteFork, responses(Progress))]
async fn promote_fork(
    api: Shared,
    subject: Subject,
    Input(promote): Input<PromoteFork>,
) -> Result<Progress> {
    Ok(Progress::Begun(api.control.sandboxes.promote(&subject.selected, promote).await?))
}
