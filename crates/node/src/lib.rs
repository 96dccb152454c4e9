//! Runs sandboxes on one machine.
//!
//! A [`Node`] hands each [`Request`] to the one task that owns the sandbox (`sandbox`). That task
//! asks `lifecycle` what to do, does it with the two primitives of `machines`, launch and
//! capture, which `host` implements, and records the result in a [`Ledger`]. Commands and files
//! bypass the task: they go through a [`Guest`]. Control sees all of this as a [`Runner`].

mod guest;
mod host;
mod ledger;
mod lifecycle;
mod machines;
mod networks;
mod node;
mod runner;
mod sandbox;

pub use guest::{
    ByteStream, Counters, Errand, Event, Events, Guest, Stream, Target, Terms, Tunnel, Wire, diff,
};
pub use host::*;
pub use ledger::{
    Defaults, Entry, Ledger, NewCheckpoint, Owner, PlainSecret, Record, Standing, Used,
};
pub use lifecycle::{Contents, Purge, Request, Waking};
pub use machines::Captured;
pub use node::{Node, Order};
pub use runner::{Allowance, Local, Pending, Report, Runner, Wanted, Workshop};
pub use warren_image::{Flavour, Mirror, copy_tree};
pub use warren_protocol::{Attributes, Change, ChangeKind, Details, EntryKind};
