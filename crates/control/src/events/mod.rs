//! Reading events, and sending them on. Each part writes its own, through `tables::events`.

mod delivery;
mod e2b;
mod reader;
mod webhooks;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::watch;
use warren_model::limits::EVENT_RETENTION_DAYS;
use warren_model::{Event, Result};
use warren_recipe::AddressRule;

pub use self::e2b::{E2bQuery, E2bWebhook};
pub use self::reader::{EventQuery, EventReader};
use crate::database::Database;
use crate::db::{Lock, Sql, now};
use crate::tables::events::{self, Numbered, Selection};
use crate::tasks::Tasks;

const DAY_MS: i64 = 24 * 3_600_000;
const LOGGED_AT_ONCE: u32 = 1000;

/// By type and cause.
pub type EventCounts = HashMap<(String, String), u64>;

pub struct Events {
    db: Arc<Database>,
    tasks: Tasks,
    /// Where webhooks may be sent.
    addresses: AddressRule,
    retention_days: AtomicU32,
    /// The highest `seq` that this process has seen.
    head: watch::Sender<i64>,
    logged_seq: AtomicI64,
    counts: Mutex<EventCounts>,
    /// The webhooks that this process is delivering to.
    delivering: Mutex<HashSet<String>>,
}

impl Events {
    pub(crate) fn new(db: Arc<Database>, tasks: Tasks, addresses: AddressRule, head: i64) -> Self {
        let (counts, delivering) = Default::default();
        let (retention_days, logged_seq) = (EVENT_RETENTION_DAYS.into(), head.into());
        let head = watch::Sender::new(head);
        Self { db, tasks, addresses, retention_days, head, logged_seq, counts, delivering }
    }

    pub fn keep_for(&self, days: u32) {
        self.retention_days.store(days, Relaxed);
    }

    /// The events that this process has logged since the last call.
    pub fn take_counts(&self) -> EventCounts {
        std::mem::take(&mut self.counts.lock())
    }

    /// The `seq` at or below which all that has been committed by now can be read.
    async fn head(&self) -> Result<i64> {
        let (mut head, any_unnumbered) = events::head(&mut *self.db.read().await?).await?;
        if any_unnumbered {
            let mut tx = self.db.write_with(&[Lock::Events]).await?;
            events::number_committed(&mut tx).await?;
            head = events::head(&mut tx).await?.0;
            tx.commit().await.sql()?;
        }
        self.head.send_if_modified(|known| std::mem::replace(known, head.max(*known)) < head);
        Ok(head)
    }

    /// Wakes the readers of new events. The leader also logs them, and sends them to webhooks.
    pub(crate) async fn pass_on(self: &Arc<Self>, is_leader: bool) -> Result<()> {
        let head = self.head().await?;
        if !is_leader {
            self.logged_seq.store(head, Relaxed);
            return Ok(());
        }
        while let logged = self.logged_seq.load(Relaxed)
            && logged < head
        {
            let (mut db, all) = (self.db.read().await?, Selection::default());
            let new = events::list(&mut db, &all, logged, head, LOGGED_AT_ONCE).await?;
            new.iter().for_each(|numbered| self.log(numbered));
            self.logged_seq.store(new.last().map_or(head, |last| last.seq), Relaxed);
        }
        self.start_deliveries(head).await
    }

    fn log(&self, Numbered { event, is_routine, .. }: &Numbered) {
        let (Event { kind, project_id, sandbox_id, key_id, .. }, cause) = (event, event.cause());
        let labels = (kind.clone(), cause.unwrap_or("request").to_owned());
        *self.counts.lock().entry(labels).or_default() += 1;
        if !is_routine {
            let (project, sandbox) = (project_id.as_deref(), sandbox_id.as_deref());
            tracing::info!(
                r#type = kind,
                project,
                sandbox,
                key = key_id.as_deref(),
                cause,
                "event"
            );
        }
    }

    pub(crate) async fn forget_old(&self) -> Result<()> {
        for (routine, days) in [(true, 1), (false, self.retention_days.load(Relaxed))] {
            let before = now() - i64::from(days) * DAY_MS;
            events::forget_before(&mut *self.db.autocommit().await?, routine, before).await?;
        }
        Ok(())
    }
}
