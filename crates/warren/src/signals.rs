//! The signals that ask a command-line program to stop. Once [`Signals`] exists they no longer
//! end the process, so whatever waits after that must wait for them too.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use anyhow::Result;
use libc::{SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::status::Status;

/// How long [`Signals::defer`] shields a request whose cancellation could leak a resource.
const GRACE: Duration = Duration::from_secs(5);

/// As an error, it ends the program quietly, with the status that a shell gives for the signal.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("stopped by signal {0}")]
pub(crate) struct Caught(pub i32);

impl Caught {
    pub(crate) const CLOSED_PIPE: Self = Self(SIGPIPE);

    pub(crate) fn status(self) -> Status {
        128 + self.0 as Status
    }
}

pub(crate) struct Signals(Vec<(i32, Signal)>);

impl Signals {
    pub(crate) fn catch() -> Result<Self> {
        let numbers =
            [SIGINT, SIGTERM, SIGQUIT].into_iter().chain((!under_nohup()).then_some(SIGHUP));
        let streams = numbers.map(|number| Ok((number, signal(SignalKind::from_raw(number))?)));
        Ok(Self(streams.collect::<Result<_>>()?))
    }

    pub(crate) async fn next(&mut self) -> Caught {
        poll_fn(|context| {
            let mut streams = self.0.iter_mut();
            let arrived = streams.find_map(|(number, stream)| {
                stream.poll_recv(context).is_ready().then_some(*number)
            });
            arrived.map_or(Poll::Pending, |number| Poll::Ready(Caught(number)))
        })
        .await
    }

    /// Cancels `work` when a signal arrives.
    pub(crate) async fn interrupt<T>(
        &mut self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            signal = self.next() => Err(signal.into()),
            outcome = work => outcome,
        }
    }

    /// Like `interrupt`, but only after [`GRACE`]. If `work` ends sooner, the signal stays pending.
    pub(crate) async fn defer<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        match tokio::time::timeout(GRACE, &mut work).await {
            Ok(outcome) => outcome,
            Err(_) => self.interrupt(work).await,
        }
    }
}

fn under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = ignored.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & (1 << (SIGHUP - 1)) != 0)
}
