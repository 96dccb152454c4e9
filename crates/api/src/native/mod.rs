//! The native API. The table in [`Api::into_routers`] makes both the routers and the OpenAPI
//! document, and each route's parameters in that document are the only ones it accepts.

mod access;
mod approvals;
mod attach;
mod attach_tokens;
mod checkpoints;
mod code;
mod commands;
mod diff;
mod events;
mod files;
mod host;
mod idempotency;
mod keys;
mod network;
mod openapi;
mod operations;
mod parameters;
mod ports;
mod projects;
mod reply_budget;
mod sandboxes;
mod screen;
mod secrets;
mod state;
mod steps;
mod storage;
mod templates;
mod volumes;

use std::sync::Arc;

use axum::http::{Method, Uri};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::{Extension, Router};
use tokio_util::sync::CancellationToken;
use utoipa_axum::routes;
use warren_control::Control;
use warren_model::Code;

use self::attach_tokens::Tokens;
use self::openapi::Document;
use self::parameters::Parameters;
use self::reply_budget::ReplyBudgets;
pub(crate) use self::state::Api;
use self::state::Table;
use crate::base::domain::Domain;
use crate::base::extract;
use crate::base::metrics::Metrics;
use crate::base::origin::Origin;
use crate::base::problem::Refusal;

/// One for each listener.
pub(crate) struct Routers {
    pub api: Router,
    pub data: Router,
}

impl Api {
    pub(crate) fn new(
        control: Arc<Control>,
        origin: Origin,
        domain: Domain,
        metrics: Arc<Metrics>,
        stop: CancellationToken,
    ) -> Self {
        let tokens = Tokens::new(&control.access.derived_key("warren attach token 1"));
        Self {
            control,
            origin,
            domain,
            tokens,
            reply_budgets: ReplyBudgets::default(),
            metrics,
            stop,
        }
    }

    pub(crate) fn into_routers(self) -> anyhow::Result<Routers> {
        let api = Arc::new(self);
        let keyed = Table::default()
            .merge(sandboxes::routes())
            .merge(operations::routes())
            .merge(checkpoints::routes())
            .merge(steps::routes())
            .merge(diff::routes())
            .merge(commands::routes())
            .merge(code::routes())
            .merge(screen::routes())
            .merge(files::routes())
            .merge(network::routes())
            .merge(approvals::routes())
            .merge(ports::routes())
            .merge(volumes::routes())
            .merge(secrets::routes())
            .merge(templates::routes())
            .merge(keys::routes())
            .merge(projects::routes())
            .merge(storage::routes())
            .merge(events::routes())
            .merge(host::routes());
        let health = Table::default().routes(routes!(host::get_health));
        let public = health.clone().routes(routes!(openapi::get_openapi));
        let attach = attach::routes();

        let described = keyed.clone().merge(public.clone()).merge(attach.clone()).into_openapi();
        let document = Document::new(&described)?;
        let known_parameters =
            from_fn_with_state(Arc::new(Parameters::new(&described)), parameters::check);

        // The last layer added runs first.
        let keyed = keyed
            .route_layer(from_fn_with_state(api.clone(), idempotency::once))
            .route_layer(from_fn_with_state(api.clone(), operations::wait_if_preferred))
            .route_layer(from_fn(access::report_seen))
            .route_layer(known_parameters.clone())
            .route_layer(from_fn_with_state(api.clone(), access::authenticate));
        let public = public.route_layer(Extension(document)).route_layer(known_parameters.clone());
        let health = health.route_layer(known_parameters.clone());
        let attach =
            attach.route_layer(known_parameters).route_layer(from_fn(attach::allow_any_origin));

        let finish = |table: Table| {
            Router::from(table)
                .fallback(no_route)
                .method_not_allowed_fallback(wrong_method)
                .with_state(api.clone())
        };
        let native = finish(keyed.merge(public).merge(attach.clone()));
        let mcp = warren_mcp::routes(api.metrics.observe(native.clone()))?
            .route_layer(from_fn(extract::read_ahead))
            .route_layer(from_fn_with_state(api.clone(), access::authenticate));
        Ok(Routers { api: native.merge(mcp), data: finish(health.merge(attach)) })
    }
}

async fn no_route(uri: Uri) -> Refusal {
    Code::NotFound
        .because(format!(
            "there is no route {:?} here; the API's /openapi.json lists them",
            uri.path()
        ))
        .into()
}

/// The router adds `Allow`.
async fn wrong_method(method: Method) -> Refusal {
    Code::MethodNotAllowed
        .because(format!("this route does not take {method}; the Allow header lists what it takes"))
        .into()
}
