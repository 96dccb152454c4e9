//! Tells the server what one sandbox has done, in batches, so that a guest cannot flood it.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use warren_model::{Decision, Outside};
use warren_privsep::Link;

use crate::limits;
use crate::messages::{NetworkId, Report, ToServer};
use crate::verdict::{Kind, Verdict};

/// How long a decision waits for others. A reader of the log flushes it sooner.
const BATCH_TIME: Duration = Duration::from_millis(100);
/// The least time between reports. What left the sandbox must arrive before the next step begins.
const GAP: Duration = Duration::from_millis(1);
/// More than a step records, so that the step can tell that it has missed some.
const OUTSIDE_ENTRIES: usize = 2 * warren_model::limits::STEP_OUTSIDE_ENTRIES;

pub(crate) struct Reporter {
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

struct Shared {
    network: NetworkId,
    link: Arc<Link>,
    unreported: Mutex<Unreported>,
    sent_bytes: AtomicU64,
    has_news: Notify,
    is_urgent: Notify,
}

#[derive(Default)]
struct Unreported {
    dropped: u64,
    decisions: VecDeque<Decision>,
    outside: Vec<Outside>,
}

impl Reporter {
    pub(super) fn new(network: NetworkId, link: Arc<Link>) -> Self {
        let (unreported, sent_bytes, has_news, is_urgent) = Default::default();
        let shared =
            Arc::new(Shared { network, link, unreported, sent_bytes, has_news, is_urgent });
        let task = tokio::spawn(shared.clone().keep_reporting());
        Self { shared, _task: AbortOnDropHandle::new(task) }
    }

    pub(super) fn decision(
        &self,
        kind: Kind,
        host: impl fmt::Display,
        port: Option<u16>,
        verdict: &Verdict,
    ) {
        let Verdict { reason, rule, allow, detail } = verdict.clone();
        let (host, allowed, time) = (host.to_string(), reason.is_allowed(), Timestamp::now());
        let mut unreported = self.shared.unreported.lock();
        if unreported.decisions.len() == limits::DECISIONS {
            unreported.decisions.pop_front();
            unreported.dropped += 1;
        }
        let decision =
            Decision { seq: 0, time, kind, host, port, allowed, reason, rule, allow, detail };
        unreported.decisions.push_back(decision);
        self.shared.has_news.notify_one();
    }

    /// For a request that may write, or bytes that are not inspected.
    pub(super) fn outside(&self, outside: &Outside) {
        let unreported = &mut self.shared.unreported.lock().outside;
        if unreported.len() < OUTSIDE_ENTRIES && !unreported.contains(outside) {
            unreported.push(outside.clone());
            self.shared.is_urgent.notify_one();
            self.shared.has_news.notify_one();
        }
    }

    pub(super) fn sent(&self, bytes: usize) {
        self.shared.sent_bytes.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    pub(super) fn flush(&self) {
        self.shared.send();
    }
}

impl Shared {
    async fn keep_reporting(self: Arc<Self>) {
        loop {
            self.has_news.notified().await;
            let _ = timeout(BATCH_TIME, self.is_urgent.notified()).await;
            self.send();
            // Waiting for this keeps reports from piling up before a server that is busy.
            let _ =
                self.link.call::<()>(&(self.network, ToServer::Report(Report::default()))).await;
            sleep(GAP).await;
        }
    }

    /// Sends under the lock, so that reports keep their order.
    fn send(&self) {
        let mut unreported = self.unreported.lock();
        let Unreported { dropped, decisions, outside } = std::mem::take(&mut *unreported);
        let sent_bytes = self.sent_bytes.swap(0, Ordering::Relaxed);
        let report = Report { dropped, decisions: decisions.into(), outside, sent_bytes };
        self.link.tell(&(self.network, ToServer::Report(report)), Vec::new());
    }
}
