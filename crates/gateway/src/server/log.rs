//! A network's most recent decisions, in memory, numbered from 1.

use std::collections::VecDeque;

use tokio::sync::watch;
use warren_model::Decision;

use crate::limits;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Page {
    pub decisions: Vec<Decision>,
    /// The cursor for the next page.
    pub next: u64,
    /// How many decisions after the given cursor had already been dropped.
    pub missed: u64,
}

#[derive(Default)]
pub struct Log(watch::Sender<VecDeque<Decision>>);

impl Log {
    /// Up to `limit` decisions numbered above `after`.
    pub fn page(&self, after: u64, limit: usize) -> Page {
        let kept = self.0.borrow();
        let unseen = kept.iter().skip_while(|decision| decision.seq <= after);
        let decisions: Vec<_> = unseen.take(limit).cloned().collect();
        let next = decisions.last().map_or(after, |decision| decision.seq);
        Page { next, missed: next - after - decisions.len() as u64, decisions }
    }

    /// Like [`Log::page`], but waits until there is something to return. Safe to cancel.
    pub async fn follow(&self, after: u64, limit: usize) -> Page {
        // This fails only once the sender is gone, and `self` is the sender.
        let _ = self.0.subscribe().wait_for(|kept| last(kept) > after).await;
        self.page(after, limit)
    }

    /// Numbers the decisions, leaving a gap for those that were dropped before them.
    pub(super) fn append(&self, dropped: u64, decisions: Vec<Decision>) {
        self.0.send_if_modified(|kept| {
            let (first, is_news) = (last(kept).saturating_add(dropped) + 1, !decisions.is_empty());
            kept.extend(decisions.into_iter().zip(first..).map(|(it, seq)| Decision { seq, ..it }));
            kept.drain(..kept.len().saturating_sub(limits::DECISIONS));
            is_news
        });
    }
}

fn last(kept: &VecDeque<Decision>) -> u64 {
    kept.back().map_or(0, |decision| decision.seq)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_log_drops_the_oldest_and_says_so() {
        let decision = r#"{"seq": 0, "time": "2026-01-01T00:00:00Z", "kind": "dns", "host": "a",
                           "allowed": false, "reason": "denied", "detail": ""}"#;
        let (log, decision) = (Log::default(), serde_json::from_str::<Decision>(decision).unwrap());
        log.append(0, vec![decision.clone(); limits::DECISIONS + 5]);
        let first = log.page(2, 10);
        assert_eq!((first.missed, first.decisions[0].seq, first.next), (3, 6, 15));
        log.append(7, vec![decision]);
        let rest = log.page(first.next, usize::MAX);
        assert_eq!((rest.missed, rest.decisions.len()), (7, limits::DECISIONS - 9));
    }
}
