//! Runs sandboxes on one machine.
//!
//! A [`Node`] hands each [`Request`] to the one task that owns the sandbox (`sandbox`). That task
//! asks `lifecycle` what to do, does it with the two primitives of `machines`, launch and
//! capture, which `host` implements, and records the result in a [`RecordStore`]. Commands and files
//! bypass the task: they go through a [`Guest`]. `admission` shares the host among projects.
//! Control sees all of this as a [`NodeApi`].

mod admission;
mod guest;
mod host;
mod lifecycle;
mod local;
mod machines;
mod networks;
mod node;
mod records;
mod sandbox;

pub use admission::live_disk::DiskUse;
pub use admission::{FairSemaphore, HOST_PROJECT, OPEN_REQUESTS, Permit, Queue, ServerAdmission};
pub use guest::{
    AgentConnector, ByteStream, ConnectionPurpose, Counters, Event, Events, Guest, GuestInfo,
    Stream, Target, Tunnel, diff,
};
pub use host::*;
pub use lifecycle::{Contents, Purge, Request, Waking};
pub use local::{BuildNetwork, BuildVm, Local, NodeApi, Pending, Report, Tenant, Wanted};
pub use machines::Captured;
pub use node::{Node, Submission};
pub use records::{
    Ceilings, Defaults, NewCheckpoint, Owner, PlainSecret, Record, RecordStore, Standing,
    StateUpdate, Used,
};
pub use warren_guest_image::{Flavour, Mirror, copy_tree};
pub use warren_protocol::{Attributes, Change, ChangeKind, Details, EntryKind};
