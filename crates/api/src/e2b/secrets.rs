//! Secrets. Each one's id is its name.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::get;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use warren_control::Caller;
use warren_model::{Code, Secret, SetSecret};

use super::state::{Routes, Shared};
use super::{Pages, listed, unsupported};
use crate::base::extract::{Input, Path, Query};
use crate::base::problem::Result;

pub(super) fn routes() -> Routes {
    Routes::new()
        .route("/secrets", get(list).post(create))
        .route("/secrets/{name}", get(inspect).post(update).delete(remove))
}

fn show(secret: Secret) -> Value {
    json!({
        "secretID": secret.name,
        "name": secret.name,
        "placeholder": format!("${{e2b.secrets.{}}}", secret.name),
        "currentVersion": secret.version,
        "metadata": secret.metadata,
        "createdAt": secret.created_at,
        "updatedAt": secret.updated_at,
    })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Create {
    name: String,
    value: String,
    metadata: Option<BTreeMap<String, String>>,
    randomized_placeholder: Option<bool>,
}

async fn create(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Input(create): Input<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    let Create { name, value, metadata, randomized_placeholder } = create;
    if randomized_placeholder == Some(true) {
        return Err(unsupported("`randomizedPlaceholder`"));
    } else if e2b.control.access.secret(&caller, &name).await.is_ok() {
        return Err(Code::NameTaken.because(format!("there is a secret {name:?} already")).into());
    }
    let secret = e2b.control.access.set_secret(
        &caller,
        &name,
        SetSecret { value, hosts: None, metadata },
        Some(false),
    );
    Ok((StatusCode::CREATED, Json(show(secret.await?))))
}

async fn update(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Input(set): Input<SetSecret>,
) -> Result<Json<Value>> {
    e2b.control.access.secret(&caller, &name).await?;
    Ok(Json(show(e2b.control.access.set_secret(&caller, &name, set, Some(true)).await?)))
}

async fn inspect(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    Ok(Json(show(e2b.control.access.secret(&caller, &name).await?)))
}

async fn list(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Query(pages): Query<Pages>,
) -> Result<Response> {
    Ok(listed(e2b.control.access.secrets(&caller, &pages.into()).await?, show))
}

async fn remove(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    e2b.control.access.delete_secret(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}
