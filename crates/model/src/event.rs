//! Events, which tell of each change, and the webhooks that they are sent to.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::limits::invalid;
use crate::{ProjectId, Result, SandboxId};

macro_rules! event_types {
    ($($variant:ident $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum EventType {
            $($variant,)*
        }

        impl EventType {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

event_types! {
    SandboxCreated "sandbox.created",
    SandboxStarted "sandbox.started",
    SandboxUpdated "sandbox.updated",
    SandboxPaused "sandbox.paused",
    SandboxResumed "sandbox.resumed",
    SandboxRolledBack "sandbox.rolled_back",
    SandboxMoved "sandbox.moved",
    SandboxCrashed "sandbox.crashed",
    SandboxRecovered "sandbox.recovered",
    SandboxFailed "sandbox.failed",
    SandboxDeleted "sandbox.deleted",
    PolicyUpdated "policy.updated",
    ApprovalRequested "approval.requested",
    ApprovalDecided "approval.decided",
    ApprovalExpired "approval.expired",
    ApprovalCancelled "approval.cancelled",
    PortExposed "port.exposed",
    PortUnexposed "port.unexposed",
    CheckpointCreated "checkpoint.created",
    CheckpointNamed "checkpoint.named",
    CheckpointFailed "checkpoint.failed",
    CheckpointDeleted "checkpoint.deleted",
    OperationFailed "operation.failed",
    TemplateBuilt "template.built",
    TemplateFailed "template.failed",
    TemplateTagged "template.tagged",
    TemplateShared "template.shared",
    TemplateUnshared "template.unshared",
    TemplateDeleted "template.deleted",
    TemplateCacheCleared "template.cache_cleared",
    KeyCreated "key.created",
    KeyDeleted "key.deleted",
    VolumeCreated "volume.created",
    VolumeDeleted "volume.deleted",
    SecretCreated "secret.created",
    SecretUpdated "secret.updated",
    SecretDeleted "secret.deleted",
    WebhookCreated "webhook.created",
    WebhookUpdated "webhook.updated",
    WebhookDeleted "webhook.deleted",
    ProjectCreated "project.created",
    ProjectUpdated "project.updated",
    ProjectDeleted "project.deleted",
    NodeJoined "node.joined",
    NodeDraining "node.draining",
    NodeUndrained "node.undrained",
    NodeLost "node.lost",
}

impl EventType {
    /// The types that any of the patterns means. Each is a type's name, or like `sandbox.*`.
    pub fn matching(patterns: &[impl AsRef<str>]) -> Result<Vec<Self>> {
        let means = |pattern: &str, kind: Self| match pattern.strip_suffix('*') {
            Some(start) => kind.name().starts_with(start),
            None => kind.name() == pattern,
        };
        let (all, patterns) = (Self::ALL.iter().copied(), patterns.iter().map(AsRef::as_ref));
        if let Some(odd) = patterns.clone().find(|it| !all.clone().any(|kind| means(it, kind))) {
            let known = Vec::from_iter(all.map(Self::name)).join(", ");
            return invalid(format!(
                "{odd:?} is no type of event; give a pattern like `sandbox.*`, or one of {known}"
            ));
        }
        Ok(all.filter(|kind| patterns.clone().any(|pattern| means(pattern, *kind))).collect())
    }
}

/// Why the server made a change that no request asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trigger {
    Timeout,
    Idle,
    /// A paused sandbox's `paused_retention_s` ran out.
    Retention,
    AutoResume,
    Quota,
    MemoryPressure,
    Shutdown,
    Drain,
    /// The sandbox launched on the node that it had to move to.
    Move,
    VmmFlaw,
    Crash,
    NodeLost,
    FailedLaunch,
    Thinning,
    /// The checkpoint's sandbox was deleted with `purge`.
    Purge,
    Expiry,
    #[serde(other)]
    Other,
}

/// Who or what made a change. A request that wakes a sandbox has both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Actor {
    pub key_id: Option<String>,
    pub cause: Option<Trigger>,
}

impl Actor {
    pub fn key(key_id: Option<&str>) -> Self {
        Self { key_id: key_id.map(Into::into), cause: None }
    }
}

impl From<Trigger> for Actor {
    fn from(cause: Trigger) -> Self {
        Self { key_id: None, cause: Some(cause) }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Event {
    /// Pass it as `cursor` for the events that follow.
    pub id: String,
    /// Such as `sandbox.paused`. Later versions may add types.
    #[serde(rename = "type")]
    pub kind: String,
    pub time: Timestamp,
    /// Null for what only admins see: nodes, admin keys and built-in templates.
    #[schema(value_type = Option<String>)]
    pub project_id: Option<ProjectId>,
    #[schema(value_type = Option<String>)]
    pub sandbox_id: Option<SandboxId>,
    /// The key that asked for the change. Where none did, `data.cause` says what happened.
    pub key_id: Option<String>,
    #[schema(value_type = Object)]
    pub data: Map<String, Value>,
}

impl Event {
    pub fn cause(&self) -> Option<&str> {
        self.data.get("cause")?.as_str()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Webhook {
    pub id: String,
    /// Null if it gets every project's events.
    #[schema(value_type = Option<String>)]
    pub project_id: Option<ProjectId>,
    pub url: String,
    /// Empty for all.
    pub types: Vec<String>,
    /// Why the last delivery failed. Null once one has succeeded.
    pub failure: Option<String>,
    pub failing_since: Option<Timestamp>,
    pub created_by: String,
    pub created_at: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateWebhook {
    /// HTTPS, unless the operator has allowed its address with `--allow-internal`.
    #[schema(max_length = 2048)]
    pub url: String,
    /// Types of events, or patterns like `sandbox.*`. All by default.
    #[schema(max_items = 100)]
    pub types: Option<Vec<String>>,
    /// For an admin: sends the events of every project, and of nodes.
    pub all_projects: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CreatedWebhook {
    #[serde(flatten)]
    pub info: Webhook,
    /// Signs the deliveries, by the Standard Webhooks specification. Shown only this once.
    pub secret: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_means_its_family_and_a_misspelt_one_is_refused() {
        let (created, deleted) = (EventType::KeyCreated, EventType::KeyDeleted);
        assert_eq!(EventType::matching(&["key.*", "key.created"]), Ok(vec![created, deleted]));
        for odd in ["key", "keys.*", "key.create", ""] {
            assert!(EventType::matching(&["node.lost", odd]).is_err(), "{odd:?} passed");
        }
    }
}
