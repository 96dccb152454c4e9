//! Listing and following the events that a caller may see.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use warren_model::{Code, Event, EventType, IdKind, Page, Result, SandboxId};

use super::Events;
use crate::Caller;
use crate::tables::events::{self, Selection};
use crate::tables::sandboxes;

#[derive(Default)]
pub struct EventQuery {
    /// An id or a name, also of one that is deleted.
    pub sandbox: Option<String>,
    /// Empty for all.
    pub types: Vec<EventType>,
    /// The id of the event to go on from.
    pub cursor: Option<String>,
    pub newest_first: bool,
}

pub struct EventReader {
    events: Arc<Events>,
    pub(super) selection: Selection,
    cursor: Option<i64>,
}

impl Events {
    /// An admin reads every project's, unless the request names one.
    pub async fn reader(
        self: &Arc<Self>,
        caller: &Caller,
        query: EventQuery,
    ) -> Result<EventReader> {
        let EventQuery { sandbox, types, cursor, newest_first } = query;
        let head = self.head().await?;
        let cursor = match cursor {
            Some(id) => Some(events::seq_of(&mut *self.db.read().await?, &id, head).await?),
            None => None,
        };
        let sandbox = match sandbox {
            Some(reference) => Some(self.sandbox_called(caller, &reference).await?),
            None => caller.key.sandbox_id.clone(),
        };
        let project =
            (!caller.key.admin || caller.has_named_project).then(|| caller.project.clone());
        let selection = Selection { project, sandbox, types, newest_first, ..Selection::default() };
        Ok(EventReader { events: self.clone(), selection, cursor })
    }

    async fn sandbox_called(&self, caller: &Caller, reference: &str) -> Result<SandboxId> {
        let mut db = self.db.read().await?;
        let found = match sandboxes::find(&mut db, &caller.project, reference).await {
            _ if IdKind::Sandbox.matches(reference) => Some(reference.into()),
            Err(error) if error.code == Code::SandboxNotFound => {
                events::deleted_sandbox(&mut db, &caller.project, reference).await?
            }
            found => Some(found?.id),
        };
        found.filter(|id| caller.may_see(&caller.project, id)).ok_or_else(|| {
            Code::SandboxNotFound
                .because(format!("the project has no events of a sandbox {reference:?}"))
        })
    }
}

impl EventReader {
    /// The next events. If there are none, waits up to `wait` for one.
    pub async fn next(&mut self, limit: u32, wait: Duration) -> Result<Page<Event>> {
        let (deadline, mut heads) = (Instant::now() + wait, self.events.head.subscribe());
        loop {
            let head = *heads.borrow_and_update();
            let (after, until) = match self.selection.newest_first {
                true => (0, self.cursor.map_or(head, |seq| seq - 1)),
                false => (self.cursor.unwrap_or(0), head),
            };
            let mut db = self.events.db.read().await?;
            let found = events::list(&mut db, &self.selection, after, until, limit + 1).await?;
            drop(db);
            if let Some(last) = found.iter().take(limit as usize).next_back() {
                self.cursor = Some(last.seq);
            } else if !self.selection.newest_first {
                // So that the events which did not match are not searched again.
                self.cursor = Some(head);
                let waiting = timeout_at(deadline, heads.changed());
                if let Some(Ok(_)) = self.events.tasks.stopping.run_until_cancelled(waiting).await {
                    continue;
                }
            }
            let found = found.into_iter().map(|numbered| numbered.event).collect();
            return Ok(Page::cut(found, limit, |event| event.id.clone()));
        }
    }

    /// Once this is true, [`Self::next`] waits for nothing.
    pub fn is_stopping(&self) -> bool {
        self.events.tasks.stopping.is_cancelled()
    }
}
