//! What the gateway needs from the rest of the server.

use std::io;

use async_trait::async_trait;
use jiff::Timestamp;
use warren_model::Held;

use super::name_map::NameMap;
use crate::secret::{Secret, SecretError};

/// The sandbox or build that a network belongs to.
#[async_trait]
pub trait Owner: Send + Sync {
    /// Called each time that a secret is needed.
    async fn secret(&self, name: &str) -> Result<Secret, SecretError>;

    /// Replaces the stored map. The guest's DNS answer waits for this, and fails if it does.
    /// Calls for one network never overlap.
    async fn save_names(&self, names: NameMap) -> io::Result<()>;

    /// Resolves to whether a person approves. The future is dropped once nothing waits for it.
    async fn ask(&self, held: Held, expires_at: Timestamp) -> io::Result<bool>;
}
