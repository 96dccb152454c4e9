//! Memory images in sealed memfds, which a checkpoint's VMs share.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct SealedImages {
    /// A lock for each layer. Its holder builds the flat or sealed image, and waiters share it.
    pub turns: Mutex<HashMap<String, Arc<Mutex<Weak<File>>>>>,
    pub kept: Mutex<Vec<(String, Arc<File>)>>,
}

impl SealedImages {
    pub(crate) fn turn(&self, layer: &str) -> Arc<Mutex<Weak<File>>> {
        self.turns.lock().entry(layer.into()).or_default().clone()
    }

    pub(crate) fn retain(&self, keep: impl Fn(&str) -> bool) {
        let small = |file: &File| {
            file.metadata().is_ok_and(|metadata| metadata.blocks() * 512 < SEALED_KEPT_BYTES)
        };
        self.kept.lock().retain(|(layer, file)| keep(layer) && small(file));
        self.turns
            .lock()
            .retain(|_, turn| Arc::strong_count(turn) > 1 || turn.lock().strong_count() > 0);
    }
}

pub(crate) const SEALED_KEPT_BYTES: u64 = 512 << 20;
