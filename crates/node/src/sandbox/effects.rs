//! Each of the lifecycle's effects, as a sequence of launches, captures and stored updates.

use warren_model::{Cause, CheckpointId, Interruption, OperationId, Result, Size, VmId};
use warren_node_api::lifecycle::{Effect, Input, LaunchPlan, PausePlan};
use warren_node_api::{Captured, Contents, Guest, Purge, Record, SandboxState};

use super::{Running, Task};
use crate::machines::{Launch, Machine, Role, Then};

impl Task {
    pub(super) async fn carry_out(
        &mut self,
        effect: Effect,
        operation: Option<&OperationId>,
    ) -> Result<()> {
        match effect {
            Effect::Launch(plan) => self.start(plan, operation).await,
            Effect::Pause(plan) => self.pause(plan, operation).await,
            Effect::Checkpoint { name, contents } => {
                self.checkpoint(name, contents, operation).await
            }
            Effect::CheckpointForFork => {
                let captured =
                    self.machine()?.capture(Contents::DiskAndMemory, Then::RunAndLaunch).await?;
                self.record_checkpoint(captured, Cause::Fork, None, None).await
            }
            Effect::CopyCheckpoint { name, contents } => {
                let copy =
                    self.services.machines.copy(&self.record.state.checkpoint, contents).await?;
                self.commit(self.state(), Some(copy.describe(Cause::Request, name)), operation)
                    .await
            }
            Effect::Switch { checkpoint, keep } => self.switch(checkpoint, keep, operation).await,
            Effect::Delete(purge) => self.delete(purge, operation).await,
            Effect::ReadSettings => self.refresh().await,
            Effect::Notify(notice) => {
                self.gate.leave_notice(notice);
                Ok(())
            }
        }
    }

    async fn start(&mut self, plan: LaunchPlan, operation: Option<&OperationId>) -> Result<()> {
        let generation = self.record.state.generation;
        let machine = self.launch(&plan.checkpoint, plan.contents, plan.size).await?;
        let launched = Input::Launched { plan, vm: machine.id().clone(), size: machine.size() };
        let (running, effect) = self.record.next(launched)?;
        if let Err(error) = self.commit(running, None, operation).await {
            self.end(machine).await;
            return Err(error);
        }
        // A rollback starts the count of crashes afresh.
        if self.record.state.generation > generation {
            self.crashes.clear();
        }
        if let Some(Effect::Notify(notice)) = effect {
            self.gate.leave_notice(notice);
        }
        self.serve(machine);
        Ok(())
    }

    async fn pause(&mut self, plan: PausePlan, operation: Option<&OperationId>) -> Result<()> {
        let pausing = self.state();
        let captured = self.machine()?.capture(plan.contents, Then::End).await?;
        self.report_usage().await;
        let (paused, _) =
            self.record.next(Input::Paused { plan, checkpoint: captured.id.clone() })?;
        if let Err(error) =
            self.commit(paused, Some(captured.describe(Cause::Pause, None)), operation).await
        {
            self.continue_guest().await;
            return Err(error);
        }
        self.stop_serving(Interruption::Paused).await;
        self.discard(pausing.phase.vm()).await;
        Ok(())
    }

    async fn checkpoint(
        &mut self,
        name: Option<String>,
        contents: Contents,
        operation: Option<&OperationId>,
    ) -> Result<()> {
        if self.record.ceilings.storage_mib.is_some() {
            self.admit_checkpoint().await?;
        }
        let captured = self.machine()?.capture(contents, Then::Run).await?;
        self.record_checkpoint(captured, Cause::Request, name, operation).await?;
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

    pub(super) async fn record_checkpoint(
        &mut self,
        captured: Captured,
        cause: Cause,
        name: Option<String>,
        operation: Option<&OperationId>,
    ) -> Result<()> {
        let (state, _) = self.record.next(Input::Checkpointed(captured.id.clone()))?;
        self.commit(state, Some(captured.describe(cause, name)), operation).await
    }

    /// Replaces the VM. The old one stays whole until the new one is on record, so that a failure
    /// or a crash can go back to it.
    async fn switch(
        &mut self,
        checkpoint: CheckpointId,
        keep: Option<Contents>,
        operation: Option<&OperationId>,
    ) -> Result<()> {
        let before = self.state();
        self.gate.close();
        let launched = async {
            let (rolling_back, _) = self.record.next(Input::SwitchBegun)?;
            // Otherwise both VMs would run at once, and duplicate their external side effects.
            self.machine()?.halt().await?;
            // The old VM runs again briefly to be captured, and must have no network then.
            self.machine()?.go_offline();
            let machine = self.launch(&checkpoint, Contents::DiskAndMemory, before.size).await?;
            // Only requests need `RollingBack` stored, so the workload does not wait for it.
            if keep.is_some()
                && let Err(error) = self.commit(rolling_back, None, None).await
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
        let (vm, size) = (machine.id().clone(), machine.size());
        let Some(mut old) = self.running.take() else { return Ok(()) };

        let mut kept = None;
        let new = match keep {
            None => Some(machine),
            Some(contents) => {
                // Saving the old state takes a while, so requests are served meanwhile.
                old.client_agent.interrupt(Interruption::RolledBack);
                self.serve(machine);
                kept = Some(old.machine.capture(contents, Then::End).await);
                None
            }
        };
        let committed = async {
            let captured = kept.transpose()?;
            let kept = captured.as_ref().map(|captured| captured.id.clone());
            let (switched, _) =
                self.record.next(Input::Switched { checkpoint, vm: vm.clone(), size, kept })?;
            let described =
                captured.as_ref().map(|captured| captured.describe(Cause::Rollback, None));
            self.commit(switched, described, operation).await
        };
        match (committed.await, new) {
            (Ok(()), new) => {
                old.client_agent.interrupt(Interruption::RolledBack);
                new.into_iter().for_each(|machine| self.serve(machine));
                self.end(old.machine).await;
                self.crashes.clear();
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
                self.discard(Some(&vm)).await;
                self.running = Some(Running { client_agent: old.client_agent.fresh(), ..old });
                self.go_back(self.record.next(Input::SwitchUndone)?.0).await;
                Err(error)
            }
        }
    }

    async fn go_back(&mut self, state: SandboxState) {
        self.continue_guest().await;
        self.commit_or_retry(state).await;
        self.open_gate();
    }

    /// Works in every phase. The record is removed first: the next server ends any VM without one.
    pub(super) async fn delete(
        &mut self,
        purge: Purge,
        operation: Option<&OperationId>,
    ) -> Result<()> {
        self.report_usage().await;
        self.services.records.remove(&self.id, purge, operation).await?;
        self.deleted = true;
        self.services.networks.forget(&self.id);
        self.stop_serving(Interruption::Deleted).await;
        self.discard(self.record.state.phase.vm()).await;
        Ok(())
    }

    async fn launch(
        &mut self,
        checkpoint: &CheckpointId,
        contents: Contents,
        size: Size,
    ) -> Result<Box<dyn Machine>> {
        let network = self.network().await?;
        let (project, role) = (&self.record.project, Role::Sandbox(&self.id, &network));
        let launch = Launch { project, checkpoint, contents, size, role };
        let machine = self.services.machines.launch(launch).await?;
        if let Some(start) =
            self.record.defaults.start.clone().filter(|_| machine.has_just_booted())
        {
            let guest = Guest::ungated(self.endpoint(machine.agent().fresh(), machine.size()), ());
            // Only log a failure, so that the sandbox's files stay reachable.
            if let Err(error) = guest.start_service(start).await {
                tracing::warn!(%error, "the template's start command did not start");
            }
        }
        Ok(machine)
    }

    /// Lets the guest run again. After a failure each probe retries, until it counts as crashed.
    pub(super) async fn continue_guest(&mut self) {
        if let (Some(running), Some(egress)) = (&mut self.running, &self.egress) {
            let online = running.machine.go_online(&egress.network).await;
            if let Err(error) = &online {
                tracing::warn!(%error, "the sandbox has no network yet");
            }
            running.probes.owes_thaw = running.machine.proceed().await.and(online).is_err();
        }
    }

    async fn end(&self, machine: Box<dyn Machine>) {
        machine.kill().await;
        self.services.machines.discard(machine.id()).await;
    }

    pub(super) async fn discard(&self, vm: Option<&VmId>) {
        if let Some(vm) = vm {
            self.services.machines.discard(vm).await;
        }
    }
}
