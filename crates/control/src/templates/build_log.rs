//! One build's events, in memory. A reader never slows the build: the oldest are dropped instead.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use warren_model::{BuildEvent, BuildLog, Code, Paging, Result};
use warren_node_api::BuildVm;
use warren_recipe::Event;

const KEPT_BYTES: usize = 1 << 20;
/// A longer line is split.
const LINE_BYTES: usize = 4 << 10;
const REFUSALS_NOTED: usize = 10;

#[derive(Default)]
pub(super) struct Log(watch::Sender<Kept>);

#[derive(Default, Serialize, Deserialize)]
struct Kept {
    events: VecDeque<BuildEvent>,
    bytes: usize,
    dropped: u64,
    /// Output that has not reached the end of its line.
    partial: Vec<u8>,
    download_percent: Option<u64>,
    refusals_noted: BTreeSet<String>,
    ended: bool,
}

impl Kept {
    fn end(&self) -> u64 {
        self.dropped + self.events.len() as u64
    }

    fn push(&mut self, event: BuildEvent) {
        self.bytes += weight(&event);
        self.events.push_back(event);
        while self.bytes > KEPT_BYTES
            && let Some(oldest) = self.events.pop_front()
        {
            self.bytes -= weight(&oldest);
            self.dropped += 1;
        }
    }

    fn end_line(&mut self) {
        if !self.partial.is_empty() {
            let line = String::from_utf8_lossy(&std::mem::take(&mut self.partial)).into_owned();
            self.push(BuildEvent::Output { line });
        }
    }
}

fn weight(event: &BuildEvent) -> usize {
    size_of::<BuildEvent>()
        + match event {
            BuildEvent::Step { summary: text, .. }
            | BuildEvent::Output { line: text }
            | BuildEvent::Note { message: text } => text.len(),
            BuildEvent::Cached | BuildEvent::Download { .. } => 0,
        }
}

impl Log {
    pub(super) fn report(&self, event: Event<'_>) {
        match event {
            Event::Step { number, total, summary } => {
                self.push(BuildEvent::Step { number, total, summary: summary.into() });
            }
            Event::Cached => self.push(BuildEvent::Cached),
            Event::Download { bytes, total } => {
                self.0.send_if_modified(|kept| {
                    let percent = (bytes * 100).checked_div(total);
                    let moved = std::mem::replace(&mut kept.download_percent, percent) != percent;
                    if moved {
                        kept.push(BuildEvent::Download { bytes, total });
                    }
                    moved
                });
            }
            Event::Output(bytes) => self.output(bytes),
            Event::Warning(message) => self.note(message),
        }
    }

    /// A carriage return ends a line too, so that a program's progress bar is seen to move.
    pub(super) fn output(&self, bytes: &[u8]) {
        self.0.send_modify(|kept| {
            for &byte in bytes {
                let starts_character = byte & 0xc0 != 0x80;
                let is_full =
                    kept.partial.len() >= LINE_BYTES + if starts_character { 0 } else { 3 };
                if is_full || matches!(byte, b'\n' | b'\r') {
                    kept.end_line();
                }
                if !matches!(byte, b'\n' | b'\r') {
                    kept.partial.push(byte);
                }
            }
        });
    }

    pub(super) fn note(&self, message: &str) {
        self.push(BuildEvent::Note { message: message.into() });
    }

    /// Logs the gateway's refusals, which the step itself sees only as a name that does not
    /// resolve.
    pub(super) async fn note_refusals(&self, build_vm: &dyn BuildVm) {
        let refusals: BTreeSet<_> = (build_vm.refusals().await.into_iter().flatten())
            .map(|decision| match decision.allow {
                Some(entry) => {
                    format!("the gateway refused {}; to permit it, allow {entry}", decision.host)
                }
                None => format!("the gateway refused {}: {}", decision.host, decision.detail),
            })
            .collect();
        self.0.send_modify(|kept| {
            for message in refusals {
                if kept.refusals_noted.len() < REFUSALS_NOTED
                    && kept.refusals_noted.insert(message.clone())
                {
                    kept.end_line();
                    kept.push(BuildEvent::Note { message });
                }
            }
        });
    }

    pub(super) fn refusals(&self) -> BTreeSet<String> {
        self.0.borrow().refusals_noted.clone()
    }

    fn push(&self, event: BuildEvent) {
        self.0.send_modify(|kept| {
            kept.end_line();
            kept.push(event);
        });
    }

    pub(super) fn end(&self) {
        self.0.send_modify(|kept| {
            kept.end_line();
            kept.ended = true;
        });
    }

    /// The number of events so far, including dropped ones.
    pub(super) fn length(&self) -> u64 {
        self.0.borrow().end()
    }

    pub(super) fn to_json(&self) -> Result<String> {
        crate::db::json(&*self.0.borrow())
    }

    /// Loads a shared log. It counts as unfinished until `end` is called.
    pub(super) fn from_json(json: &str) -> Result<Self> {
        let kept = serde_json::from_str(json).map_err(|error| Code::Internal.because(error))?;
        Ok(Self(watch::Sender::new(Kept { ended: false, partial: Vec::new(), ..kept })))
    }

    pub(super) fn has_ended(&self) -> bool {
        self.0.borrow().ended
    }

    pub(super) async fn page(&self, paging: &Paging, wait: Duration) -> Result<BuildLog> {
        let limit = paging.checked_limit()? as usize;
        let cursor = paging.cursor.as_deref().map_or(Some(0), |cursor| cursor.parse().ok());
        let cursor = cursor.filter(|&cursor| cursor <= self.0.borrow().end()).ok_or_else(|| {
            Code::InvalidRequest
                .because("`cursor` is not one of this log's; pass a `next_cursor` unchanged")
        })?;
        let mut changes = self.0.subscribe();
        let news =
            async { changes.wait_for(|kept| kept.ended || kept.end() > cursor).await.is_ok() };
        let _ = tokio::time::timeout(wait, news).await;

        let kept = self.0.borrow();
        let first = cursor.max(kept.dropped);
        let items: Vec<_> =
            kept.events.iter().skip((first - kept.dropped) as usize).take(limit).cloned().collect();
        let next = first + items.len() as u64;
        let next_cursor = (!kept.ended || next < kept.end()).then(|| next.to_string());
        Ok(BuildLog { items, next_cursor, missed: first - cursor })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_flood_drops_the_oldest_lines_and_splits_no_character() {
        let log = Log::default();
        "€".repeat(KEPT_BYTES / 2).as_bytes().chunks(1000).for_each(|chunk| log.output(chunk));
        log.output(b"\r\nlast");
        log.end();
        let paging = Paging { limit: Some(1000), cursor: None };
        let page = log.page(&paging, Duration::ZERO).await.unwrap();
        assert!(page.missed > 0 && page.next_cursor.is_none());
        assert!(page.items.iter().map(weight).sum::<usize>() <= KEPT_BYTES);
        assert!(!format!("{:?}", page.items).contains(char::REPLACEMENT_CHARACTER));
        assert_eq!(page.items.last(), Some(&BuildEvent::Output { line: "last".into() }));
    }
}
