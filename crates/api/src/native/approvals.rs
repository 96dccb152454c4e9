//! Approvals: what the gateway holds until a person decides.

use axum::{Extension, Json};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;
use warren_control::Caller;
use warren_model::{Approval, DecideApproval, Page, Paging};

use super::state::{Shared, Table};
use crate::base::extract::{Input, Path, Query};
use crate::base::problem::Result;

pub(super) fn routes() -> Table {
    Table::default().routes(routes!(list_approvals)).routes(routes!(decide_approval))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Asked {
    /// Only those of the sandbox with this id or name.
    sandbox: Option<String>,
}

/// List pending approvals, oldest first
///
/// The event `approval.requested` tells of each new one.
#[utoipa::path(get, path = "/v1/approvals", tag = "network", params(Asked, Paging), responses((status = 200, body = Page<Approval>), (status = 404)))]
async fn list_approvals(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Query(Asked { sandbox }): Query<Asked>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Approval>>> {
    Ok(Json(api.control.sandboxes.approvals(&caller, sandbox.as_deref(), &paging).await?))
}

/// Approve or deny a request
///
/// A key that is limited to one sandbox cannot.
#[utoipa::path(post, path = "/v1/approvals/{approval}", tag = "network", request_body = DecideApproval, responses((status = 200, body = Approval), (status = 409)))]
async fn decide_approval(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Input(DecideApproval { decision }): Input<DecideApproval>,
) -> Result<Json<Approval>> {
    Ok(Json(api.control.sandboxes.decide_approval(&caller, &id, decision).await?))
}
