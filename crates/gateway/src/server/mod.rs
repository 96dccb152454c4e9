//! The half of the gateway that runs in the server. See the crate's own documentation.

mod approvals;
mod config;
mod dial;
mod gateway;
mod log;
mod name_map;
mod namespace;
mod network;
mod nftables;
mod owner;
mod proxy;
mod resolver;
mod stand_in;
mod supervisor;

pub use self::config::Config;
pub use self::gateway::{Gateway, host_addresses};
pub use self::log::{Log, Page};
pub use self::name_map::NameMap;
pub use self::namespace::{AttachError, Listeners};
pub use self::network::Network;
pub use self::owner::Owner;
pub use self::proxy::{ConfigError, Proxy};
pub use self::supervisor::Attachment;
