//! The tasks that outlive the request which started them, so that a shutdown can wait for them.

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use warren_model::{Code, Result};

/// Clones share their tasks.
#[derive(Clone, Default)]
pub(crate) struct Tasks {
    tracker: TaskTracker,
    /// Cancelled when the server begins to stop.
    pub stopping: CancellationToken,
}

impl Tasks {
    /// A shutdown waits for this work to end.
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn(work);
    }

    /// A shutdown cancels this work.
    pub(crate) fn spawn_until_stopped(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn(self.stopping.clone().run_until_cancelled_owned(work));
    }

    /// Waits for `work`, which runs to its end even if the caller hangs up.
    pub(crate) async fn run_detached<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.tracker.spawn(work).await.map_err(|error| Code::Internal.because(error))?
    }

    pub(crate) async fn stop(&self) {
        self.stopping.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}
