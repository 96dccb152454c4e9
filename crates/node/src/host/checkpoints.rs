//! The host's checkpoints: fetching and holding them, and collecting the unused.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use warren_model::{CheckpointId, Code, IdKind, Result};
use warren_node_api::Captured;
use warren_store::{Checkpoint, Manifest};

use super::origin::Origin;
use super::{Host, MODULES_PREFIX, capture};
use crate::errors::{Explain, blocking};

impl Host {
    /// Sets where missing checkpoints are downloaded from. Only the first call counts.
    pub fn fetch_from(&self, origin: Arc<dyn Origin>) {
        self.origin.get_or_init(|| origin);
    }

    pub(super) async fn obtain(&self, id: &str) -> Result<Checkpoint> {
        let checkpoint = match (self.store.hold(id), self.origin.get()) {
            (Err(_), Some(origin)) => origin.fetch(id).await?,
            (held, _) => held.explain()?,
        };
        self.note_use(id);
        Ok(checkpoint)
    }

    pub(super) fn note_use(&self, checkpoint: &str) {
        if !checkpoint.starts_with(MODULES_PREFIX) {
            self.uses.lock().insert(checkpoint.into(), Instant::now());
        }
    }

    /// The checkpoints that have been used since the server started, the most recent first.
    pub fn recently_used(&self) -> Vec<CheckpointId> {
        let mut uses: Vec<_> = self.uses.lock().clone().into_iter().collect();
        uses.sort_by_key(|(_, used)| std::cmp::Reverse(*used));
        uses.into_iter().map(|(id, _)| id).collect()
    }

    /// Protects a checkpoint from the garbage collector. Its `stored_bytes` is reported as 0.
    pub(crate) async fn hold(&self, checkpoint: &str) -> Result<Captured> {
        let held = self.obtain(checkpoint).await?;
        blocking(move || Ok(Captured::new(held.clone(), &held.read().explain()?.0, 0))).await
    }

    pub(super) async fn manifest_of(&self, checkpoint: &str) -> Result<Manifest> {
        let (store, id) = (self.store.clone(), checkpoint.to_owned());
        blocking(move || Ok(store.hold(&id).and_then(|held| held.read()).explain()?.0)).await
    }

    pub(crate) async fn empty_disk(&self) -> Result<Captured> {
        let (store, scratch) = (self.store.clone(), self.guest_directory.clone());
        blocking(move || {
            let image = warren_guest_image::format_empty_disk(&scratch).explain()?;
            capture::import(&store, &IdKind::Checkpoint.generate(), image)
        })
        .await
    }

    /// The checkpoints that could be collected now, and those that are held.
    pub fn unheld_checkpoints(&self) -> (Vec<CheckpointId>, Vec<CheckpointId>) {
        let collectable = |ids: Vec<String>| {
            ids.into_iter().filter(|id| !id.starts_with(MODULES_PREFIX)).map(Into::into).collect()
        };
        let (unheld, held) = self.store.unheld_and_held();
        (collectable(unheld), collectable(held))
    }

    pub(crate) fn damaged_checkpoints(&self) -> Vec<CheckpointId> {
        if self.store.damaged_layers() == 0 {
            return Vec::new();
        }
        let (unheld, held) = self.unheld_checkpoints();
        let is_damaged =
            |id: &CheckpointId| self.store.hold(id).is_ok_and(|held| held.is_damaged());
        unheld.into_iter().chain(held).filter(is_damaged).collect()
    }

    /// Deletes the garbage. Returns the bytes that each remaining checkpoint accounts for.
    pub async fn collect(&self, garbage: Vec<CheckpointId>) -> Result<HashMap<CheckpointId, u64>> {
        let (store, garbage) =
            (self.store.clone(), Vec::from_iter(garbage.iter().map(ToString::to_string)));
        let collecting = self.background.spawn_blocking(move || store.collect(&garbage).explain());
        let sizes = collecting.await.map_err(|error| Code::Internal.because(error))??;
        self.uses.lock().retain(|id, _| sizes.contains_key(id.as_str()));
        Ok(sizes.into_iter().map(|(id, bytes)| (id.into(), bytes)).collect())
    }
}
