//! Runs sandboxes on one machine.
//!
//! A [`Node`] hands each request to the one task that owns the sandbox (`sandbox`). That task asks
//! the lifecycle's transition function what to do, and does it with the two primitives of
//! `machines`, launch and capture, which `host` implements. Commands and files go straight to the
//! guest agent, and do not wait in the task's queue. `admission` shares the host among projects.
//! [`Local`] offers all of this to control.

mod admission;
mod batches;
mod errors;
mod history;
mod host;
mod local;
mod machines;
mod networks;
mod node;
mod sandbox;
mod services;
#[cfg(any(test, feature = "simulation"))]
pub mod simulation;

pub use errors::{Explain, blocking};
pub use host::{Finding, Host, HostConfig, Origin, Survey, Verdict, VmmChoice, survey};
pub use local::Local;
pub use node::Node;
