//! A sandbox's only route out. Access is granted by host name, and the gateway resolves and dials
//! that name itself instead of trusting the guest.
//!
//! The gateway has two halves, which speak [`messages`]:
//!
//! - [`server`] runs in the server, as root, and reads nothing that a guest sends. It has one
//!   [`Gateway`], a [`Network`] for each sandbox and an [`Attachment`] for each VM. It keeps all
//!   that must last, reads secrets, and makes every connection to the outside.
//! - [`worker`] runs in a process without privileges. It answers DNS with a stand-in address for each
//!   allowed name, and takes every TCP connection. The address that the guest dialled gives back
//!   the name, and the [`Rules`] allow or refuse it.
//!
//! The decisions are in `policy`, `address`, `git` and `aws`, and do no I/O.

mod address;
mod authority;
mod aws;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod git;
pub mod limits;
mod messages;
mod name;
mod path;
mod policy;
mod secret;
mod server;
mod threads;
mod unread;
mod verdict;
mod worker;

pub use authority::{Authority, AuthorityError};
pub use ipnet::IpNet;
pub use name::{Name, NameError};
pub use policy::{Entry, EntryError, PolicyError, Rules};
pub use secret::{Secret, SecretError, SecretValue, check_secret_value, is_secret_name};
pub use server::{
    AttachError, Attachment, Config, ConfigError, Gateway, Listeners, Log, NameMap, Network, Owner,
    Page, Proxy, host_addresses,
};
pub use unread::{Unread, Watched};
pub use warren_model::{Decision, DecisionKind as Kind, Held, Policy, Reason};
pub use worker::run_worker;
