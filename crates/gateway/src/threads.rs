//! One sandbox's share of the threads that may block.

use std::io;
use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::limits;

#[derive(Clone)]
pub(crate) struct Threads(Arc<Semaphore>);

impl Default for Threads {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(limits::THREADS)))
    }
}

impl Threads {
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let turn = self.0.clone().acquire_owned().await.map_err(io::Error::other)?;
        let thread = tokio::task::spawn_blocking(move || {
            // The thread holds the permit, since it keeps running even if the guest hangs up.
            let _turn = turn;
            work()
        });
        thread.await?
    }
}
