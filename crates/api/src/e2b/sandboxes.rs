//! Sandboxes, from create to kill.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use axum::routing::{get, post, put};
use axum::{Extension, Json};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::{Value, json};
use warren_control::{Caller, PortSettings, Selected};
use warren_model::{
    Code, CreateSandbox, EVERY_PORT, Error, ForkSandbox, HostHeader, OnTimeout, Options, Outcome,
    PauseSandbox, ResumeSandbox, SandboxId, State, limits,
};
use warren_node_api::{Purge, Waking};

use super::access::Subject;
use super::listing::{self, CLIENT_ID};
use super::network::Network;
use super::state::{E2b, Routes, Shared};
use super::{ENVD_VERSION, metrics, templates, unexpected_outcome, unsupported};
use crate::base::extract::Input;
use crate::base::problem::Result;

const DEFAULT_TIMEOUT_S: u32 = 300;

pub(super) fn routes() -> Routes {
    Routes::new()
        .route("/sandboxes", post(create))
        .route("/v2/sandboxes", post(create).get(listing::list))
        .route("/sandboxes/{id}", get(listing::inspect).delete(kill))
        .route("/sandboxes/{id}/connect", post(connect))
        .route("/v2/sandboxes/{id}/connect", post(connect))
        .route("/sandboxes/{id}/timeout", post(set_timeout))
        .route("/sandboxes/{id}/pause", post(pause))
        .route("/sandboxes/{id}/paused-retention", put(set_retention))
        .route("/sandboxes/{id}/network", put(set_network))
        .route("/sandboxes/{id}/metrics", get(metrics::get))
        .route("/sandboxes/{id}/fork", post(fork))
}

/// A timeout of 0 means "now" at E2B and "never" here, so it becomes 1.
fn seconds(timeout: Option<u32>) -> u32 {
    timeout.unwrap_or(DEFAULT_TIMEOUT_S).max(1)
}

/// E2B refuses a team that has too many sandboxes with a 429, on which its clients wait and retry.
fn as_rate_limit(error: Error) -> Error {
    match error.code {
        // Harbor waits for room only on these words, which are E2B's.
        Code::QuotaExceeded | Code::NoCapacity if !error.detail.contains("of storage") => {
            Code::TooManyRequests.because(format!(
                "the maximum number of concurrent sandboxes is reached for now: {error}"
            ))
        }
        Code::QuotaExceeded => Code::TooManyRequests.because(error),
        _ => error,
    }
}

/// E2B's lower bound also keeps a 0 that was meant as "for ever" from deleting anything.
fn retention_s(asked: Option<u32>) -> Result<u32> {
    limits::check_range("pausedRetentionSeconds", asked, 3600..=*limits::SECONDS.end())?;
    Ok(asked.unwrap_or(0))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Create {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<Switch>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    volume_mounts: Option<Vec<warren_model::VolumeMount>>,
    iam: Option<Value>,
    /// Ignored: every sandbox has a token.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    /// Ignored: the SDK itself starts the MCP gateway, if the template has one.
    #[serde(rename = "mcp")]
    _mcp: Option<Value>,
}

#[derive(Deserialize)]
struct Switch {
    enabled: bool,
}

async fn create(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Input(create): Input<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    if create.iam.is_some() {
        return Err(unsupported("`iam`"));
    }
    let mut network = create.network.unwrap_or_default();
    network.allow_internet_access = create.allow_internet_access;
    let (policy, ports) = (network.policy()?, network.ports()?);
    e2b.ensure_built_in(&caller, templates::native_name(&create.template)).await?;
    let (template, checkpoint) = e2b.origin_of(&caller, &create.template).await?;
    let request = CreateSandbox {
        template,
        checkpoint,
        vcpus: create.cpu_count,
        memory_mib: create.memory_mb,
        network: Some(policy),
        volumes: create.volume_mounts,
        env: create.env_vars.map(warren_model::setting),
        metadata: create.metadata,
        timeout_s: Some(seconds(create.timeout)),
        on_timeout: Some(match (create.auto_pause, create.auto_pause_memory) {
            (Some(true), Some(false)) => OnTimeout::PauseWithoutMemory,
            (Some(true), _) => OnTimeout::Pause,
            _ => OnTimeout::Delete,
        }),
        idle_timeout_s: Some(0),
        undo: Some(false),
        auto_resume: Some(create.auto_resume.is_some_and(|switch| switch.enabled)),
        paused_retention_s: Some(retention_s(create.paused_retention_seconds)?),
        ..CreateSandbox::default()
    };
    let creating = e2b.control.sandboxes.create(&caller, request).await.map_err(as_rate_limit)?;
    let sandbox = creating.sandbox_id.clone();
    e2b.outcome(&caller, creating).await?;
    let selected = e2b.control.sandboxes.select(&caller, &sandbox, None).await?;
    Ok((StatusCode::CREATED, Json(e2b.hand_over(&selected, ports).await?)))
}

impl E2b {
    /// Resolves `id` to `(template, checkpoint)`: a template if there is one, else a snapshot.
    pub(super) async fn origin_of(
        &self,
        caller: &Caller,
        id: &str,
    ) -> Result<(Option<String>, Option<String>)> {
        let name = self.template_for(caller, id).await?;
        match self.control.templates.get(caller, name).await {
            Err(error) if error.code == Code::TemplateNotFound => {
                if let Some(version) = self.version_built_as(caller, name).await? {
                    return Ok((Some(version), None));
                }
                match self.snapshot(caller, name).await? {
                    Some(snapshot) => Ok((None, Some(snapshot.id.to_string()))),
                    None if name == "mcp-gateway" => Err(unsupported("the `mcp-gateway` template")),
                    None => Err(error.into()),
                }
            }
            found => Ok((Some(found?.name), None)),
        }
    }

    /// The settings that all the sandbox's ports share. Ports are private until they are exposed.
    pub(super) async fn port_settings(&self, sandbox: &SandboxId) -> Result<PortSettings> {
        match self.control.sandboxes.exposed(sandbox, EVERY_PORT).await {
            Err(error) if error.code == Code::NotFound => {
                Ok(PortSettings { public: false, host_header: HostHeader::Keep })
            }
            found => Ok(found?.settings),
        }
    }

    /// Exposes the sandbox's ports, and gives what an SDK needs in order to use it.
    async fn hand_over(&self, selected: &Selected, settings: PortSettings) -> Result<Value> {
        let ports = self.control.sandboxes.expose_every_port(selected, settings).await?;
        let grant = self.control.access.grant(selected).await?;
        Ok(json!({
            "sandboxID": selected.id(),
            "templateID": selected.sandbox().template,
            "clientID": CLIENT_ID,
            "envdVersion": ENVD_VERSION,
            "envdAccessToken": self.tokens.of(&grant),
            "trafficAccessToken": self.control.sandboxes.port_token(&ports, &grant),
            "domain": self.domain.suffix(),
        }))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
}

/// Resumes a paused sandbox. For a running one it can only extend the timeout.
async fn connect(
    e2b: Shared,
    Subject(selected, caller): Subject,
    Input(connect): Input<Connect>,
) -> Result<(StatusCode, Json<Value>)> {
    let (sandbox, timeout_s) = (selected.sandbox(), seconds(connect.timeout));
    let runs = sandbox.state == State::Running;
    let wanted_end = Timestamp::now() + SignedDuration::from_secs(timeout_s.into());
    if !runs || sandbox.expires_at.is_some_and(|end| end < wanted_end) {
        e2b.control
            .sandboxes
            .update(&selected, Options { timeout_s: Some(timeout_s), ..Options::default() })
            .await?;
    }
    if !runs {
        let Connect { memory, cpu_count: vcpus, memory_mb: memory_mib, .. } = connect;
        let resume = ResumeSandbox { memory, vcpus, memory_mib, ..ResumeSandbox::default() };
        let resumed =
            e2b.outcome(&caller, e2b.control.sandboxes.resume(&selected, resume).await?).await;
        resumed.map_err(|refusal| as_rate_limit(refusal.0))?;
    }
    let ports = e2b.port_settings(selected.id()).await?;
    let status = if runs { StatusCode::OK } else { StatusCode::CREATED };
    Ok((status, Json(e2b.hand_over(&selected, ports).await?)))
}

async fn kill(e2b: Shared, Subject(selected, caller): Subject) -> Result<StatusCode> {
    e2b.outcome(&caller, e2b.control.sandboxes.delete(&selected, Purge::Automatic).await?).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct Timeout {
    timeout: u32,
}

async fn set_timeout(
    e2b: Shared,
    Subject(selected, _): Subject,
    Input(Timeout { timeout }): Input<Timeout>,
) -> Result<StatusCode> {
    let options = Options { timeout_s: Some(seconds(Some(timeout))), ..Options::default() };
    e2b.control.sandboxes.update(&selected, options).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Retention {
    paused_retention_seconds: Option<u32>,
}

async fn set_retention(
    e2b: Shared,
    Subject(selected, _): Subject,
    Input(retention): Input<Retention>,
) -> Result<StatusCode> {
    let seconds = retention_s(retention.paused_retention_seconds)?;
    e2b.control
        .sandboxes
        .update(&selected, Options { paused_retention_s: Some(seconds), ..Options::default() })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn set_network(
    e2b: Shared,
    Subject(selected, _): Subject,
    Input(network): Input<Network>,
) -> Result<StatusCode> {
    if network.mask_request_host.is_some() {
        return Err(unsupported("changing `maskRequestHost`; give it when the sandbox is created"));
    }
    e2b.control.sandboxes.set_network(&selected, network.policy()?, None).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Pause {
    memory: Option<bool>,
    require_healthy_guest: Option<bool>,
}

async fn pause(
    e2b: Shared,
    Subject(selected, caller): Subject,
    Input(pause): Input<Pause>,
) -> Result<StatusCode> {
    if selected.sandbox().state == State::Paused {
        return Err(Code::SandboxPaused.because("the sandbox is paused already").into());
    }
    let pausing = async {
        if pause.require_healthy_guest == Some(true) {
            e2b.control.sandboxes.guest(&selected, Waking::Never).await?.metrics().await?;
        }
        let operation =
            e2b.control.sandboxes.pause(&selected, PauseSandbox { memory: pause.memory }).await?;
        e2b.outcome(&caller, operation).await
    };
    match pausing.await {
        // The SDKs would take a 409 to mean that the sandbox was paused already.
        Err(refusal) if refusal.0.code.status() == 409 => Err(Code::Internal.because(refusal.0))?,
        paused => paused.map(|_| StatusCode::NO_CONTENT),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fork {
    count: Option<u32>,
    timeout: Option<u32>,
}

async fn fork(
    e2b: Shared,
    Subject(parent, caller): Subject,
    Input(Fork { count, timeout }): Input<Fork>,
) -> Result<(StatusCode, Json<Value>)> {
    let ports = e2b.port_settings(parent.id()).await?;
    let request =
        ForkSandbox { count, timeout_s: Some(seconds(timeout)), ..ForkSandbox::default() };
    let outcome = e2b
        .outcome(
            &caller,
            e2b.control.sandboxes.fork(&parent, request).await.map_err(as_rate_limit)?,
        )
        .await?;
    let Some(Outcome::Forked(forked)) = outcome else { return Err(unexpected_outcome()) };
    let mut copies = Vec::new();
    for copy in forked.sandboxes {
        let copy = e2b.control.sandboxes.select(&caller, &copy.id, None).await?;
        copies.push(json!({"sandbox": e2b.hand_over(&copy, ports.clone()).await?}));
    }
    Ok((StatusCode::CREATED, Json(copies.into())))
}
