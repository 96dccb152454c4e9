//! Memory images in sealed memfds, which a checkpoint's VMs share.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct SealedImages {
    /// A lock for each layer. Its holder builds the flat or sealed image, and waiters share it.
    pub build_locks: Mutex<HashMap<String, Arc<Mutex<Weak<File>>>>>,
    pub kept: Mutex<Vec<(String, Arc<File>)>>,
}

impl SealedImages {
    pub(crate) fn build_lock(&self, layer: &str) -> Arc<Mutex<Weak<File>>> {
        self.build_locks.lock().entry(layer.into()).or_default().clone()
    }

    pub(crate) fn retain(&self, keep: impl Fn(&str) -> bool) {
        let small = |file: &File| {
            file.metadata().is_ok_and(|metadata| metadata.blocks() * 512 < SEALED_KEPT_BYTES)
        };
        self.kept.lock().retain(|(layer, file)| keep(layer) && small(file));
        self.build_locks.lock().retain(|_, build_lock| {
            Arc::strong_count(build_lock) > 1 || build_lock.lock().strong_count() > 0
        });
    }
}

pub(crate) const SEALED_KEPT_BYTES: u64 = 512 << 20;
