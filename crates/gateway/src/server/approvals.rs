//! Asks a person about what the policy holds, and keeps a guest from flooding them.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};
use warren_model::Held;

use super::Owner;
use crate::limits::{APPROVALS, UNANSWERED, UNANSWERED_INTERVAL};
use crate::verdict::{Reason, Verdict};

pub(super) struct Approvals {
    owner: Arc<dyn Owner>,
    pending: Semaphore,
    /// A leaky bucket, as the time at which it will be empty. A guest that asks and hangs up never
    /// has many pending, yet would fill the events.
    empty_at: Mutex<Instant>,
}

impl Approvals {
    pub(super) fn new(owner: Arc<dyn Owner>) -> Self {
        Self { owner, pending: Semaphore::new(APPROVALS), empty_at: Instant::now().into() }
    }

    pub(super) async fn ask(&self, held: Held, limit: Duration) -> Verdict {
        let Ok(_pending) = self.pending.try_acquire() else {
            let detail = format!("{APPROVALS} requests are waiting for approval already");
            return Verdict::new(Reason::ApprovalLimit, detail);
        };
        if !self.add_unanswered() {
            let detail = "too many requests for approval have gone unanswered; try again later";
            return Verdict::new(Reason::ApprovalLimit, detail);
        }
        let what = match (&held.method, &held.path) {
            (Some(method), Some(path)) => format!("{method} {path}"),
            _ => "the connection".into(),
        };
        let asking = self.owner.ask(held, Timestamp::now() + limit);
        match timeout(limit, asking).await {
            Ok(Ok(is_approved)) => {
                *self.empty_at.lock() -= UNANSWERED_INTERVAL;
                match is_approved {
                    true => Verdict::new(Reason::Approved, format!("a person approved {what}")),
                    false => {
                        Verdict::new(Reason::ApprovalDenied, format!("a person denied {what}"))
                    }
                }
            }
            Ok(Err(error)) => {
                Verdict::new(Reason::InternalError, format!("nobody can be asked: {error}"))
            }
            Err(_) => {
                let detail = format!("in {} s, nobody approved {what}", limit.as_secs());
                Verdict::new(Reason::ApprovalExpired, detail)
            }
        }
    }

    fn add_unanswered(&self) -> bool {
        let (mut empty_at, now) = (self.empty_at.lock(), Instant::now());
        let then = (*empty_at).max(now) + UNANSWERED_INTERVAL;
        let fits = then - now <= UNANSWERED_INTERVAL * UNANSWERED;
        if fits {
            *empty_at = then;
        }
        fits
    }
}
