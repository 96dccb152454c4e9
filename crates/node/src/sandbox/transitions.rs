//! Each accepted request, as a sequence of launches, captures and updates in the record store.

use jiff::Timestamp;
use warren_model::{Cause, Interruption, OnCrash, Result, Size, State};

use super::{Running, Task};
use crate::machines::{Launch, Machine, Role, Then};
use crate::{Captured, Contents, Guest, Purge, Record, Standing};

impl Task {
    /// Launches the sandbox's checkpoint: for a create, a resume or a recovery.
    pub(super) async fn start(
        &mut self,
        contents: Contents,
        size: Option<Size>,
        operation: Option<&str>,
    ) -> Result<()> {
        let before = self.standing();
        let wanted = Standing {
            size: size.unwrap_or(before.size),
            reason: before.reason.clone().filter(|_| before.rewound),
            since: Timestamp::now(),
            ..before.clone()
        };
        self.launch_as(wanted, contents, operation).await
    }

    /// Takes a sandbox without a VM to running, as `wanted` describes it.
    pub(super) async fn launch_as(
        &mut self,
        wanted: Standing,
        contents: Contents,
        operation: Option<&str>,
    ) -> Result<()> {
        let before = self.standing();
        if before.state != State::Starting {
            // This reserves the memory. A crash from here on leaves the sandbox paused.
            self.commit(
                Standing { state: State::Starting, size: wanted.size, ..before.clone() },
                None,
                None,
            )
            .await?;
        }
        let notice = wanted.reason.clone().filter(|_| wanted.rewound);
        let launched = async {
            let machine = self.launch(&wanted.checkpoint, contents, wanted.size).await?;
            let running = running_on(&*machine, wanted);
            match self.commit(running, None, operation).await {
                Ok(()) => Ok(machine),
                Err(error) => {
                    self.end(machine).await;
                    Err(error)
                }
            }
        };
        match launched.await {
            Ok(machine) => {
                self.gate.leave_notice(notice);
                self.serve(machine);
            }
            Err(error) if before.state == State::Starting => return Err(error),
            Err(error) => {
                self.declare(before).await;
                return Err(error);
            }
        }
        Ok(())
    }

    pub(super) async fn pause(
        &mut self,
        contents: Contents,
        reason: Option<String>,
        operation: Option<&str>,
    ) -> Result<()> {
        self.pause_as(Standing { reason, ..self.standing() }, contents, operation).await
    }

    /// Takes a running sandbox to paused, as `wanted` describes it.
    pub(super) async fn pause_as(
        &mut self,
        wanted: Standing,
        contents: Contents,
        operation: Option<&str>,
    ) -> Result<()> {
        let before = self.standing();
        self.gate.close();
        let paused = async {
            self.commit(Standing { state: State::Pausing, ..before.clone() }, None, None).await?;
            let captured = self.machine()?.capture(contents, Then::End).await?;
            self.report_usage().await;
            let (checkpoint, since) = (captured.id.clone(), Timestamp::now());
            let paused = Standing { state: State::Paused, since, checkpoint, vm: None, ..wanted };
            let committed =
                self.commit(paused, Some(captured.describe(Cause::Pause, None)), operation).await;
            if committed.is_err() {
                self.run_on().await;
            }
            committed
        };
        if let Err(error) = paused.await {
            self.declare(before).await;
            self.open_gate();
            return Err(error);
        }
        self.stop_serving(Interruption::Paused).await;
        self.discard(before.vm).await;
        Ok(())
    }

    pub(super) async fn checkpoint(
        &mut self,
        name: Option<String>,
        contents: Contents,
        operation: Option<&str>,
    ) -> Result<()> {
        if self.record.standing.state == State::Paused {
            // It still resumes from its pause, since the copy may lack memory or be deleted.
            let copy = self.node.machines.copy(&self.record.standing.checkpoint, contents).await?;
            let described = copy.describe(Cause::Request, name);
            return self.commit(self.standing(), Some(described), operation).await;
        }
        if self.record.ceilings.storage_mib.is_some() {
            self.admit_checkpoint().await?;
        }
        let captured = self.machine()?.capture(contents, Then::Run).await?;
        self.stand_on(captured, Cause::Request, name, operation).await?;
        match contents {
            Contents::DiskAndMemory => {
                let Record { project, standing, .. } = &self.record;
                self.node.machines.expect_rollback(project, &self.id, &standing.checkpoint).await;
            }
            // Until the next automatic checkpoint, a recovery would have no memory.
            Contents::DiskOnly => {
                self.running.iter_mut().for_each(|running| running.watch.assume_changed());
            }
        }
        Ok(())
    }

    pub(super) async fn checkpoint_for_fork(&mut self) -> Result<()> {
        let captured = self.machine()?.capture(Contents::DiskAndMemory, Then::RunAndLaunch).await?;
        self.stand_on(captured, Cause::Fork, None, None).await
    }

    pub(super) async fn stand_on(
        &mut self,
        captured: Captured,
        cause: Cause,
        name: Option<String>,
        operation: Option<&str>,
    ) -> Result<()> {
        let mut standing = self.standing();
        standing.checkpoint.clone_from(&captured.id);
        self.commit(standing, Some(captured.describe(cause, name)), operation).await
    }

    pub(super) async fn roll_back(
        &mut self,
        checkpoint: String,
        keep: Option<Contents>,
        operation: Option<&str>,
    ) -> Result<()> {
        let before = self.standing();
        let reason = Some(format!("rolled back to checkpoint {checkpoint}"));
        let wanted = Standing {
            reason,
            checkpoint,
            generation: before.generation + 1,
            kept_checkpoint: None,
            rewound: false,
            ..before.clone()
        };
        if self.running.is_some() {
            self.switch(wanted, keep, operation).await?;
        } else {
            // What it leaves is a checkpoint already, or after a failure, the crashed disk.
            let has_rewound = self.record.schedule.on_crash == OnCrash::Rewind;
            let left = if before.state == State::Failed && has_rewound {
                before.kept_checkpoint
            } else {
                Some(before.checkpoint)
            };
            let wanted =
                Standing { since: Timestamp::now(), kept_checkpoint: keep.and(left), ..wanted };
            self.launch_as(wanted, Contents::DiskAndMemory, operation).await?;
        }
        self.crashes.clear();
        Ok(())
    }

    /// Replaces the VM. The old one stays whole until the new one is on record, so that a failure
    /// or a crash can go back to it.
    async fn switch(
        &mut self,
        wanted: Standing,
        keep: Option<Contents>,
        operation: Option<&str>,
    ) -> Result<()> {
        let before = self.standing();
        self.gate.close();
        let launched = async {
            // Otherwise both would run at once, and act twice on the world outside.
            self.machine()?.halt().await?;
            // It runs again to be captured, and must reach nothing then.
            self.machine()?.go_offline();
            let machine =
                self.launch(&wanted.checkpoint, Contents::DiskAndMemory, wanted.size).await?;
            // Only requests need this on record, so the workload does not wait for it.
            let switching = Standing { switching: true, ..before.clone() };
            if keep.is_some()
                && let Err(error) = self.commit(switching, None, None).await
            {
                self.end(machine).await;
                return Err(error);
            }
            Ok(machine)
        };
        let machine = match launched.await {
            Ok(machine) => machine,
            Err(error) => {
                self.go_back(before).await;
                return Err(error);
            }
        };
        self.report_usage().await;
        let mut switched = running_on(&*machine, wanted);
        let Some(mut old) = self.running.take() else { return Ok(()) };

        let mut kept = None;
        let new = match keep {
            None => Some(machine),
            Some(contents) => {
                // Saving the old state takes a while, so requests are served meanwhile.
                old.client_agent.interrupt(Interruption::RolledBack);
                self.record.standing.generation = switched.generation;
                self.serve(machine);
                kept = Some(old.machine.capture(contents, Then::End).await);
                None
            }
        };
        let committed = async {
            let kept = kept.transpose()?;
            switched.kept_checkpoint = kept.as_ref().map(|captured| captured.id.clone());
            self.commit(
                switched.clone(),
                kept.as_ref().map(|captured| captured.describe(Cause::Rollback, None)),
                operation,
            )
            .await
        };
        match (committed.await, new) {
            (Ok(()), new) => {
                old.client_agent.interrupt(Interruption::RolledBack);
                new.into_iter().for_each(|machine| self.serve(machine));
                self.end(old.machine).await;
                Ok(())
            }
            (Err(error), Some(unseen)) => {
                self.end(unseen).await;
                self.running = Some(old);
                self.go_back(before).await;
                Err(error)
            }
            (Err(error), None) => {
                self.stop_serving(Interruption::RolledBack).await;
                self.discard(switched.vm).await;
                self.running = Some(Running { client_agent: old.client_agent.fresh(), ..old });
                self.go_back(undone(before)).await;
                Err(error)
            }
        }
    }

    async fn go_back(&mut self, standing: Standing) {
        self.run_on().await;
        self.declare(standing).await;
        self.open_gate();
    }

    /// Works in every state. The record goes first: a VM without one is ended at the next start.
    pub(super) async fn delete(&mut self, purge: Purge, operation: Option<&str>) -> Result<()> {
        self.report_usage().await;
        self.node.records.remove(&self.id, purge, operation).await?;
        self.deleted = true;
        self.node.networks.forget(&self.id);
        self.stop_serving(Interruption::Deleted).await;
        self.discard(self.standing().vm).await;
        Ok(())
    }

    async fn launch(
        &mut self,
        checkpoint: &str,
        contents: Contents,
        size: Size,
    ) -> Result<Box<dyn Machine>> {
        let network = self.network().await?;
        let (project, role) = (&self.record.project, Role::Sandbox(&self.id, &network));
        let launch = Launch { project, checkpoint, contents, size, role };
        let machine = self.node.machines.launch(launch).await?;
        if let Some(start) =
            self.record.defaults.start.clone().filter(|_| machine.has_just_booted())
        {
            let guest =
                Guest::throwaway(self.endpoint(machine.agent().fresh(), machine.size()), ());
            // The sandbox's files must stay within reach, whatever has become of that command.
            if let Err(error) = guest.start_service(start).await {
                tracing::warn!(%error, "the template's start command did not start");
            }
        }
        Ok(machine)
    }

    /// If the guest does not come back, the watch tries again and in the end recovers it.
    pub(super) async fn run_on(&mut self) {
        if let (Some(running), Some(egress)) = (&mut self.running, &self.egress) {
            let online = running.machine.go_online(&egress.network).await;
            if let Err(error) = &online {
                tracing::warn!(%error, "the sandbox has no network yet");
            }
            running.watch.owes_thaw = running.machine.proceed().await.and(online).is_err();
        }
    }

    async fn end(&self, machine: Box<dyn Machine>) {
        machine.kill().await;
        self.node.machines.discard(machine.id()).await;
    }

    pub(super) async fn discard(&self, vm: Option<String>) {
        if let Some(vm) = vm {
            self.node.machines.discard(&vm).await;
        }
    }
}

fn running_on(machine: &dyn Machine, wanted: Standing) -> Standing {
    Standing {
        state: State::Running,
        vm: Some(machine.id().into()),
        size: machine.size(),
        switching: false,
        displaced: false,
        preempted: false,
        rewound: false,
        ..wanted
    }
}

/// After a rollback that served requests and was then given up. Those requests saw the next
/// generation, so that number is passed over.
pub(super) fn undone(standing: Standing) -> Standing {
    let reason = Some("a rollback was undone, since the state before it was not saved".into());
    Standing { reason, generation: standing.generation + 2, switching: false, ..standing }
}
