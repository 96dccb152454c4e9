//! Sandboxes and their checkpoints. `create` makes new sandboxes, and `requests` finds and
//! changes those that exist.

mod accounting;
mod approvals;
mod checkpoints;
mod create;
pub(crate) mod diff;
mod export;
mod guests;
mod history;
mod network;
pub(crate) mod ports;
mod requests;

use std::sync::Arc;
use std::time::Duration;

use warren_admission::ServerAdmission;
use warren_model::Result;
use warren_model::limits::{self, check_range};

use crate::database::Database;
use crate::tasks::Tasks;
use crate::{Access, Fleet, Operations, Templates, Volumes};

pub struct Sandboxes {
    pub(crate) db: Arc<Database>,
    pub(crate) access: Arc<Access>,
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) operations: Arc<Operations>,
    pub(crate) templates: Arc<Templates>,
    pub(crate) volumes: Arc<Volumes>,
    pub(crate) admission: Arc<ServerAdmission>,
    pub(crate) tasks: Tasks,
}

/// `None` for a request that will not wait for room.
fn queue_time(queue_s: Option<u32>) -> Result<Option<Duration>> {
    check_range("queue_s", queue_s, limits::QUEUE_SECONDS)?;
    Ok(queue_s.filter(|seconds| *seconds > 0).map(|seconds| Duration::from_secs(seconds.into())))
}
