//! One commit for a whole fork. Each copy has its own task, so those that start from the same
//! checkpoint wait for each other here, and the last to launch stores them all.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use warren_model::{CheckpointId, Result};
use warren_node_api::{RecordStore, StateUpdate};

/// A copy's VM is not watched while it waits, so a slower fork takes several commits.
const WAIT_LIMIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Batches(Mutex<HashMap<CheckpointId, Weak<Batch>>>);

#[derive(Default)]
struct Batch {
    /// Each copy that is still launching holds a receiver.
    launching: watch::Sender<()>,
    /// The sender is told once its update is stored, and dropped if that fails.
    updates: Mutex<Vec<(StateUpdate, oneshot::Sender<()>)>>,
}

/// A copy's place in its batch. The others wait until it is used or dropped.
pub(crate) struct Member {
    batch: Arc<Batch>,
    launching: watch::Receiver<()>,
}

impl Batches {
    pub(crate) fn join(&self, checkpoint: &CheckpointId) -> Member {
        let mut batches = self.0.lock();
        batches.retain(|_, batch| batch.strong_count() > 0);
        let batch = batches.get(checkpoint).and_then(Weak::upgrade).unwrap_or_default();
        batches.insert(checkpoint.clone(), Arc::downgrade(&batch));
        Member { launching: batch.launching.subscribe(), batch }
    }
}

impl Member {
    pub(crate) async fn write(self, records: &dyn RecordStore, update: StateUpdate) -> Result<()> {
        let (Self { batch, launching }, (sender, mut stored)) = (self, oneshot::channel());
        batch.updates.lock().push((update.clone(), sender));
        drop(launching);
        let stored = tokio::select! {
            stored = &mut stored => stored,
            _ = tokio::time::timeout(WAIT_LIMIT, batch.launching.closed()) => {
                let (updates, senders): (Vec<_>, Vec<_>) = batch.updates.lock().drain(..).unzip();
                let is_stored = !updates.is_empty() && records.write_all(updates).await.is_ok();
                senders.into_iter().filter(|_| is_stored).for_each(|sender| _ = sender.send(()));
                stored.await
            }
        };
        // One refusal fails the whole commit. Alone, each copy gets its own answer.
        if stored.is_ok() { Ok(()) } else { records.write(update).await }
    }
}
