//! A sandbox's most recent decisions, in memory, numbered from 1.

use std::collections::VecDeque;
use std::fmt;

use jiff::Timestamp;
use tokio::sync::watch;
use warren_model::Decision;
pub(crate) use warren_model::DecisionKind as Kind;

use crate::limits;
use crate::verdict::Verdict;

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
    /// The number of the newest decision, or 0: the cursor from which to see only new ones.
    pub fn last(&self) -> u64 {
        last(&self.0.borrow())
    }

    /// Up to `limit` decisions numbered above `after`. A cursor beyond the end can only be from
    /// before a restart, and reads from the beginning.
    pub fn page(&self, after: u64, limit: usize) -> Page {
        let kept = self.0.borrow();
        let after = if after > last(&kept) { 0 } else { after };
        let unseen = kept.iter().skip_while(|decision| decision.seq <= after);
        let decisions: Vec<_> = unseen.take(limit).cloned().collect();
        Page {
            next: decisions.last().map_or(after, |decision| decision.seq),
            missed: decisions.first().map_or(0, |decision| decision.seq - after - 1),
            decisions,
        }
    }

    /// Like [`Log::page`], but waits until there is something to return. Safe to cancel.
    pub async fn follow(&self, after: u64, limit: usize) -> Page {
        let after = if after > self.last() { 0 } else { after };
        // This fails only once the sender is gone, and `self` is the sender.
        let _ = self.0.subscribe().wait_for(|kept| last(kept) > after).await;
        self.page(after, limit)
    }

    pub(crate) fn record(
        &self,
        kind: Kind,
        host: impl fmt::Display,
        port: Option<u16>,
        verdict: &Verdict,
    ) {
        let Verdict { reason, rule, allow, detail } = verdict.clone();
        let (host, allowed) = (host.to_string(), reason.is_allowed());
        self.0.send_modify(|kept| {
            let (seq, time) = (last(kept) + 1, Timestamp::now());
            if kept.len() == limits::DECISIONS {
                kept.pop_front();
            }
            let decision =
                Decision { seq, time, kind, host, port, allowed, reason, rule, allow, detail };
            kept.push_back(decision);
        });
    }
}

fn last(kept: &VecDeque<Decision>) -> u64 {
    kept.back().map_or(0, |decision| decision.seq)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(log: &Log) {
        log.record(Kind::Dns, "example.com", None, &Verdict::not_allowed("example.com".into()));
    }

    #[test]
    fn a_full_log_drops_the_oldest_and_says_so() {
        let log = Log::default();
        (0..limits::DECISIONS + 5).for_each(|_| record(&log));
        let first = log.page(2, 10);
        assert_eq!((first.missed, first.decisions[0].seq, first.next), (3, 6, 15));
        let rest = log.page(first.next, usize::MAX);
        assert_eq!((rest.missed, rest.decisions.len()), (0, limits::DECISIONS - 10));
    }

    #[tokio::test]
    async fn a_follower_wakes_for_the_next_decision_even_with_a_cursor_from_before_a_restart() {
        let log = Log::default();
        let (fresh, stale, ()) =
            tokio::join!(biased; log.follow(0, 9), log.follow(77, 9), async { record(&log) });
        assert_eq!((fresh.next, stale.next), (1, 1));
    }
}
