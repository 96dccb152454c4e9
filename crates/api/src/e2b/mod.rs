//! What E2B's SDKs call, in terms of the same [`Control`] as the native API.
//!
//! The control routes take an API key: `sandboxes`, `snapshots`, `secrets`, `templates`,
//! `builds`, `volumes` and `events`. `volume_files` takes a volume's token.
//! The sandbox routes take a sandbox's token: `process`, `filesystem`, `files` and
//! `code`. Handlers fail with a [`Refusal`], and `errors` rewrites it in the form that each group
//! of routes needs.

mod access;
mod builds;
mod code;
mod connect;
mod errors;
mod events;
mod files;
mod filesystem;
mod listing;
mod metrics;
mod network;
mod process;
mod sandboxes;
mod secrets;
mod snapshots;
mod state;
mod steps;
mod templates;
mod tokens;
mod volume_files;
mod volumes;
mod wording;

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::Value;
use warren_control::{Caller, Control};
use warren_model::{Code, Error, Operation, Outcome, Page, Paging};

use self::access::AuthorizedGuest;
pub(crate) use self::state::E2b;
use self::state::Routes;
use self::tokens::Tokens;
use crate::base::domain::Domain;
use crate::base::origin::Origin;
use crate::base::problem::{Refusal, Result, invalid};

/// The SDKs enable features by this version, and it is the first that has them all.
const ENVD_VERSION: &str = "0.6.4";
/// How long a create waits for a built-in template. After a minute the SDKs time out with no
/// reason.
const BUILT_IN_WAIT: Duration = Duration::from_secs(20);

impl E2b {
    pub(crate) fn new(control: Arc<Control>, origin: Origin, domain: Domain) -> Arc<Self> {
        let tokens = Tokens::new(&control.access.derived_key("warren access token 1"));
        Arc::new(Self { control, origin, domain, tokens })
    }

    pub(crate) fn control_routes(self: &Arc<Self>) -> Router {
        Routes::new()
            .merge(sandboxes::routes())
            .merge(snapshots::routes())
            .merge(secrets::routes())
            .merge(volumes::routes())
            .merge(templates::routes())
            .merge(builds::routes())
            .merge(events::routes())
            .route_layer(from_fn_with_state(self.clone(), access::authenticate))
            .merge(volume_files::routes())
            .route_layer(from_fn(errors::for_control))
            .with_state(self.clone())
    }

    pub(crate) fn sandbox_routes(self: &Arc<Self>) -> Router {
        let calls = process::routes().merge(filesystem::routes());
        Routes::new()
            .route("/health", get(async |_: AuthorizedGuest| StatusCode::NO_CONTENT))
            .merge(files::routes())
            .merge(code::routes())
            .route_layer(from_fn(errors::for_sandbox))
            .merge(calls.route_layer(from_fn(errors::for_connect)))
            .with_state(self.clone())
    }

    pub(crate) fn upload_route(self: &Arc<Self>) -> Router {
        builds::upload_route().route_layer(from_fn(errors::for_control)).with_state(self.clone())
    }

    /// E2B's calls answer only once their work is done.
    async fn ended(&self, caller: &Caller, mut operation: Operation) -> Result<Operation> {
        while !operation.state.has_ended() {
            operation = self.control.operations.get(caller, &operation.id, Duration::MAX).await?;
        }
        Ok(operation)
    }

    async fn outcome(&self, caller: &Caller, operation: Operation) -> Result<Option<Outcome>> {
        let operation = self.ended(caller, operation).await?;
        match operation.error {
            Some(problem) => Err(Error::from(problem).into()),
            None => Ok(operation.result),
        }
    }

    async fn ensure_built_in(&self, caller: &Caller, template: &str) -> Result<()> {
        let building = self.control.templates.ensure_built_in(&caller.project, template);
        let building = tokio::time::timeout(BUILT_IN_WAIT, building);
        Ok(building.await.map_err(|_| {
            Code::NoCapacity.because(format!(
                "`{template}` is being built for its first use, which takes minutes; try again"
            ))
        })??)
    }
}

fn unsupported(what: impl std::fmt::Display) -> Refusal {
    invalid(format!("Warren does not support {what}"))
}

fn unexpected_outcome() -> Refusal {
    Code::Internal.because("an operation ended with the wrong kind of result").into()
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Pages {
    limit: Option<u32>,
    next_token: Option<String>,
}

impl From<Pages> for Paging {
    fn from(Pages { limit, next_token }: Pages) -> Self {
        Self { limit, cursor: next_token }
    }
}

/// A bare array, with a header if there is more.
fn listed<T>(Page { items, next_cursor }: Page<T>, show: impl Fn(T) -> Value) -> Response {
    let next = next_cursor.map(|cursor| [("x-next-token", cursor)]);
    (next, Json(Vec::from_iter(items.into_iter().map(show)))).into_response()
}
