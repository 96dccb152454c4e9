//! Events and webhooks in E2B's forms. They are here, and not with the rest of its API, because
//! deliveries need them.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::{Value, json};
use warren_model::limits::{NOTE_BYTES, check_range, check_text};
use warren_model::{Code, Event, EventType, Result, Webhook, random_bytes};

use super::delivery::Signed;
use super::webhooks::{find, missing};
use super::{EventQuery, Events};
use crate::Caller;
use crate::tables::webhooks::WebhookRow;
use crate::tables::{labels, webhooks};

const TYPES: [(EventType, &str, &str); 6] = [
    (EventType::SandboxStarted, "sandbox.lifecycle.created", "create"),
    (EventType::SandboxUpdated, "sandbox.lifecycle.updated", "update"),
    (EventType::SandboxPaused, "sandbox.lifecycle.paused", "pause"),
    (EventType::SandboxResumed, "sandbox.lifecycle.resumed", "resume"),
    (EventType::CheckpointCreated, "sandbox.lifecycle.checkpointed", "checkpoint"),
    (EventType::SandboxDeleted, "sandbox.lifecycle.killed", "kill"),
];

/// E2B's name and label for one of our types.
fn theirs(kind: &str) -> (&'static str, &'static str) {
    TYPES.iter().find(|(ours, ..)| ours.name() == kind).map_or(("", ""), |it| (it.1, it.2))
}

/// All of them, if none is named.
fn ours(names: &[String]) -> Result<Vec<EventType>> {
    if let Some(odd) = names.iter().find(|name| TYPES.iter().all(|it| it.1 != *name)) {
        let known = TYPES.map(|it| it.1).join(", ");
        return Err(Code::InvalidRequest.because(format!("{odd:?} is not one of {known}")));
    }
    let named = TYPES.iter().filter(|it| names.is_empty() || names.iter().any(|name| name == it.1));
    Ok(named.map(|it| it.0).collect())
}

pub struct E2bQuery {
    pub sandbox: Option<String>,
    pub types: Vec<String>,
    pub offset: u32,
    pub limit: u32,
    pub oldest_first: bool,
}

/// A new webhook needs all but `enabled`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct E2bWebhook {
    name: Option<String>,
    url: Option<String>,
    events: Option<Vec<String>>,
    enabled: Option<bool>,
    signature_secret: Option<String>,
}

fn show(WebhookRow { webhook, e2b_name, enabled, .. }: WebhookRow) -> Value {
    json!({
        "id": webhook.id,
        "teamId": webhook.project_id,
        "name": e2b_name,
        "url": webhook.url,
        "enabled": enabled,
        "events": Vec::from_iter(webhook.types.iter().map(|kind| theirs(kind).0)),
        "createdAt": webhook.created_at,
    })
}

impl Events {
    pub async fn e2b_events(self: &Arc<Self>, caller: &Caller, query: E2bQuery) -> Result<Value> {
        check_range("limit", Some(query.limit), 1..=100)?;
        let (types, newest_first) = (ours(&query.types)?, !query.oldest_first);
        let asked = EventQuery { sandbox: query.sandbox, types, cursor: None, newest_first };
        let mut reader = self.reader(caller, asked).await?;
        reader.selection.project = Some(caller.project.clone());
        (reader.selection.lifecycle_only, reader.selection.skipped) = (true, query.offset);
        let mut shown = Vec::new();
        for event in reader.next(query.limit, Duration::ZERO).await?.items {
            shown.push(json!({
                "version": "v2",
                "id": event.id,
                "type": theirs(&event.kind).0,
                "timestamp": event.time,
                "eventData": self.e2b_data(&event).await?,
                "sandboxId": event.sandbox_id,
                "sandboxExecutionId": event.sandbox_id,
                "sandboxTemplateId": event.data.get("template"),
                "sandboxBuildId": "",
                "sandboxTeamId": event.project_id,
            }));
        }
        Ok(shown.into())
    }

    async fn e2b_data(&self, event: &Event) -> Result<Value> {
        let sandbox = event.sandbox_id.clone().unwrap_or_default();
        let metadata = labels::of(&mut *self.db.read().await?, &sandbox).await?;
        let mut data = json!({"sandbox_metadata": metadata});
        if event.kind == EventType::SandboxDeleted.name() {
            data["kill_reason"] = event.cause().unwrap_or("request").into();
        }
        Ok(data)
    }

    /// E2B's signature is a plain hash of the secret and the body.
    pub(super) async fn sign_as_e2b(
        &self,
        webhook: &Webhook,
        event: &Event,
        secret: &str,
    ) -> Result<Signed> {
        let (kind, label) = theirs(&event.kind);
        let body = json!({
            "version": "v2",
            "id": event.id,
            "type": kind,
            "timestamp": event.time,
            "event_category": "lifecycle",
            "event_label": label,
            "event_data": self.e2b_data(event).await?,
            "sandbox_id": event.sandbox_id,
            "sandbox_execution_id": event.sandbox_id,
            "sandbox_template_id": event.data.get("template"),
            "sandbox_build_id": "",
            "sandbox_team_id": event.project_id,
        });
        let body = body.to_string();
        let signature = digest(&SHA256, format!("{secret}{body}").as_bytes());
        let headers = vec![
            ("e2b-webhook-id", webhook.id.clone()),
            ("e2b-delivery-id", hex::encode(random_bytes::<16>())),
            ("e2b-signature-version", "v1".into()),
            ("e2b-signature", BASE64_STANDARD_NO_PAD.encode(signature)),
        ];
        Ok(Signed { headers, body })
    }

    pub async fn e2b_webhooks(&self, caller: &Caller) -> Result<Value> {
        let all = webhooks::list(&mut *self.db.read().await?, &caller.project, false).await?;
        Ok(all.into_iter().filter(|row| row.e2b_name.is_some()).map(show).collect())
    }

    pub async fn e2b_webhook(&self, caller: &Caller, id: &str) -> Result<Value> {
        let row = find(&mut *self.db.read().await?, caller, id).await?;
        row.e2b_name.is_some().then(|| show(row)).ok_or_else(|| missing(id))
    }

    /// Creates one or, given its id, changes it.
    pub async fn put_e2b_webhook(
        &self,
        caller: &Caller,
        id: Option<&str>,
        E2bWebhook { name, url, events, enabled, signature_secret: secret }: E2bWebhook,
    ) -> Result<Value> {
        name.iter().try_for_each(|name| check_text("name", name, NOTE_BYTES))?;
        secret.iter().try_for_each(|secret| check_text("signatureSecret", secret, NOTE_BYTES))?;
        let types = events.as_deref().map(ours).transpose()?;
        let types = types.map(|types| Vec::from_iter(types.iter().map(|it| it.name().to_owned())));
        let Some(id) = id else {
            let (Some(name), Some(url), Some(types), Some(secret)) = (name, url, types, secret)
            else {
                return Err(Code::InvalidRequest
                    .because("give `name`, `url`, `events` and `signatureSecret`"));
            };
            let row = self.new_webhook(caller, &url, types).await?;
            let row = WebhookRow { e2b_name: Some(name), enabled: enabled != Some(false), ..row };
            return self
                .store_webhook(self.lock_webhooks().await?, caller, row, &secret)
                .await
                .map(show);
        };
        let url = match url {
            Some(url) => Some(self.checked_url(&url).await?),
            None => None,
        };
        let (head, mut tx) = (self.head().await?, self.lock_webhooks().await?);
        let mut row = find(&mut tx, caller, id).await?;
        let secret = secret.map_or_else(|| self.secret_of(&row), Ok)?;
        row.e2b_name = Some(name.unwrap_or(row.e2b_name.ok_or_else(|| missing(id))?));
        row.webhook.url = url.unwrap_or(row.webhook.url);
        row.webhook.types = types.unwrap_or(row.webhook.types);
        // What happened while it was disabled is never sent.
        if !row.enabled {
            row.delivered_seq = head;
        }
        row.enabled = enabled.unwrap_or(row.enabled);
        self.store_webhook(tx, caller, row, &secret).await.map(show)
    }
}
