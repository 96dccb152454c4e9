//! The host's checkpoints: fetching and holding them, and collecting the unused.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use warren_model::{CheckpointId, Code, Error, IdKind, Result};
use warren_node_api::Captured;
use warren_store::{Checkpoint, Manifest, checkpoint_of};

use super::origin::Origin;
use super::{Host, MODULES_PREFIX, capture};
use crate::errors::{Explain, blocking};

impl Host {
    /// Sets where missing checkpoints are downloaded from. Only the first call counts.
    pub fn fetch_from(self: &Arc<Self>, origin: Arc<dyn Origin>) -> Result<()> {
        self.origin.get_or_init(|| origin);
        self.answer_pagers()
    }

    /// Like [`Self::obtain`], but the checkpoint may still be arriving, and so can only be read.
    pub(super) async fn obtain_to_read(&self, id: &str) -> Result<Checkpoint> {
        match (self.store.hold(id), self.origin.get()) {
            (Err(_), Some(origin)) => origin.begin_fetching(id).await,
            (held, _) => held.explain(),
        }
    }

    /// Reads all of the checkpoint's memory, unless that is a template's, which is unpacked whole.
    pub(super) async fn damage_in(&self, id: &str) -> Option<Error> {
        let verified = async {
            let checkpoint = self.obtain(id).await?;
            blocking(move || match checkpoint.read().explain()?.0 {
                Manifest { machine: Some(_), template: false, .. } => {
                    checkpoint.verify_memory().explain()
                }
                _ => Ok(()),
            })
            .await
        };
        verified.await.err().filter(|error| error.code == Code::CheckpointDamaged)
    }

    /// The checkpoint, if all its files are in the store.
    pub(super) async fn find(&self, id: &str) -> Result<Option<Captured>> {
        let Ok(checkpoint) = self.store.hold(id) else { return Ok(None) };
        blocking(move || {
            let parts = match checkpoint.parts() {
                Err(warren_store::Error::Damaged { .. }) => return Ok(None),
                parts => parts.explain()?,
            };
            let own = parts.iter().skip(1).filter(|it| checkpoint_of(&it.name) == checkpoint.id());
            let bytes =
                own.map(|it| it.file.metadata().map(|it| it.len()).explain()).sum::<Result<_>>()?;
            Ok(Some(Captured::new(checkpoint.clone(), &checkpoint.read().explain()?.0, bytes)))
        })
        .await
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
        self.uses.lock().retain(|id, _| sizes.contains_key(id.as_str()) || self.store.is_held(id));
        Ok(sizes.into_iter().map(|(id, bytes)| (id.into(), bytes)).collect())
    }
}
