//! Tasks that end with their connection, or with their VM.

use tokio_util::sync::CancellationToken;

/// Runs `work` in a task. Once `closing` is cancelled, it is dropped without being polled again.
pub(crate) fn spawn_until(closing: &CancellationToken, work: impl Future + Send + 'static) {
    let closed = closing.clone().cancelled_owned();
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = closed => {}
            _ = work => {}
        }
    });
}

/// Ties hyper's tasks to their connection.
#[derive(Clone)]
pub(crate) struct Executor(pub CancellationToken);

impl<F: Future + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, work: F) {
        spawn_until(&self.0, work);
    }
}
