//! Sends steps to the record store, in batches and off their own path.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use warren_model::Result;

use super::state::State;
use super::{History, Vm};

/// What is not urgent waits this long, to share a commit with the next step's beginning.
const DELAY: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const BATCH: usize = 100;

impl History {
    /// Runs for as long as the VM is the sandbox's.
    pub(super) async fn keep_saving(self: Arc<Self>, vm: Arc<Vm>) {
        // The first step tries again.
        let _ = self.load(&vm).await;
        while self.has_more(&vm).await {
            if let Err(error) = self.save().await {
                tracing::warn!(%error, "the sandbox's newest steps are not saved yet");
                vm.gone.run_until_cancelled(sleep(RETRY_INTERVAL)).await;
            }
        }
        // The sandbox may have been deleted.
        let _ = self.save().await;
    }

    async fn has_more(&self, vm: &Vm) -> bool {
        let due = async {
            self.until(|state| state.unsaved().next().is_some()).await;
            let _ = timeout(DELAY, self.urgent.notified()).await;
        };
        vm.gone.run_until_cancelled(due).await.is_some() && !vm.gone.is_cancelled()
    }

    /// Saves the steps that have changed by now.
    pub(crate) async fn save(&self) -> Result<()> {
        let _turn = self.saving.lock().await;
        let unsaved = |state: &State| {
            Vec::from_iter(state.unsaved().map(|(record, revision)| (record.clone(), revision)))
        };
        let unsaved = unsaved(&self.state.borrow());
        for batch in unsaved.chunks(BATCH) {
            let records = batch.iter().map(|(record, _)| record.clone()).collect();
            self.records.save_steps(&self.sandbox, records).await?;
            let saved =
                Vec::from_iter(batch.iter().map(|(record, revision)| (record.n, *revision)));
            self.change(|state| state.note_saved(&saved));
        }
        Ok(())
    }
}
