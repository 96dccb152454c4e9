//! Each of the lifecycle's effects, as a sequence of launches, captures and stored updates.

use tokio::time::Instant;
use warren_model::{Cause, CheckpointId, Interruption, OperationId, Result, Size, VmId};
use warren_node_api::lifecycle::{Effect, Input, LaunchPlan, PausePlan};
use warren_node_api::trace::Trace;
use warren_node_api::{Contents, Guest, NewCheckpoint, Purge};

use super::Task;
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
            Effect::Checkpoint { label, contents } => {
                self.checkpoint_on_request(label, contents, operation).await
            }
            Effect::CheckpointForFork => self.checkpoint_for(Cause::Fork).await,
            Effect::CopyCheckpoint { label, contents } => {
                let copy =
                    self.services.machines.copy(&self.record.state.checkpoint, contents).await?;
                let new =
                    NewCheckpoint { note: label.note, ..copy.describe(Cause::Request, label.name) };
                self.commit(self.state(), Some(new), operation).await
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
        let at = Instant::now();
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
        self.serve_launched(machine, at);
        Ok(())
    }

    async fn pause(&mut self, plan: PausePlan, operation: Option<&OperationId>) -> Result<()> {
        let pausing = self.state();
        let (captured, capture) = self.capture(plan.contents, Then::End).await?;
        self.report_usage().await;
        let (paused, _) =
            self.record.next(Input::Paused { plan, checkpoint: captured.id.clone() })?;
        if let Err(error) =
            self.commit(paused, Some(captured.describe(Cause::Pause, None)), operation).await
        {
            self.continue_guest().await;
            return Err(error);
        }
        capture.stored();
        self.stop_serving(Interruption::Paused).await;
        self.discard(pausing.phase.vm()).await;
        Ok(())
    }

    /// Works in every phase. The record is removed first: the next server ends any VM without one.
    pub(super) async fn delete(
        &mut self,
        purge: Purge,
        operation: Option<&OperationId>,
    ) -> Result<()> {
        self.report_usage().await;
        self.services.records.remove(&self.id, purge, operation, &self.actor).await?;
        self.deleted = true;
        self.services.networks.forget(&self.id);
        self.stop_serving(Interruption::Deleted).await;
        self.left_behind.kill(&*self.services.machines).await;
        for vm in self.record.state.vms() {
            self.services.machines.discard(vm).await;
        }
        Ok(())
    }

    pub(super) async fn launch(
        &mut self,
        checkpoint: &CheckpointId,
        contents: Contents,
        size: Size,
    ) -> Result<Box<dyn Machine>> {
        let network = self.network().await?;
        let (project, role) =
            (&self.record.project, Role::Sandbox(&self.id, &network, &self.record));
        let launch = Launch { project, checkpoint, contents, size, role };
        let span = Trace::current().span(|| "launch".into());
        let launched = span.enter(self.services.machines.launch(launch)).await;
        let machine = span.end(launched)?;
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
            let online = running.machine.go_online(egress.network(), &self.record.volumes).await;
            if let Err(error) = &online {
                tracing::warn!(%error, "the sandbox has no network yet");
            }
            running.probes.owes_thaw = running.machine.proceed().await.and(online).is_err();
        }
    }

    pub(super) async fn end(&self, machine: Box<dyn Machine>) {
        machine.kill().await;
        self.services.machines.discard(machine.id()).await;
    }

    pub(super) async fn discard(&self, vm: Option<&VmId>) {
        if let Some(vm) = vm {
            self.services.machines.discard(vm).await;
        }
    }
}
