//! A sandbox's network policy, and the log of the gateway's decisions.

use axum::Json;
use axum::http::header::ETAG;
use axum::http::{HeaderMap, HeaderName};
use utoipa_axum::routes;
use warren_control::policy_tag;
use warren_model::{NetworkLog, Paging, Policy};

use super::access::Subject;
use super::openapi::GuestProblems;
use super::operations::preferred_wait;
use super::state::{Shared, Table};
use crate::base::extract::{Input, Query, header};
use crate::base::problem::Result;

pub(super) fn routes() -> Table {
    Table::default().routes(routes!(get_network, set_network)).routes(routes!(get_network_log))
}

/// Get a sandbox's network policy
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/network", tag = "network", responses((status = 200, body = Policy, headers(("ETag" = String, description = "For `If-Match`.")))))]
async fn get_network(subject: Subject) -> Result<Tagged> {
    tagged(subject.selected.sandbox().network)
}

type Tagged = ([(HeaderName, String); 1], Json<Policy>);

fn tagged(policy: Policy) -> Result<Tagged> {
    Ok(([(ETAG, format!("\"{}\"", policy_tag(&policy)?))], Json(policy)))
}

/// Replace a sandbox's network policy
///
/// The reply comes once it is in force, for open connections too. A key that is limited to one
/// sandbox may only narrow it.
#[utoipa::path(put, path = "/v1/sandboxes/{sandbox}/network", tag = "network", request_body = Policy,
    params(("If-Match" = Option<String>, Header, nullable = false, description = "Refuses the request unless the policy still has this `ETag`.")),
    responses((status = 200, body = Policy, headers(("ETag" = String, description = "For `If-Match`."))), (status = 412), GuestProblems))]
async fn set_network(
    api: Shared,
    subject: Subject,
    headers: HeaderMap,
    Input(policy): Input<Policy>,
) -> Result<Tagged> {
    // A proxy that compresses a reply marks its tag as weak.
    let tags = header(&headers, "If-Match")?.filter(|tags| *tags != "*").map(|tags| {
        Vec::from_iter(
            tags.split(',').map(|tag| tag.trim().trim_start_matches("W/").trim_matches('"')),
        )
    });
    tagged(api.control.sandboxes.set_network(&subject.selected, policy, tags.as_deref()).await?)
}

/// Read the gateway's decisions, oldest first
///
/// This does not wake a paused sandbox.
#[utoipa::path(
    get,
    path = "/v1/sandboxes/{sandbox}/network/log",
    tag = "network",
    params(Paging, ("Prefer" = Option<String>, Header, nullable = false, description = "`wait=SECONDS` holds the reply until there is a decision after the cursor.")),
    responses((status = 200, body = NetworkLog))
)]
async fn get_network_log(
    api: Shared,
    subject: Subject,
    Query(paging): Query<Paging>,
    headers: HeaderMap,
) -> Result<Json<NetworkLog>> {
    let wait = preferred_wait(&headers)?.unwrap_or_default();
    Ok(Json(api.control.sandboxes.network_log(&subject.selected, &paging, wait).await?))
}
