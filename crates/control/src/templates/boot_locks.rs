//! Lets creates that arrive together share one boot of their template, and wait for no other.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// A lock for each version and size that is being booted.
#[derive(Default)]
pub(crate) struct BootLocks(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl BootLocks {
    pub(crate) fn lock_for(&self, version: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.0.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(version).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(version.into(), Arc::downgrade(&lock));
        lock
    }
}
