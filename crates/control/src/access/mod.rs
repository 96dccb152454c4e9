//! Projects, keys and secrets, and what is remembered for a key between its requests.

pub(crate) mod grants;
pub(crate) mod idempotency;
pub(crate) mod keys;
pub(crate) mod notes;
mod open_requests;
pub(crate) mod projects;
pub(crate) mod secrets;

use std::sync::Arc;

use warren_cluster::derive_key;

use self::open_requests::OpenRequests;
use crate::database::Database;

pub struct Access {
    db: Arc<Database>,
    replica: String,
    installation_key: String,
    open_requests: OpenRequests,
}

impl Access {
    pub(crate) fn new(db: Arc<Database>, replica: String, installation_key: String) -> Self {
        Self { db, replica, installation_key, open_requests: OpenRequests::default() }
    }

    /// A key for `purpose`, the same on every replica and after every restart.
    pub fn derived_key(&self, purpose: &str) -> [u8; 32] {
        derive_key(self.installation_key.as_bytes(), purpose)
    }
}
