//! The contract between control and a node. One machine calls it in process, and a cluster carries
//! it over the network.
//!
//! Requests go down through a [`NodeApi`], and records come up through a [`RecordStore`]. Both ends
//! change a sandbox's state only through [`lifecycle::next`]. Both speak to guest agents through a
//! [`Guest`].
//!
//! The two ends may be a release apart. So within one [`VERSION`], variants and fields are only
//! added, and a new field has a default.

mod calls;
mod guest;
pub mod lifecycle;
mod local;
mod platform;
mod records;
mod report;
mod requests;
mod steps;
pub mod trace;

pub use calls::{
    BuildNetwork, BuildVm, Captured, CheckpointSource, ImportedCheckpoint, NodeApi, Pending,
    Progress, Tenant,
};
pub use guest::{
    Agent, AgentConnector, Binaries, ByteStream, CodeStep, Comparison, ConnectionPurpose, Counters,
    Event, Events, Exclusions, Guest, GuestEndpoint, GuestGate, GuestInfo, OpenConnection, Stream,
    Target, Tunnel,
};
pub use lifecycle::SandboxState;
pub use local::{DAMAGED, LocalNode};
pub use platform::{Platform, major_and_minor};
pub use records::{
    Ceilings, CommandDefaults, DiskUse, MountedVolume, NewApproval, NewCheckpoint, Owner,
    PlainSecret, Record, RecordStore, StateUpdate, Unsettled, Used, bytes_per_s,
};
pub use report::{Report, StandbyCounts};
pub use requests::{Contents, Label, Purge, Request, Submission, Waking};
pub use steps::{
    LastStep, NewStep, OpenStep, RecentSteps, StepDetails, StepEnd, StepRecord, StepRecorder,
};
pub use warren_protocol::{Attributes, Change, ChangeKind, Details, EntryKind};
pub use warren_store::LayerUse;

pub const VERSION: u32 = 1;
