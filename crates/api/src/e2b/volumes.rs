//! Volumes, and the tokens for their files.

use axum::http::StatusCode;
use axum::routing::get;
use axum::{Extension, Json};
use serde_json::{Value, json};
use warren_control::Caller;
use warren_model::{CreateVolume, Paging, Volume, limits};

use super::state::{E2b, Routes, Shared};
use crate::base::extract::{Input, Path};
use crate::base::problem::Result;

pub(super) fn routes() -> Routes {
    Routes::new()
        .route("/volumes", get(list).post(create))
        .route("/volumes/{id}", get(inspect).delete(remove))
}

fn with_token(e2b: &E2b, caller: &Caller, Volume { id, name, .. }: Volume) -> Json<Value> {
    Json(json!({"token": e2b.tokens.for_volume(&id, &caller.key), "volumeID": id, "name": name}))
}

async fn create(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Input(create): Input<CreateVolume>,
) -> Result<(StatusCode, Json<Value>)> {
    let volume = e2b.control.volumes.create(&caller, create).await?;
    Ok((StatusCode::CREATED, with_token(&e2b, &caller, volume)))
}

async fn inspect(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Json<Value>> {
    Ok(with_token(&e2b, &caller, e2b.control.volumes.get(&caller, &id).await?))
}

/// The SDKs ask for no second page, and the largest page holds all that a project can have.
async fn list(e2b: Shared, Extension(caller): Extension<Caller>) -> Result<Json<Value>> {
    const _: () = assert!(limits::VOLUMES_PER_PROJECT <= *limits::PAGE_ITEMS.end() as usize);
    let all = Paging { limit: Some(*limits::PAGE_ITEMS.end()), cursor: None };
    let volumes = e2b.control.volumes.list(&caller, &all).await?.items.into_iter();
    Ok(Json(volumes.map(|it| json!({"volumeID": it.id, "name": it.name})).collect()))
}

async fn remove(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    e2b.control.volumes.delete(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
