//! Checkpoints of a VM that runs on: explicit ones, and those for steps, forks and the timer.

use warren_model::{Cause, Code, OperationId, Result};
use warren_node_api::lifecycle::Input;
use warren_node_api::trace::Trace;
use warren_node_api::{Captured, Contents, Label, NewCheckpoint, Record};

use super::Task;
use crate::history::Capture;
use crate::machines::Then;

impl Task {
    pub(super) async fn checkpoint_on_request(
        &mut self,
        label: Label,
        contents: Contents,
        operation: Option<&OperationId>,
    ) -> Result<()> {
        self.admit_if_limited().await?;
        self.checkpoint(Cause::Request, label, contents, operation).await?;
        match contents {
            Contents::DiskAndMemory => {
                let Record { project, state, .. } = &self.record;
                self.services.machines.expect_rollback(project, &self.id, &state.checkpoint).await;
            }
            // Until the next automatic checkpoint, a recovery would have no memory.
            Contents::DiskOnly => {
                self.running.iter_mut().for_each(|running| running.probes.assume_changed());
            }
        }
        Ok(())
    }

    pub(super) async fn checkpoint_for(&mut self, cause: Cause) -> Result<()> {
        self.checkpoint(cause, Label::default(), Contents::DiskAndMemory, None).await
    }

    /// A failure costs only the undo of the steps around it.
    pub(super) async fn checkpoint_for_steps(&mut self) {
        let checkpointing = async {
            // What is left of the host's disk is for pauses.
            if self.machine()?.disk().is_some_and(|disk| disk.is_host_full()) || self.is_stalled() {
                return Err(Code::HostDiskFull.because("the host's disk is nearly full"));
            }
            self.admit_if_limited().await?;
            self.checkpoint_for(Cause::Step).await
        };
        if let Err(error) = checkpointing.await {
            tracing::warn!(%error, "a step has no checkpoint");
            drop(self.history.begin_capture());
        }
    }

    async fn admit_if_limited(&self) -> Result<()> {
        match self.record.ceilings.storage_mib {
            Some(_) => self.admit_checkpoint().await,
            None => Ok(()),
        }
    }

    async fn checkpoint(
        &mut self,
        cause: Cause,
        label: Label,
        contents: Contents,
        operation: Option<&OperationId>,
    ) -> Result<()> {
        let then = if cause == Cause::Fork { Then::RunAndLaunch } else { Then::Run };
        let (captured, capture) = self.capture(contents, then).await?;
        let (state, _) = self.record.next(Input::Checkpointed(captured.id.clone()))?;
        let new = NewCheckpoint {
            note: label.note,
            next_step: capture.next_step(),
            ..captured.describe(cause, label.name)
        };
        self.commit(state, Some(new), operation).await.map(|()| capture.stored())
    }

    pub(super) async fn capture(
        &mut self,
        contents: Contents,
        then: Then,
    ) -> Result<(Captured, Capture)> {
        let capture = self.history.begin_capture();
        let stopped = || capture.stopped(contents == Contents::DiskAndMemory);
        let span = Trace::current().span(|| "capture".into());
        let capturing = self.machine()?.capture_as(&capture.id, contents, then, &stopped);
        let captured = span.enter(capturing).await;
        Ok((span.end(captured)?, capture))
    }
}
