//! What holds a project's space, and what can go.

use std::time::Duration;

use axum::{Extension, Json};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;
use warren_control::Caller;
use warren_model::{Prunable, Storage};

use super::state::{Shared, Table};
use crate::base::extract::Query;
use crate::base::problem::Result;

pub(super) fn routes() -> Table {
    Table::default().routes(routes!(get_storage)).routes(routes!(list_prunable))
}

/// Say what holds the project's space, and what deleting each thing would free
#[utoipa::path(get, path = "/v1/storage", tag = "projects", responses((status = 200, body = Storage)))]
async fn get_storage(api: Shared, Extension(caller): Extension<Caller>) -> Result<Json<Storage>> {
    Ok(Json(api.control.sandboxes.storage(&caller).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Age {
    /// Only checkpoints that were made at least this long ago.
    #[param(maximum = 4294967295u32)]
    older_than_s: Option<u32>,
}

/// List the checkpoints that deleted sandboxes have left
///
/// It leaves out named ones, imports, E2B's snapshots and those in a live sandbox's tree.
#[utoipa::path(get, path = "/v1/storage/prunable", tag = "projects", params(Age), responses((status = 200, body = Prunable)))]
async fn list_prunable(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Query(Age { older_than_s }): Query<Age>,
) -> Result<Json<Prunable>> {
    let older_than = Duration::from_secs(older_than_s.unwrap_or(0).into());
    Ok(Json(api.control.sandboxes.prunable(&caller, older_than).await?))
}
