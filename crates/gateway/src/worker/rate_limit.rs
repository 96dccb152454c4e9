//! A rate limit shared by all of a sandbox's connections.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, Sleep, sleep_until};

/// The most idle time that can be saved up and spent as a burst.
const BURST: Duration = Duration::from_millis(250);

/// The rate in bytes a second, and the time at which the bytes so far are within that rate.
#[derive(Default)]
pub(crate) struct RateLimiter(Mutex<Option<(u64, Instant)>>);

impl RateLimiter {
    pub(crate) fn set(&self, bytes_per_s: Option<u64>) {
        let mut rate_limiter = self.0.lock();
        let paid_at = rate_limiter.map_or_else(Instant::now, |(_, paid_at)| paid_at);
        *rate_limiter = bytes_per_s.map(|rate| (rate.max(1), paid_at));
    }
}

/// The delay that one direction of one connection must wait out before its next transfer.
#[derive(Default)]
pub(crate) struct Delay(Option<Pin<Box<Sleep>>>);

impl Delay {
    pub(crate) fn poll_paid(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(sleep) = &mut self.0 {
            ready!(sleep.as_mut().poll(cx));
        }
        self.0 = None;
        Poll::Ready(())
    }

    pub(crate) fn incur(&mut self, rate_limiter: &RateLimiter, bytes: usize) {
        if let Some((rate, paid_at)) = &mut *rate_limiter.0.lock() {
            let now = Instant::now();
            let from = (*paid_at).max(now.checked_sub(BURST).unwrap_or(now));
            *paid_at = from + Duration::from_secs_f64(bytes as f64 / *rate as f64);
            self.0 = (*paid_at > now).then(|| Box::pin(sleep_until(*paid_at)));
        }
    }
}
