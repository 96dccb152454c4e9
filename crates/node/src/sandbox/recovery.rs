//! Coming back from the death of a server, a VMM or the host.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;
use warren_model::{Cause, Code, Interruption, OnCrash, Result, State};

use super::Task;
use super::transitions::undone;
use crate::machines::Salvaged;
use crate::{Contents, Standing};

/// This many crashes within the window end the recoveries.
const CRASH_LIMIT: usize = 3;
const CRASH_WINDOW: Duration = Duration::from_secs(10 * 60);

impl Task {
    /// Sees to a VM that the record store names and this task does not have: adopts it if it lives, and
    /// recovers the sandbox if not.
    pub(super) async fn take_over(&mut self) -> Result<()> {
        let Some(vm) = self.standing().vm.filter(|_| self.running.is_none()) else { return Ok(()) };
        let mut standing = self.standing();
        if standing.switching {
            standing = undone(standing);
        }
        self.network().await?;
        let Some(machine) = self.node.machines.adopt(&vm, &self.record.project).await? else {
            self.record.standing = standing;
            return self.recover("its VM was gone, as after a reboot of the host").await;
        };
        standing.state = State::Running;
        if standing != self.record.standing {
            self.declare(standing).await;
        }
        self.serve(machine);
        // The last server may have died with the guest stopped or its workload frozen.
        self.run_on().await;
        self.running.iter_mut().for_each(|running| running.watch.assume_changed());
        Ok(())
    }

    /// A resume that a dead server had begun. New sandboxes in this state are deleted by control.
    pub(super) async fn abandon_unfinished_start(&mut self) -> Result<()> {
        if self.record.standing.state == State::Starting {
            self.declare(Standing { state: State::Paused, ..self.standing() }).await;
        }
        Ok(())
    }

    pub(super) async fn crashed(&mut self, why: String) {
        tracing::warn!(why, "the sandbox's VM is lost");
        self.report_usage().await;
        self.stop_serving(Interruption::Lost).await;
        self.crashes.retain(|crash| crash.elapsed() < CRASH_WINDOW);
        self.crashes.push_back(Instant::now());
        if let Err(error) = self.recover(&why).await {
            tracing::error!(%error, "the sandbox cannot be recovered yet");
        }
    }

    /// Keeps the dead VM's disk as a checkpoint, then launches that or the newest one before it.
    /// After an error the disk is still there, and `take_over` tries again.
    async fn recover(&mut self, why: &str) -> Result<()> {
        let dead = self.standing();
        if let Err(error) = self.keep_crashed_disk(why).await {
            let reason = format!("{why}, and its disk cannot be saved yet: {error}");
            self.declare(Standing { state: State::Failed, reason: Some(reason.clone()), ..dead })
                .await;
            return Err(Code::SandboxFailed.because(reason));
        }
        self.discard(dead.vm).await;

        let wanted = self.standing();
        let (state, reason) = if self.crashes.len() >= CRASH_LIMIT {
            let minutes = CRASH_WINDOW.as_secs() / 60;
            (
                State::Failed,
                format!(
                    "it crashed {CRASH_LIMIT} times in {minutes} minutes, and the last time {why}"
                ),
            )
        } else {
            let mut launched = self.launch_as(wanted.clone(), Contents::DiskAndMemory, None).await;
            if launched.as_ref().is_err_and(|error| error.code == Code::MemoryIncompatible) {
                let reason = Some(format!("it was booted from its disk, since {why}"));
                launched =
                    self.launch_as(Standing { reason, ..wanted }, Contents::DiskOnly, None).await;
            }
            match launched {
                Ok(()) => return Ok(()),
                Err(error) => (
                    match error.code {
                        // A shortage passes, and the next request then wakes it.
                        Code::NoCapacity | Code::QuotaExceeded => State::Paused,
                        _ => State::Failed,
                    },
                    format!("{why}, and it did not launch again: {error}"),
                ),
            }
        };
        self.declare(Standing {
            state,
            reason: Some(reason),
            since: Timestamp::now(),
            preempted: state == State::Paused,
            ..self.standing()
        })
        .await;
        Ok(())
    }

    /// Takes the sandbox to its next generation, with no VM. A crash from here on leaves it paused.
    async fn keep_crashed_disk(&mut self, why: &str) -> Result<()> {
        let (machines, dead) = (self.node.machines.clone(), self.standing());
        let salvaged = machines
            .salvage(dead.vm.as_deref().unwrap_or_default(), &dead.checkpoint, dead.size)
            .await?;
        let taken = machines.created_at(&dead.checkpoint).await;
        let taken = taken.map(|time| format!(", taken at {time}")).unwrap_or_default();
        let newest = dead.checkpoint.clone();
        // Older memory over a newer disk would corrupt it, so one of the two is left behind.
        let reboots = self.record.schedule.on_crash == OnCrash::Reboot;
        let (checkpoint, kept_checkpoint, outcome) = match &salvaged {
            Some(Salvaged { disk, has_changed: true }) if reboots => {
                let outcome = format!(
                    "it was rebooted with its files, and its processes were lost; they were last saved in checkpoint {newest}{taken}"
                );
                (disk.id.clone(), Some(newest), outcome)
            }
            Some(Salvaged { disk, has_changed }) => {
                let files = if *has_changed {
                    "the crashed disk is"
                } else {
                    "its disk had not changed, and is"
                };
                let outcome = format!(
                    "it went back to checkpoint {newest}{taken}; {files} checkpoint {}",
                    disk.id
                );
                (newest, Some(disk.id.clone()), outcome)
            }
            None => (newest.clone(), None, format!("it went back to checkpoint {newest}{taken}")),
        };
        let recovering = Standing {
            state: if dead.state == State::Failed { State::Paused } else { State::Starting },
            reason: Some(format!("{why}, so {outcome}")),
            generation: dead.generation + 1,
            checkpoint,
            kept_checkpoint,
            vm: None,
            rewound: true,
            ..dead
        };
        let crashed = salvaged.as_ref().map(|it| it.disk.describe(Cause::Crash, None));
        self.commit(recovering, crashed, None).await
    }
}
