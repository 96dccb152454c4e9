//! What the host and the guest agent say to each other.
//!
//! The host opens one TCP connection for each [`Request`] and sends it as a message frame. Each
//! request's documentation says which frames follow. A [`Reply::Failed`] may stand in for any
//! reply, and ends the exchange.
//!
//! Checkpoints hold the agent that they were made with, so this protocol only ever grows: new
//! fields have defaults, and an agent answers a request that it does not know with
//! [`FailureKind::Unsupported`].

pub mod archive;
mod commands;
mod files;
pub mod frame;
mod messages;
mod mounts;
mod redact;

use std::net::Ipv4Addr;

pub use commands::*;
pub use files::*;
pub use messages::*;
pub use mounts::*;
pub use redact::*;

/// Raised whenever a request or field is added.
pub const VERSION: u32 = 11;
/// Older agents ignore [`Wake::volumes`].
pub const FIRST_VERSION_WITH_VOLUMES: u32 = 10;

/// Every guest and tap has the same addresses, so any checkpoint runs in any namespace. They are
/// from the range reserved for benchmarks, which clashes with nobody's private network.
pub const HOST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 253);
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 254);
pub const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 252);
pub const HOST_MAC: [u8; 6] = [0x06, 0, 0, 0, 0, 1];
pub const GUEST_MAC: [u8; 6] = [0x06, 0, 0, 0, 0, 2];

/// Privileged and unassigned, so no ordinary server in the guest wants it.
pub const AGENT_PORT: u16 = 1022;
/// Where the host serves NFS, to a guest that has volumes.
pub const VOLUMES_PORT: u16 = 2049;

/// Ends the line of `/etc/hosts` that the agent writes for the sandbox's own name.
pub const HOSTS_MARK: &str = "# this sandbox";

/// In the initramfs: the modules to load at boot, one absolute path a line, in order.
pub const BOOT_MODULES_LIST: &str = "/boot-modules";

/// Holds the kernel's other modules as a squashfs image, with `modules.dep` at its top. The agent
/// mounts it on `/lib/modules/RELEASE`.
pub const MODULES_DEVICE: &str = "/dev/vdb";
/// Holds the sandbox's ext4 file system, which the agent grows to the size of the device.
pub const ROOT_DEVICE: &str = "/dev/vda";
