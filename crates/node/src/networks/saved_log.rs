//! Copies a sandbox's decisions from its network's log to the record store, in batches.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use warren_gateway::{Network, Page};
use warren_model::{Code, Result, SandboxId};
use warren_node_api::RecordStore;

/// How long a decision that nobody has read may wait, and so what a crash can lose.
const BATCH_TIME: Duration = Duration::from_secs(1);

pub(crate) struct SavedLog {
    sandbox: SandboxId,
    network: Network,
    records: Arc<dyn RecordStore>,
    progress: Mutex<Progress>,
}

/// The record store numbers decisions anew, since it also has those of earlier servers and nodes.
#[derive(Clone, Copy, Default)]
struct Progress {
    cursor: u64,
    stored_seq: u64,
}

impl SavedLog {
    pub(super) fn new(sandbox: SandboxId, network: Network, records: Arc<dyn RecordStore>) -> Self {
        Self { sandbox, network, records, progress: Mutex::default() }
    }

    /// Never returns.
    pub(super) async fn keep_saving(self: Arc<Self>) {
        loop {
            let cursor = self.progress.lock().await.cursor;
            self.network.log().follow(cursor, 1).await;
            sleep(BATCH_TIME).await;
            if let Err(error) = self.save().await {
                tracing::debug!(%error, "a sandbox's newest decisions are not saved yet");
            }
        }
    }

    /// Saves all that the gateway has decided. If that is nothing numbered above `after`, it first
    /// waits up to `wait` for more.
    pub(crate) async fn settle(&self, after: u64, wait: Duration) -> Result<()> {
        self.network.flush().await;
        let Progress { cursor, stored_seq } = *self.progress.lock().await;
        if stored_seq <= after && !wait.is_zero() {
            let _ = timeout(wait, self.network.log().follow(cursor, 1)).await;
        }
        self.save().await
    }

    async fn save(&self) -> Result<()> {
        let mut progress = self.progress.lock().await;
        let Page { decisions, next, missed } = self.network.log().page(progress.cursor, usize::MAX);
        if decisions.is_empty() {
            return Ok(());
        }
        match self.records.save_decisions(&self.sandbox, missed, decisions).await {
            Ok(stored_seq) => *progress = Progress { cursor: next, stored_seq },
            // The sandbox is no longer this node's.
            Err(error) if matches!(error.code, Code::NodeUnavailable | Code::SandboxNotFound) => {
                progress.cursor = next;
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
