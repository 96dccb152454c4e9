//! Creating, listing and deleting webhooks. `delivery` sends their events.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use reqwest::Url;
use warren_model::limits::{WEBHOOK_TYPES, WEBHOOK_URL_BYTES, WEBHOOKS_PER_PROJECT, check_total};
use warren_model::{
    Code, CreateWebhook, CreatedWebhook, Error, EventType, HOST_PROJECT, IdKind, Page, Paging,
    Result, Webhook, random_bytes,
};
use warren_recipe::{DialError, Dialler};

use super::Events;
use crate::db::{Connection, Lock, Sql, Transaction, now};
use crate::tables::events::NewEvent;
use crate::tables::webhooks::{self, WebhookRow};
use crate::vault::Label;
use crate::{Caller, Permission};

pub(super) const SECRET_PREFIX: &str = "whsec_";

/// Binds the secret to the URL too, so that no change to the row alone can redirect deliveries.
fn label(webhook: &Webhook) -> Label<'_> {
    Label { project: HOST_PROJECT, name: &webhook.id, hosts: Some(&webhook.url) }
}

pub(super) fn missing(id: &str) -> Error {
    Code::NotFound.because(format!("there is no webhook with the id {id:?}"))
}

pub(super) async fn find(db: &mut Connection, caller: &Caller, id: &str) -> Result<WebhookRow> {
    let all = webhooks::list(db, &caller.project, caller.key.admin).await?;
    all.into_iter().find(|row| row.webhook.id == id).ok_or_else(|| missing(id))
}

/// Names only the host, since the rest of such a URL is often a secret.
async fn record(tx: &mut Connection, kind: EventType, it: &Webhook, caller: &Caller) -> Result<()> {
    let url = Url::parse(&it.url).ok();
    let event = NewEvent::new(kind, it.project_id.as_ref()).with("id", &*it.id);
    event.with("host", url.as_ref().and_then(Url::host_str)).record(tx, &caller.actor()).await
}

impl Events {
    /// It gets the events that follow its creation.
    pub async fn create_webhook(
        &self,
        caller: &Caller,
        CreateWebhook { url, types, all_projects }: CreateWebhook,
    ) -> Result<CreatedWebhook> {
        let types = types.unwrap_or_default();
        check_total("types", types.len(), WEBHOOK_TYPES, "entries")?;
        EventType::matching(&types)?;
        let mut row = self.new_webhook(caller, &url, types).await?;
        if all_projects == Some(true) {
            caller.require(Permission::Admin)?;
            row.webhook.project_id = None;
        }
        let secret = format!("{SECRET_PREFIX}{}", BASE64_STANDARD.encode(random_bytes::<32>()));
        let tx = self.lock_webhooks().await?;
        let info = self.store_webhook(tx, caller, row, &secret).await?.webhook;
        Ok(CreatedWebhook { info, secret })
    }

    pub async fn webhooks(&self, caller: &Caller, paging: &Paging) -> Result<Page<Webhook>> {
        let mut db = self.db.read().await?;
        let all = webhooks::list(&mut db, &caller.project, caller.key.admin).await?;
        let all = all.into_iter().map(|row| row.webhook);
        let rest = all.filter(|webhook| Some(&webhook.id) > paging.cursor.as_ref()).collect();
        Ok(Page::cut(rest, paging.checked_limit()?, |webhook| webhook.id.clone()))
    }

    pub async fn delete_webhook(&self, caller: &Caller, id: &str) -> Result<()> {
        let mut tx = self.lock_webhooks().await?;
        let row = find(&mut tx, caller, id).await?;
        webhooks::remove(&mut tx, id).await?;
        record(&mut tx, EventType::WebhookDeleted, &row.webhook, caller).await?;
        tx.commit().await.sql()
    }

    pub(super) async fn lock_webhooks(&self) -> Result<Transaction> {
        self.db.write_with(&[Lock::Webhooks]).await
    }

    pub(super) async fn new_webhook(
        &self,
        caller: &Caller,
        url: &str,
        types: Vec<String>,
    ) -> Result<WebhookRow> {
        let webhook = Webhook {
            id: IdKind::Webhook.generate(),
            project_id: Some(caller.project.clone()),
            url: self.checked_url(url).await?,
            types,
            failure: None,
            failing_since: None,
            created_by: caller.identity.clone(),
            created_at: Timestamp::from_millisecond(now()).unwrap_or_default(),
        };
        let delivered_seq = self.head().await?;
        Ok(WebhookRow { webhook, sealed: Vec::new(), e2b_name: None, enabled: true, delivered_seq })
    }

    /// A name may resolve differently later, so each delivery checks its address again.
    pub(super) async fn checked_url(&self, text: &str) -> Result<String> {
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| {
            Code::InvalidRequest.because("`url` must be like https://hooks.example.com/warren")
        })?;
        check_total("url", url.as_str().len(), WEBHOOK_URL_BYTES, "bytes")?;
        match Dialler::new(self.addresses.clone()).client(&url).await {
            Err(DialError::Refused(error)) => Err(Code::InvalidRequest.because(error)),
            Err(DialError::Unreachable(_)) | Ok(_) => Ok(url.into()),
        }
    }

    pub(super) async fn store_webhook(
        &self,
        mut tx: Transaction,
        caller: &Caller,
        mut row: WebhookRow,
        secret: &str,
    ) -> Result<WebhookRow> {
        let webhook = &row.webhook;
        let all = webhooks::list(&mut tx, &caller.project, true).await?;
        let is_new = all.iter().all(|other| other.webhook.id != webhook.id);
        let siblings = all.iter().filter(|other| other.webhook.project_id == webhook.project_id);
        if is_new && siblings.count() >= WEBHOOKS_PER_PROJECT {
            return Err(Code::QuotaExceeded.because(format!(
                "the project has {WEBHOOKS_PER_PROJECT} webhooks, which is the limit; delete some"
            )));
        }
        row.sealed = self.db.vault.seal(label(webhook), secret.into())?;
        webhooks::put(&mut tx, &row).await?;
        let kind = if is_new { EventType::WebhookCreated } else { EventType::WebhookUpdated };
        record(&mut tx, kind, &row.webhook, caller).await?;
        tx.commit().await.sql().map(|()| row)
    }

    pub(super) fn secret_of(&self, row: &WebhookRow) -> Result<String> {
        self.db.vault.open(label(&row.webhook), row.sealed.clone()).ok_or_else(|| {
            Code::Internal.because("its secret does not decrypt with secrets.key; create it again")
        })
    }
}
