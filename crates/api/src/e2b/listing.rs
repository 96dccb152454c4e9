//! Sandboxes as E2B describes and lists them.

use axum::response::Response;
use axum::{Extension, Json};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};
use warren_control::{BASE, Caller, E2B_BASE, Filter};
use warren_model::{HostHeader, OnTimeout, Sandbox, State};

use super::access::Subject;
use super::state::Shared;
use super::templates::native_name;
use super::{ENVD_VERSION, Pages, listed, network};
use crate::base::extract::Query;
use crate::base::problem::{Result, invalid};

pub(super) const CLIENT_ID: &str = "warren";

/// The `endAt` of a sandbox that has no timeout.
const NEVER: &str = "9000-01-01T00:00:00Z";
const RUNNING: [State; 3] = [State::Starting, State::Running, State::Pausing];
const PAUSED: [State; 2] = [State::Paused, State::Failed];

fn detail(sandbox: Sandbox) -> Value {
    let (paused, settings) = (PAUSED.contains(&sandbox.state), sandbox.settings);
    let end = if paused { Some(Timestamp::now()) } else { sandbox.expires_at };
    json!({
        "sandboxID": sandbox.id,
        "templateID": sandbox.template,
        "alias": sandbox.template,
        "clientID": CLIENT_ID,
        "envdVersion": ENVD_VERSION,
        "state": if paused { "paused" } else { "running" },
        "startedAt": sandbox.created_at,
        "endAt": end.map_or(NEVER.into(), |end| format!("{end:.3}")),
        "cpuCount": sandbox.size.vcpus,
        "memoryMB": sandbox.size.memory_mib,
        "diskSizeMB": sandbox.size.disk_mib,
        "metadata": sandbox.metadata,
        "volumeMounts": Vec::from_iter(sandbox.volumes.iter().map(|it| json!({"name": it.name, "path": it.path}))),
        "pausedRetentionSeconds": Some(settings.paused_retention_s).filter(|seconds| *seconds > 0),
        "expiresAt": sandbox.expires_at.filter(|_| paused),
        "allowInternetAccess": !sandbox.network.allow.is_empty(),
        "network": network::describe(&sandbox.network),
        "lifecycle": {
            "onTimeout": if settings.on_timeout == OnTimeout::Delete { "kill" } else { "pause" },
            "autoResume": settings.auto_resume,
        },
    })
}

pub(super) async fn inspect(e2b: Shared, Subject(selected, _): Subject) -> Result<Json<Value>> {
    let ports = e2b.port_settings(selected.id()).await?;
    let mut detail = detail(selected.sandbox());
    detail["network"]["allowPublicTraffic"] = ports.public.into();
    if let HostHeader::Named(name) = ports.host_header {
        detail["network"]["maskRequestHost"] = name.into();
    }
    Ok(Json(detail))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Search {
    metadata: Option<String>,
    state: Option<String>,
    template: Option<String>,
    started_after: Option<Timestamp>,
    order: Option<String>,
}

pub(super) async fn list(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Query(search): Query<Search>,
    Query(pages): Query<Pages>,
) -> Result<Response> {
    let mut states = Vec::new();
    for state in search.state.iter().flat_map(|states| states.split(',')) {
        match state {
            "running" => states.extend(RUNNING),
            "paused" => states.extend(PAUSED),
            _ => return Err(invalid("a `state` is `running` or `paused`")),
        }
    }
    // The SDKs percent-encode each key and value, then encode the pairs as a query, which is the
    // value of `metadata`.
    let pairs = form_urlencoded::parse(search.metadata.as_deref().unwrap_or_default().as_bytes());
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let templates = match search.template.as_deref().map(native_name) {
        Some(BASE) => vec![BASE.into(), E2B_BASE.into()],
        name => Vec::from_iter(name.map(String::from)),
    };
    let filter = Filter {
        states,
        metadata: pairs.map(|(key, value)| (decode(&key), decode(&value))).collect(),
        templates,
        created_since: search.started_after,
        oldest_first: search.order.as_deref() == Some("asc"),
    };
    Ok(listed(e2b.control.sandboxes.list(&caller, &filter, &pages.into()).await?, detail))
}
