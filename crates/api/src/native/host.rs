//! What the installation offers, and how it is doing.

use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use utoipa_axum::routes;
use warren_control::Caller;
use warren_model::{Health, NodeInfo, Page, Paging};

use super::state::{Shared, Table};
use crate::base::extract::{Path, Query};
use crate::base::problem::Result;

/// The routes that need a key.
pub(super) fn routes() -> Table {
    Table::default()
        .routes(routes!(list_nodes))
        .routes(routes!(drain_node, undrain_node))
        .routes(routes!(get_metrics))
}

/// List nodes, by name (admin)
#[utoipa::path(get, path = "/v1/nodes", tag = "host", params(Paging), responses((status = 200, body = Page<NodeInfo>)))]
async fn list_nodes(api: Shared, Query(paging): Query<Paging>) -> Result<Json<Page<NodeInfo>>> {
    let mut nodes = api.control.fleet.nodes().await?;
    nodes.retain(|node| Some(&node.name) > paging.cursor.as_ref());
    nodes.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(Json(Page::cut(nodes, paging.checked_limit()?, |node| node.name.clone())))
}

/// Drain a node (admin)
///
/// It takes no more sandboxes, and those that it runs move to others with their memory. Its `state`
/// is `drained` once it can be switched off.
#[utoipa::path(put, path = "/v1/nodes/{node}/drain", tag = "host", responses((status = 200, body = NodeInfo), (status = 409)))]
async fn drain_node(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<Json<NodeInfo>> {
    Ok(Json(api.control.fleet.set_draining(&caller, &name, true).await?))
}

/// Let a node take sandboxes again (admin)
#[utoipa::path(delete, path = "/v1/nodes/{node}/drain", tag = "host", responses((status = 200, body = NodeInfo)))]
async fn undrain_node(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<Json<NodeInfo>> {
    Ok(Json(api.control.fleet.set_draining(&caller, &name, false).await?))
}

/// Get metrics for Prometheus (admin)
#[utoipa::path(get, path = "/metrics", tag = "host", responses((status = 200, body = String, content_type = "application/openmetrics-text")))]
async fn get_metrics(api: Shared) -> Result<impl IntoResponse> {
    let report = api.metrics.report(&api.control).await?;
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], report))
}

/// Check that the server is up
#[utoipa::path(get, path = "/healthz", tag = "host", security(()), responses((status = 200, body = Health)))]
pub(super) async fn get_health(api: Shared) -> Json<Health> {
    Json(Health { version: env!("CARGO_PKG_VERSION").into(), vmm: api.control.fleet.vmm() })
}
