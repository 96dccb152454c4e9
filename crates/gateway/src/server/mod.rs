//! The half of the gateway that runs in the server. See the crate's own documentation.

mod approvals;
mod config;
mod dial;
mod gateway;
mod log;
mod namespace;
mod network;
mod nftables;
mod proxy;
mod resolver;
mod stand_in;
mod supervisor;

use std::io;

use async_trait::async_trait;
use jiff::Timestamp;
use warren_model::Held;

pub use self::config::Config;
pub use self::gateway::{Gateway, host_addresses};
pub use self::log::{Log, Page};
pub use self::namespace::{AttachError, Listeners};
pub use self::network::Network;
pub use self::proxy::{ConfigError, Proxy};
pub use self::stand_in::NameMap;
pub use self::supervisor::Attachment;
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
