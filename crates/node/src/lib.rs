//! Runs sandboxes on one machine.
//!
//! A [`Node`] hands each [`Request`] to the one task that owns the sandbox (`sandbox`). That task
//! asks `lifecycle` what to do, does it with the two primitives of `machines`, launch and
//! capture, which `host` implements, and records the result in a [`Ledger`]. Commands and files
//! bypass the task: they go through a [`Guest`]. `admission` shares the host among projects.
//! Control sees all of this as a [`Runner`].

mod admission;
mod guest;
mod host;
mod ledger;
mod lifecycle;
mod machines;
mod networks;
mod node;
mod runner;
mod sandbox;

pub use admission::live_disk::DiskUse;
pub use admission::{HOST_PROJECT, OPEN_REQUESTS, Queue, ServerTurns, Turn, Turns};
pub use guest::{
    ByteStream, Counters, Errand, Event, Events, Guest, Stream, Target, Terms, Tunnel, Wire, diff,
};
pub use host::*;
pub use ledger::{
    Ceilings, Defaults, Entry, Ledger, NewCheckpoint, Owner, PlainSecret, Record, Standing, Used,
};
pub use lifecycle::{Contents, Purge, Request, Waking};
pub use machines::Captured;
pub use node::{Node, Order};
pub use runner::{Allowance, Local, Pending, Report, Runner, Tenant, Wanted, Workshop};
pub use warren_image::{Flavour, Mirror, copy_tree};
pub use warren_protocol::{Attributes, Change, ChangeKind, Details, EntryKind};
