//! Recovery after a crash of the server, a VMM or the host.

use tokio::time::Instant;
use warren_model::{Cause, CheckpointId, Code, Interruption, Result, Trigger};
use warren_node_api::Contents;
use warren_node_api::lifecycle::{CRASH_WINDOW, CrashedDisk, Input};

use super::Task;

impl Task {
    /// Handles a VM that the record names and this task does not have: adopts it if it is alive,
    /// and recovers the sandbox if not.
    pub(super) async fn take_over(&mut self) -> Result<()> {
        let state = self.state();
        let Some(vm) = state.phase.vm().filter(|_| self.running.is_none()) else { return Ok(()) };
        self.network().await?;
        let Some(machine) = self.services.machines.adopt(vm, &self.record.project).await? else {
            return self.recover("its VM was gone, as after a reboot of the host", false).await;
        };
        self.record_fact(Input::Adopted).await?;
        self.serve(machine, None);
        // The last server may have died with the guest stopped or its workload frozen.
        self.continue_guest().await;
        self.running.iter_mut().for_each(|running| running.probes.assume_changed());
        Ok(())
    }

    pub(super) async fn crashed(&mut self, why: String) {
        tracing::warn!(why, "the sandbox's VM is lost");
        self.gate.close();
        self.report_usage().await;
        // The pager kills a VMM that reaches a damaged page, which looks like any other death.
        let damage = self.services.machines.damage_in(&self.record.state.checkpoint).await;
        if let (Some(damage), Some(running)) = (&damage, &self.running) {
            running.client_agent.interrupt_with(damage.clone());
        }
        let is_damaged = damage.is_some();
        let why = damage.map_or(why, |damage| damage.detail);
        self.stop_serving(Interruption::Lost).await;
        self.crashes.retain(|crash| crash.elapsed() < CRASH_WINDOW);
        self.crashes.push_back(Instant::now());
        if let Err(error) = self.recover(&why, is_damaged).await {
            tracing::error!(%error, "the sandbox cannot be recovered yet");
        }
    }

    /// Keeps the dead VM's disk as a checkpoint, then launches that or the newest one before it.
    /// After an error the disk is still there, and `take_over` tries again.
    async fn recover(&mut self, why: &str, is_damaged: bool) -> Result<()> {
        let dead = self.state();
        self.actor = Trigger::Crash.into();
        if let Err(error) = self.save_crashed_disk(why, is_damaged).await {
            self.record_fact(Input::DiskNotSaved { why: why.into(), error }).await?;
            return Err(
                Code::SandboxFailed.because(self.record.state.reason.as_deref().unwrap_or(why))
            );
        }
        self.discard(dead.phase.vm()).await;

        let recover = |contents| Input::Recover { why: why.into(), contents };
        let mut launched = self.apply(recover(Contents::DiskAndMemory), None).await;
        if launched.as_ref().is_err_and(|error| error.code == Code::MemoryIncompatible) {
            launched = self.apply(recover(Contents::DiskOnly), None).await;
        }
        let Err(error) = launched else { return Ok(()) };
        self.record_fact(Input::RecoveryFailed { why: why.into(), error }).await
    }

    async fn save_crashed_disk(&mut self, why: &str, is_damaged: bool) -> Result<()> {
        let (machines, dead) = (self.services.machines.clone(), self.state());
        let Some(vm) = dead.phase.vm() else { return Ok(()) };
        let salvaged =
            machines.salvage(&CheckpointId::generate(), vm, &dead.checkpoint, dead.size).await?;
        let disk = salvaged
            .as_ref()
            .map(|it| CrashedDisk { checkpoint: it.disk.id.clone(), has_changed: it.has_changed });
        let (taken_at, recent_crashes) =
            (machines.created_at(&dead.checkpoint).await, self.crashes.len());
        let (state, _) = self.record.next(Input::DiskSaved {
            why: why.into(),
            disk,
            taken_at,
            recent_crashes,
            is_damaged,
        })?;
        self.commit(state, salvaged.as_ref().map(|it| it.disk.describe(Cause::Crash, None)), None)
            .await
    }
}
