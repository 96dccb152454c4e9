//! The builds that this process is running, and the logs of the last that it ran.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use warren_model::{Code, Error, OperationId, ProjectId, Result, SandboxId};

use super::build_log::Log;
use crate::Caller;
use crate::tables::operations::OperationRow;

const UNFINISHED_PER_PROJECT: usize = 8;
const ENDED_LOGS_KEPT: usize = 64;

#[derive(Default)]
pub(crate) struct Builds {
    /// Oldest first.
    known: Mutex<VecDeque<Arc<Build>>>,
}

pub(super) struct Build {
    pub operation: OperationId,
    pub project: ProjectId,
    pub caller: Caller,
    pub cancel: CancellationToken,
    pub log: Log,
}

/// Ends the log, however the build ends.
pub(super) struct Unfinished(pub Arc<Build>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.log.end();
    }
}

impl Builds {
    pub(super) fn admit(&self, row: &OperationRow, caller: &Caller) -> Result<Unfinished> {
        let mut known = self.known.lock();
        let own =
            known.iter().filter(|build| build.project == row.project && !build.log.has_ended());
        if own.count() >= UNFINISHED_PER_PROJECT {
            return Err(Code::TooManyRequests.because(format!(
                "the project has {UNFINISHED_PER_PROJECT} builds under way; let some end first"
            )));
        }
        let ended = known.iter().filter(|build| build.log.has_ended()).count();
        let mut surplus = 0..ended.saturating_sub(ENDED_LOGS_KEPT);
        known.retain(|build| !build.log.has_ended() || surplus.next().is_none());
        let build = Arc::new(Build {
            operation: row.operation.id.clone(),
            project: row.project.clone(),
            caller: caller.clone(),
            cancel: CancellationToken::new(),
            log: Log::default(),
        });
        known.push_back(build.clone());
        Ok(Unfinished(build))
    }

    pub(super) fn find(&self, caller: &Caller, operation: &OperationId) -> Option<Arc<Build>> {
        let is_it = |build: &&Arc<Build>| {
            build.operation == *operation
                && caller.may_see(&build.project, &SandboxId::default())
                && caller.owns(Some(&build.caller.identity))
        };
        self.known.lock().iter().find(is_it).cloned()
    }
}

pub(super) fn no_log(id: &str) -> Error {
    Code::NotFound.because(format!(
        "there is no log of a build {id:?}; the last {ENDED_LOGS_KEPT} are kept, until the server stops"
    ))
}
