//! A sandbox's only route out. Access is granted by host name, and the gateway resolves and dials
//! that name itself instead of trusting the guest.
//!
//! The server makes one [`Gateway`], and from it one [`Network`] for each sandbox. While the
//! sandbox has a VM, an [`Attachment`] serves that VM's network namespace: it answers DNS with a
//! stand-in address for each allowed name, and takes every TCP connection. The address that the
//! guest dialled gives back the name, the [`Rules`] allow or refuse it, and the gateway dials that
//! name itself.
//!
//! To follow a connection, read `attachment`, `connection`, `dial`, and then `web`, `relay` or
//! `postgres`. The decisions are in `policy`, `address` and `opening`, and do no I/O.

mod address;
mod admitted;
mod attachment;
mod authority;
mod config;
mod connection;
mod dial;
mod dns;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod gateway;
mod guest_socket;
pub mod limits;
mod log;
mod name;
mod namespace;
mod network;
mod nftables;
mod opening;
mod policy;
mod postgres;
mod proxy;
mod rate_limit;
mod relay;
mod sandbox;
mod scrub;
mod secret;
mod slots;
mod stand_in;
mod stream;
mod tasks;
mod tls;
mod unread;
mod verdict;
mod web;

pub use attachment::Attachment;
pub use authority::{Authority, AuthorityError};
pub use config::Config;
pub use gateway::{Gateway, host_addresses};
pub use ipnet::IpNet;
pub use log::{Log, Page};
pub use name::{Name, NameError};
pub use namespace::{AttachError, Listeners};
pub use network::Network;
pub use policy::{Entry, EntryError, PolicyError, Rules};
pub use proxy::{ConfigError, Proxy};
pub use secret::{Secret, SecretError, SecretValue, Secrets, is_secret_name, is_secret_value};
pub use stand_in::{NameMap, NameStore};
pub use stream::Traffic;
pub use unread::{Unread, Watched};
pub use warren_model::{Decision, DecisionKind as Kind, Policy, Reason};
