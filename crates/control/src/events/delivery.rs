//! Sending events to webhooks: in order, at least once, and with a task for each webhook, so that
//! a slow receiver delays only itself.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use reqwest::Url;
use ring::hmac::{self, HMAC_SHA256};
use warren_model::{Code, Event, EventType, Result};
use warren_recipe::{DialError, Dialler};

use super::Events;
use super::webhooks::SECRET_PREFIX;
use crate::db::{json, within_limit};
use crate::tables::events::{self, Selection};
use crate::tables::webhooks::{self, WebhookRow};

const ANSWER_LIMIT: Duration = Duration::from_secs(15);
/// The shortest and the longest wait before a retry.
const RETRY_MS: (i64, i64) = (1000, 5 * 60_000);
/// Progress is stored after this many, so a crash repeats no more than that.
const BATCH: u32 = 20;

pub(super) struct Signed {
    pub headers: Vec<(&'static str, String)>,
    pub body: String,
}

/// By the Standard Webhooks specification.
fn sign(event: &Event, secret: &str) -> Result<Signed> {
    let (body, time) = (json(event)?, Timestamp::now().as_second().to_string());
    let key = BASE64_STANDARD.decode(secret.trim_start_matches(SECRET_PREFIX));
    let key = hmac::Key::new(HMAC_SHA256, &key.map_err(|error| Code::Internal.because(error))?);
    let tag = hmac::sign(&key, format!("{}.{time}.{body}", event.id).as_bytes());
    let headers = vec![
        ("webhook-id", event.id.clone()),
        ("webhook-timestamp", time),
        ("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(tag))),
    ];
    Ok(Signed { headers, body })
}

/// A redirect is a failure, and the reply's body is never read.
async fn post(dialler: &mut Dialler, url: &Url, signed: Signed) -> Result<(), DialError> {
    let request = dialler.client(url).await?.post(url.clone()).timeout(ANSWER_LIMIT);
    let request = request.header("content-type", "application/json").body(signed.body);
    let request =
        signed.headers.into_iter().fold(request, |it, (name, value)| it.header(name, value));
    match request.send().await?.status() {
        status if status.is_success() => Ok(()),
        status => Err(DialError::Unreachable(format!("the receiver answered {status}"))),
    }
}

impl Events {
    pub(super) async fn start_deliveries(self: &Arc<Self>, head: i64) -> Result<()> {
        let due = webhooks::due(&mut *self.db.read().await?, head).await?;
        for id in due.into_iter().filter(|id| self.delivering.lock().insert(id.clone())) {
            let this = self.clone();
            self.tasks.spawn_until_stopped(async move {
                if let Err(error) = this.deliver(&id, head).await {
                    tracing::warn!(webhook = id, %error, "a delivery will be tried again");
                }
                this.delivering.lock().remove(&id);
            });
        }
        Ok(())
    }

    /// Sends the events up to `head`, unless one fails.
    async fn deliver(&self, id: &str, head: i64) -> Result<()> {
        let mut dialler = Dialler::new(self.addresses.clone());
        while let Some((row, batch)) = within_limit(self.next_batch(id, head)).await? {
            let (mut delivered, mut failure) = (row.delivered_seq, None);
            for numbered in &batch {
                failure = self.send(&mut dialler, &row, &numbered.event).await.err();
                if failure.is_some() {
                    break;
                }
                delivered = numbered.seq;
            }
            if failure.is_none() && batch.len() < BATCH as usize {
                delivered = head;
            }
            let noting = async {
                let mut db = self.db.autocommit().await?;
                webhooks::note_delivered(&mut db, id, delivered).await?;
                let Some(error) = failure else { return Ok(()) };
                webhooks::note_failure(&mut db, id, &error.detail, RETRY_MS).await.and(Err(error))
            };
            within_limit(noting).await?;
        }
        Ok(())
    }

    /// Reads the webhook again too, since it may have been changed or deleted.
    async fn next_batch(
        &self,
        id: &str,
        head: i64,
    ) -> Result<Option<(WebhookRow, Vec<events::Numbered>)>> {
        let mut db = self.db.read().await?;
        let row = webhooks::get(&mut db, id).await?;
        let Some(row) = row.filter(|row| row.enabled && row.delivered_seq < head) else {
            return Ok(None);
        };
        let selection = Selection {
            project: row.webhook.project_id.clone(),
            types: EventType::matching(&row.webhook.types)?,
            lifecycle_only: row.e2b_name.is_some(),
            ..Selection::default()
        };
        let batch = events::list(&mut db, &selection, row.delivered_seq, head, BATCH).await?;
        Ok(Some((row, batch)))
    }

    async fn send(&self, dialler: &mut Dialler, row: &WebhookRow, event: &Event) -> Result<()> {
        let secret = self.secret_of(row)?;
        let signed = match row.e2b_name {
            Some(_) => within_limit(self.sign_as_e2b(&row.webhook, event, &secret)).await?,
            None => sign(event, &secret)?,
        };
        let url = Url::parse(&row.webhook.url).map_err(|error| Code::Internal.because(error))?;
        post(dialler, &url, signed).await.map_err(|error| match error {
            DialError::Refused(error) => error,
            DialError::Unreachable(cause) => Code::Interrupted.because(cause),
        })
    }
}
