//! Firecracker and QEMU, each in a jail, behind one trait.
//!
//! Every VM gets a directory, a uid, a cgroup, and namespaces of its own for the network, mounts,
//! processes and IPC. Only the directory and the cgroup have names, both the VM's id, so those two
//! are all that there is to find again or to clean up. A VMM outlives the process that started it.
//!
//! A guest may have compromised its VMM, so the VMM's replies and files are bounded in size, and
//! its symlinks are never followed out of the jail.

mod bare;
mod cgroup;
mod detach;
mod error;
mod firecracker;
mod jail;
mod monitor;
mod network;
mod pager;
mod process;
mod qemu;
mod spawn;
mod vm;
mod working_set;

pub use bare::{BareVm, PreparedJail};
pub use cgroup::{Cgroups, MemoryLimit};
pub use error::{Error, Result};
pub use firecracker::{Firecracker, has_balloon_flaw};
pub use jail::{Jail, Memory, Plan, Start, Vmm};
pub use monitor::{Monitor, PendingSnapshot, Scratch, Since, Snapshot};
pub use network::Network;
pub use pager::{PagedMemory, Pager};
pub use process::{Process, ProcessId};
pub use qemu::Qemu;
pub use vm::{Controls, Vm};
