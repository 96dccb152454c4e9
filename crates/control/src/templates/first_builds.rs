//! The built-in templates that this replica is building. All who wait for one share its token.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub(super) struct FirstBuilds(Mutex<HashMap<&'static str, Weak<CancellationToken>>>);

impl FirstBuilds {
    pub(super) fn join(&self, name: &'static str) -> Arc<CancellationToken> {
        let mut builds = self.0.lock();
        let token = builds.get(name).and_then(Weak::upgrade).unwrap_or_default();
        builds.insert(name, Arc::downgrade(&token));
        token
    }

    /// False if `name` is not being built.
    pub(super) fn cancel(&self, name: &str) -> bool {
        let token = self.0.lock().remove(name).and_then(|token| token.upgrade());
        token.inspect(|token| token.cancel()).is_some()
    }
}
