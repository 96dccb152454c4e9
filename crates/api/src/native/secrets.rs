//! Secrets. A value comes only in the body of a PUT, which is neither logged nor remembered.

use axum::http::{HeaderMap, StatusCode};
use axum::{Extension, Json};
use utoipa_axum::routes;
use warren_control::Caller;
use warren_model::{Code, Page, Paging, Secret, SetSecret, UpdateSecret};

use super::state::{Shared, Table};
use crate::base::extract::{Input, Path, Query, header};
use crate::base::problem::Result;

pub(super) fn routes() -> Table {
    Table::default().routes(routes!(list_secrets)).routes(routes!(
        set_secret,
        update_secret,
        delete_secret
    ))
}

/// Set a secret
///
/// A new value applies to the next request that uses it.
#[utoipa::path(put, path = "/v1/secrets/{secret}", tag = "secrets", request_body = SetSecret,
    params(
        ("If-Match" = Option<String>, Header, nullable = false, description = "`*` only replaces a secret that exists."),
        ("If-None-Match" = Option<String>, Header, nullable = false, description = "`*` only makes a new one."),
    ),
    responses((status = 200, body = Secret), (status = 412)))]
async fn set_secret(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    headers: HeaderMap,
    Input(set): Input<SetSecret>,
) -> Result<Json<Secret>> {
    let exists = match (header(&headers, "If-Match")?, header(&headers, "If-None-Match")?) {
        (None, None) => None,
        (Some("*"), None) => Some(true),
        (None, Some("*")) => Some(false),
        _ => {
            return Err(Code::PreconditionFailed
                .because("a secret has no ETag; send `*`, in one of the two headers")
                .into());
        }
    };
    Ok(Json(api.control.access.set_secret(&caller, &name, set, exists).await?))
}

/// Change where a secret may go, and keep its value
///
/// Only an admin key may add a host.
#[utoipa::path(patch, path = "/v1/secrets/{secret}", tag = "secrets", request_body = UpdateSecret, responses((status = 200, body = Secret)))]
async fn update_secret(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Input(UpdateSecret { hosts }): Input<UpdateSecret>,
) -> Result<Json<Secret>> {
    Ok(Json(api.control.access.set_secret_hosts(&caller, &name, hosts).await?))
}

/// List secrets by name, without their values
#[utoipa::path(get, path = "/v1/secrets", tag = "secrets", params(Paging), responses((status = 200, body = Page<Secret>)))]
async fn list_secrets(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Secret>>> {
    Ok(Json(api.control.access.secrets(&caller, &paging).await?))
}

/// Delete a secret
#[utoipa::path(delete, path = "/v1/secrets/{secret}", tag = "secrets", responses((status = 204)))]
async fn delete_secret(
    api: Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    api.control.access.delete_secret(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}
