//! A rollback answers as soon as its new VM is on record. The old VM is stopped and offline by
//! then, and the task saves it afterwards.
//!
//! Until it is saved, the record names that VM, and its checkpoint has a row that requests wait
//! for. So after a crash the next task finishes the work: from the VM, or else from its disk.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};
use warren_model::{Cause, CheckpointId, Code, Interruption, OperationId, Result};
use warren_node_api::lifecycle::{Input, Kept, Saving};
use warren_node_api::{Captured, Contents};

use super::Task;
use super::timers::RETRY_INTERVAL;
use crate::machines::{Machine, Then};

/// Leaves the CPU to the first command after the rollback.
const SAVING_DELAY: Duration = Duration::from_millis(100);
/// How much longer the saving waits for that command to end.
const BUSY_DELAY: Duration = Duration::from_millis(400);
const BUSY_POLL: Duration = Duration::from_millis(10);

/// By this long after a command, the guest has flushed what that wrote without being asked.
const FLUSH_TIME: Duration = Duration::from_secs(1);

impl Task {
    /// Replaces the VM. The old one stays whole until the new one is on record, so that a failure
    /// or a crash can go back to it.
    pub(super) async fn switch(
        &mut self,
        checkpoint: CheckpointId,
        keep: Option<Contents>,
        operation: Option<&OperationId>,
    ) -> Result<()> {
        let promise = match keep {
            Some(contents) => Some(self.machine()?.promise_capture(contents).await?),
            None => None,
        };
        let has_just_written = keep.is_some() && self.gate.idle_for() < FLUSH_TIME;
        let may_be_unflushed =
            (has_just_written || self.machine()?.has_volumes()) && !self.is_stalled();
        self.gate.close();
        // The steps that await a checkpoint get the one that is kept.
        let mut capture = self.history.begin_capture();
        if let Some(promise) = &promise {
            capture.id = promise.id.clone();
            capture.stopped(promise.has_memory());
        }
        let switched = async {
            let machine = self.launch_in_place_of_running(&checkpoint, may_be_unflushed).await?;
            let (vm, size, at) = (machine.id().clone(), machine.size(), Instant::now());
            let kept = promise.as_ref().map(|promise| promise.id.clone()).zip(keep);
            let (state, _) = self.record.next(Input::Switched { checkpoint, vm, size, kept })?;
            let promised = promise.as_ref().map(|it| it.describe(Cause::Rollback, None));
            if let Err(error) = self.commit(state, promised, operation).await {
                self.end(machine).await;
                return Err(error);
            }
            Ok((machine, at))
        };
        let (machine, at) = match switched.await {
            Ok(switched) => switched,
            Err(error) => {
                self.continue_guest().await;
                self.open_gate();
                return Err(error);
            }
        };

        capture.stored();
        if let Some(old) = self.running.take() {
            // It runs once more, to be saved, and must not write over what the new VM has written.
            old.machine.seal_volumes();
            old.client_agent.interrupt(Interruption::RolledBack);
            let (records, id, used) = (self.services.records.clone(), self.id.clone(), old.usage());
            tokio::spawn(async move {
                sleep(SAVING_DELAY).await;
                records.add_usage(&id, used.1).await
            });
            let left = &mut self.left_behind;
            match promise {
                Some(_) => {
                    (left.to_save, left.promise, left.guard) =
                        (Some(old.machine), promise, old.guard);
                }
                None => left.to_end.push(old.machine),
            }
            left.due = Instant::now() + SAVING_DELAY;
        }
        self.crashes.clear();
        self.serve_launched(machine, at);
        Ok(())
    }

    /// Stops the running VM while the new one starts.
    async fn launch_in_place_of_running(
        &mut self,
        checkpoint: &CheckpointId,
        may_be_unflushed: bool,
    ) -> Result<Box<dyn Machine>> {
        // Otherwise both VMs would have external side effects, now or when the old one is saved.
        self.machine()?.go_offline();
        let (old, size) = (self.running.take(), self.record.state.size);
        let stopping = async {
            let Some(old) = &old else { return Ok(()) };
            // Its disk may be all that a crash leaves of it.
            if may_be_unflushed {
                old.machine.flush().await;
            }
            old.machine.halt().await
        };
        let launching = self.launch(checkpoint, Contents::DiskAndMemory, size);
        // The new VM reads its volumes afresh as it starts, so the old one's writes come first.
        let (stopped, launched) = if old.as_ref().is_some_and(|old| old.machine.has_volumes()) {
            (stopping.await, launching.await)
        } else {
            let (launched, stopped) = tokio::join!(launching, stopping);
            (stopped, launched)
        };
        self.running = old;
        let machine = launched?;
        if let Err(error) = stopped {
            self.end(machine).await;
            return Err(error);
        }
        Ok(machine)
    }

    pub(super) fn has_left_vms(&self) -> bool {
        self.record.state.saving.is_some() || !self.left_behind.to_end.is_empty()
    }

    /// Resolves when it is time for [`Self::finish_rollback`].
    pub(super) fn lull_for_saving(&self) -> impl Future<Output = ()> + use<> {
        let (due, gate) = (self.left_behind.due, self.gate.clone());
        async move {
            sleep_until(due).await;
            while gate.idle_for().is_zero() && due.elapsed() < BUSY_DELAY {
                sleep(BUSY_POLL).await;
            }
        }
    }

    /// Saves or ends what rollbacks have left. After an error, the task tries again by itself.
    pub(super) async fn finish_rollback(&mut self) -> Result<()> {
        self.left_behind.end_unwanted(&*self.services.machines).await;
        let Some(saving) = self.record.state.saving.clone() else { return Ok(()) };
        let saved = self.save(&saving).await;
        if let Err(error) = &saved {
            tracing::warn!(%error, "the state that a rollback left is not saved yet");
            self.left_behind.due = Instant::now() + RETRY_INTERVAL;
        }
        saved
    }

    async fn save(&mut self, saving: &Saving) -> Result<()> {
        let captured = match self.capture_left_behind(saving).await {
            // Deleting the checkpoint is the way out of a save that keeps failing.
            Err(_) if self.services.records.read(&self.id).await?.is_saving_unwanted => None,
            captured => captured?,
        };
        let kept = match &captured {
            Some(it) if it.has_memory() || saving.contents == Contents::DiskOnly => Kept::Whole,
            Some(_) => Kept::DiskOnly,
            None => Kept::Nothing,
        };
        let (state, _) = self.record.next(Input::LeftBehindSaved(kept))?;
        let described = captured.as_ref().map(|it| it.describe(Cause::Rollback, None));
        match self.commit(state.clone(), described, None).await {
            // A sandbox without a VM may have been moved or deleted.
            Err(error)
                if matches!(error.code, Code::NodeUnavailable | Code::SandboxNotFound)
                    && state.phase.vm().is_none() =>
            {
                self.record.state = state;
            }
            committed => committed?,
        }
        self.left_behind.stop_saving().await;
        self.discard(Some(&saving.vm)).await;
        Ok(())
    }

    /// `None` if even the VM's disk is gone.
    async fn capture_left_behind(&mut self, saving: &Saving) -> Result<Option<Captured>> {
        let (machines, left) = (&self.services.machines, &mut self.left_behind);
        // An earlier attempt may have got as far as this.
        if let Some(captured) = machines.find(&saving.checkpoint).await? {
            return Ok(Some(captured));
        }
        if left.to_save.is_none() {
            left.to_save = machines.adopt(&saving.vm, &self.record.project).await?;
        }
        if let Some(machine) = &mut left.to_save {
            match machine.capture_as(&saving.checkpoint, saving.contents, Then::End, &|| {}).await {
                Ok(captured) => return Ok(Some(captured)),
                // A shortage passes, and the VM keeps its memory until then.
                Err(error) if is_shortage(error.code) => {
                    let _ = machine.halt().await;
                    return Err(error);
                }
                Err(error) => {
                    tracing::warn!(%error, "only the disk from before a rollback is kept")
                }
            }
            left.stop_saving().await;
        }
        let salvaging = machines.salvage(&saving.checkpoint, &saving.vm, &saving.base, saving.size);
        Ok(salvaging.await?.map(|salvaged| salvaged.disk))
    }
}

fn is_shortage(code: Code) -> bool {
    matches!(code, Code::HostDiskFull | Code::NoCapacity | Code::StorageUnavailable)
}
