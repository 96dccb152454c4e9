//! Volumes: folders on the host that outlive sandboxes.
//!
//! Guests choose what is in a volume, so the server, which is root, never looks inside one. It gives
//! each `Job` to a worker that has no privileges, and sees only the volumes that the job names.
//! [`Volumes`] is the server's side, and [`run_worker`] the other.

mod job;
mod volumes;
mod worker;

pub use job::Access;
pub use volumes::{Serving, Volumes};
pub use worker::run_worker;
