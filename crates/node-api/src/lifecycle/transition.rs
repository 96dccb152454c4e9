//! The transition function.

use std::time::Duration;

use jiff::Timestamp;
use warren_model::{CheckpointId, Code, OnCrash, OnTimeout, Result, SandboxSettings, State};

use super::inputs::{CrashedDisk, Effect, Input, Kept, LaunchPlan, PausePlan};
use super::state::{Pause, PauseKind, Phase, SandboxState, Saving, StateFields};
use crate::requests::Contents::{self, DiskAndMemory, DiskOnly};
use crate::requests::{Purge, Request, Waking};

/// After this many crashes within [`CRASH_WINDOW`], the sandbox fails and is not recovered.
pub const CRASH_LIMIT: usize = 3;
pub const CRASH_WINDOW: Duration = Duration::from_secs(10 * 60);

/// Returns the next state, and any effect to carry out. An error refuses the input.
pub fn next(
    state: &SandboxState,
    input: Input,
    settings: &SandboxSettings,
    now: Timestamp,
) -> Result<(SandboxState, Option<Effect>)> {
    let mut step = Step { state: state.0.clone(), settings, now };
    let effect = step.take(input)?;
    // Retention counts from `since`, and must not include time that was spent any other way.
    if step.state.phase.retention_is_running() && !state.phase.retention_is_running() {
        step.state.since = now;
    }
    Ok((SandboxState(step.state), effect))
}

/// One transition in progress. It edits a copy of the state.
struct Step<'a> {
    state: StateFields,
    settings: &'a SandboxSettings,
    now: Timestamp,
}

impl Step<'_> {
    fn take(&mut self, input: Input) -> Result<Option<Effect>> {
        use Phase::{Crashed, Failed, Paused, Pausing, Running, Starting};
        match (self.state.phase.clone(), input) {
            (_, Input::Request(request)) => return self.request(request),
            (Paused(Pause { kind: PauseKind::Move, .. }), Input::ResumeIfMoving) => {
                let reason = self.state.reason.clone();
                return Ok(self.launch(LaunchPlan { reason, ..self.plan(DiskAndMemory) }));
            }
            (_, Input::ResumeIfMoving) | (Failed { .. }, Input::Recover { .. }) => {}

            (Running { .. }, Input::Expired) => {
                let reason = format!("its timeout of {} s ran out", self.settings.timeout_s);
                return Ok(match self.settings.on_timeout {
                    OnTimeout::Delete => Some(Effect::Delete(Purge::Automatic)),
                    OnTimeout::Pause => {
                        self.pause(DiskAndMemory, PauseKind::Ordinary, Some(&reason))
                    }
                    OnTimeout::PauseWithoutMemory => {
                        self.pause(DiskOnly, PauseKind::Ordinary, Some(&reason))
                    }
                });
            }
            (Paused(Pause { kind: PauseKind::Ordinary, .. }), Input::Expired) => {
                return Ok(Some(Effect::Delete(Purge::Automatic)));
            }
            (Running { .. }, Input::Idle) => {
                let reason = format!("it was idle for {} s", self.settings.idle_timeout_s);
                return Ok(self.pause(DiskAndMemory, PauseKind::Ordinary, Some(&reason)));
            }
            (Running { .. }, Input::OverQuota) => {
                let reason = "it wrote past its project's storage quota; delete files, checkpoints or sandboxes";
                return Ok(self.pause(DiskAndMemory, PauseKind::Ordinary, Some(reason)));
            }
            (Running { .. }, Input::UnsafeVmm) => {
                return Ok(self.pause(
                    DiskAndMemory,
                    PauseKind::Ordinary,
                    Some("its VMM had a security flaw"),
                ));
            }
            (_, Input::Expired | Input::Idle | Input::OverQuota | Input::UnsafeVmm) => {}
            (_, Input::SetReason(reason)) => self.state.reason = reason,

            (Starting(_) | Paused(_), Input::OriginMade(checkpoint)) => {
                self.state.checkpoint = checkpoint
            }
            (Starting(pause), Input::Launched { plan, vm, size }) => {
                let is_loss = pause.after_loss && plan.generation == self.state.generation;
                let LaunchPlan { checkpoint, reason, generation, kept_checkpoint, since, .. } =
                    plan;
                let (phase, since) = (Running { vm }, since.unwrap_or(self.now));
                self.state = StateFields {
                    phase,
                    reason,
                    since,
                    generation,
                    size,
                    checkpoint,
                    kept_checkpoint,
                    saving: self.state.saving.take(),
                };
                return Ok(self.state.reason.clone().filter(|_| is_loss).map(Effect::Notify));
            }
            (
                Pausing { .. },
                Input::Paused { plan: PausePlan { kind, reason, .. }, checkpoint },
            ) => {
                self.state.phase = Paused(Pause { kind, after_loss: false });
                (self.state.reason, self.state.since, self.state.checkpoint) =
                    (reason, self.now, checkpoint);
            }
            (Running { .. }, Input::Checkpointed(checkpoint)) => self.state.checkpoint = checkpoint,
            (Running { vm: old }, Input::Switched { checkpoint, vm, size, kept }) => {
                let before = self.state.clone();
                let saving = kept.clone().map(|(checkpoint, contents)| Saving {
                    vm: old,
                    checkpoint,
                    base: before.checkpoint,
                    size: before.size,
                    contents,
                });
                self.state = StateFields {
                    phase: Running { vm },
                    reason: Some(rolled_back_to(&checkpoint)),
                    since: before.since,
                    generation: before.generation + 1,
                    size,
                    checkpoint,
                    kept_checkpoint: kept.map(|(checkpoint, _)| checkpoint),
                    saving: saving.or(before.saving),
                };
            }
            (_, Input::LeftBehindSaved(kept)) => self.end_saving(kept),
            (Running { vm } | Pausing { vm } | Crashed { vm }, Input::Adopted) => {
                self.state.phase = Running { vm };
            }
            (Paused(pause), Input::MoveFailed(error)) => {
                let why = self.state.reason.take().unwrap_or_default();
                self.state.reason = Some(format!("{why}, but it did not launch: {error}"));
                self.state.phase = Paused(Pause { kind: PauseKind::Ordinary, ..pause });
            }

            (phase, Input::DiskSaved { why, disk, taken_at, recent_crashes, is_damaged })
                if phase.vm().is_some() =>
            {
                if is_damaged {
                    self.stop_for_damage(&why, disk);
                    return Ok(None);
                }
                self.go_on_after_crash(&why, disk, taken_at);
                let pause = Pause { kind: PauseKind::Ordinary, after_loss: true };
                // A `Crashed` sandbox has released its memory reservation, and must ask again.
                self.state.phase =
                    if matches!(phase, Crashed { .. }) { Paused(pause) } else { Starting(pause) };
                // It died while the server was away, which is not running time.
                if recent_crashes == 0 {
                    self.state.since = self.now;
                }
                if recent_crashes >= CRASH_LIMIT {
                    let minutes = CRASH_WINDOW.as_secs() / 60;
                    let reason = format!(
                        "it crashed {CRASH_LIMIT} times in {minutes} minutes, and the last time {why}"
                    );
                    self.stop(Failed { after_loss: true, is_damaged: false }, reason);
                }
            }
            (
                Running { vm } | Pausing { vm } | Crashed { vm },
                Input::DiskNotSaved { why, error },
            ) => {
                self.state.phase = Crashed { vm };
                self.state.reason =
                    Some(format!("{why}, and its disk cannot be saved yet: {error}"));
            }
            (Starting(_) | Paused(_), Input::Recover { why, contents }) => {
                let mut plan = self.plan(contents);
                // Or a guest could outlive its timeout by rebooting.
                plan.since = matches!(self.state.phase, Starting(_)).then_some(self.state.since);
                if contents == DiskOnly {
                    plan.reason = Some(format!("it was booted from its disk, since {why}"));
                }
                return Ok(self.launch(plan));
            }
            (Starting(_) | Paused(_), Input::RecoveryFailed { why, error }) => {
                let phase = match error.code {
                    // A shortage is temporary, so let the next request resume the sandbox.
                    Code::NoCapacity | Code::QuotaExceeded | Code::NodeUnavailable => {
                        Paused(Pause { kind: PauseKind::Pressure, after_loss: true })
                    }
                    code => {
                        Failed { after_loss: true, is_damaged: code == Code::CheckpointDamaged }
                    }
                };
                self.stop(phase, format!("{why}, and it did not launch again: {error}"));
            }
            (_, Input::NodeLost { node, checkpoint, taken_at }) => {
                self.lose_node(&node, checkpoint, taken_at)
            }

            (phase, input) => {
                return Err(Code::Internal.because(format!("{input:?} cannot follow {phase:?}")));
            }
        }
        Ok(None)
    }

    fn request(&mut self, request: Request) -> Result<Option<Effect>> {
        use Phase::{Crashed, Failed, Paused, Pausing, Running, Starting};
        use Request as R;
        let refuse = |code: Code, detail| Err(code.because(detail));
        Ok(match (self.state.phase.clone(), request) {
            (_, R::Delete(purge)) => Some(Effect::Delete(purge)),
            (_, R::Refresh) => Some(Effect::ReadSettings),
            (Starting(_), R::Start) => self.launch(self.plan(DiskAndMemory)),
            // The server died during a resume. Control deletes new sandboxes found in this phase.
            (Starting(pause), R::Reconcile) => {
                self.state.phase = Paused(pause);
                None
            }
            (Running { .. }, R::Shutdown) => {
                self.pause(DiskAndMemory, PauseKind::Ordinary, Some("the server stopped"))
            }
            (Running { .. }, R::Evict) => {
                let reason = "it was moved with its memory, since its node was drained";
                self.pause(DiskAndMemory, PauseKind::Move, Some(reason))
            }
            (Running { .. }, R::Preempt) => {
                let reason = "its host was short of memory; the next request wakes it";
                self.pause(DiskAndMemory, PauseKind::Pressure, Some(reason))
            }
            (_, R::Start | R::Reconcile | R::Shutdown | R::Evict | R::Preempt) => None,

            (Starting(_), _) => {
                return refuse(
                    Code::SandboxStarting,
                    "the sandbox is still being created; wait for that operation",
                );
            }
            // Requests wait in a queue until these are over.
            (Pausing { .. }, _) => {
                return refuse(Code::Interrupted, "the sandbox is being paused; try again");
            }
            (Running { .. }, R::Rollback { keep: Some(_), .. }) if self.state.saving.is_some() => {
                return refuse(
                    Code::Interrupted,
                    "the state that the last rollback left is not saved yet; try again",
                );
            }
            (Paused(_) | Failed { .. }, R::Resume { contents, size }) => self.launch(LaunchPlan {
                size: size.unwrap_or(self.state.size),
                ..self.plan(contents)
            }),
            (Paused(_) | Failed { .. }, R::Rollback { checkpoint, keep }) => {
                let plan = self.plan_rollback(checkpoint, keep);
                self.launch(plan)
            }
            (Failed { is_damaged: true, .. }, _) => {
                let why = self.state.reason.as_deref().unwrap_or_default();
                return Err(
                    Code::CheckpointDamaged.because(format!("the sandbox has failed: {why}"))
                );
            }
            (Failed { .. } | Crashed { .. }, _) => {
                return refuse(
                    Code::SandboxFailed,
                    "the sandbox has failed, and its `reason` says why; resume it, roll it back or delete it",
                );
            }

            (Running { .. }, R::Pause(contents)) => self.pause(contents, PauseKind::Ordinary, None),
            (Running { .. }, R::Checkpoint { label, contents }) => {
                Some(Effect::Checkpoint { label, contents })
            }
            (Running { .. }, R::Fork) => Some(Effect::CheckpointForFork),
            (Running { .. }, R::Rollback { checkpoint, keep }) => {
                Some(Effect::Switch { checkpoint, keep })
            }
            (Running { .. }, R::Access(_) | R::Resume { contents: DiskAndMemory, .. })
            | (Paused(_), R::Fork) => None,
            (Running { .. }, R::Resume { .. }) => {
                return refuse(
                    Code::SandboxRunning,
                    "the sandbox is running; pause it before you resume it without its memory",
                );
            }

            // An explicit pause turns any other kind into a user's pause.
            (Paused(pause), R::Pause(_)) => {
                if pause.kind == PauseKind::Pressure {
                    self.state.reason = None;
                }
                self.state.phase = Paused(Pause { kind: PauseKind::Ordinary, ..pause });
                None
            }
            (Paused(_), R::Checkpoint { label, contents }) => {
                Some(Effect::CopyCheckpoint { label, contents })
            }
            (Paused(pause), R::Access(Waking::Allowed))
                if self.settings.auto_resume || pause.kind != PauseKind::Ordinary =>
            {
                self.launch(self.plan(DiskAndMemory))
            }
            (Paused(_), R::Access(_)) => {
                return refuse(Code::SandboxPaused, "the sandbox is paused; resume it first");
            }
        })
    }

    /// Plans a launch from the sandbox's newest checkpoint.
    fn plan(&self, contents: Contents) -> LaunchPlan {
        let StateFields { phase, reason, generation, size, checkpoint, kept_checkpoint, .. } =
            self.state.clone();
        let reason = reason.filter(|_| phase.pause().after_loss);
        LaunchPlan { checkpoint, contents, size, reason, generation, kept_checkpoint, since: None }
    }

    /// Plans the rollback of a sandbox without a VM, whose present state is a checkpoint already.
    fn plan_rollback(&self, checkpoint: CheckpointId, keep: Option<Contents>) -> LaunchPlan {
        let state = &self.state;
        let left = match (&state.phase, self.settings.on_crash) {
            // The crashed disk.
            (Phase::Failed { .. }, OnCrash::Rewind) if state.kept_checkpoint.is_some() => {
                state.kept_checkpoint.clone()
            }
            _ => Some(state.checkpoint.clone()),
        };
        LaunchPlan {
            reason: Some(rolled_back_to(&checkpoint)),
            checkpoint,
            generation: state.generation + 1,
            kept_checkpoint: keep.and(left),
            ..self.plan(DiskAndMemory)
        }
    }

    fn launch(&mut self, plan: LaunchPlan) -> Option<Effect> {
        (self.state.phase, self.state.size) =
            (Phase::Starting(self.state.phase.pause()), plan.size);
        Some(Effect::Launch(plan))
    }

    fn pause(
        &mut self,
        contents: Contents,
        kind: PauseKind,
        reason: Option<&str>,
    ) -> Option<Effect> {
        self.state.phase = Phase::Pausing { vm: self.state.phase.vm()?.clone() };
        Some(Effect::Pause(PausePlan { contents, kind, reason: reason.map(Into::into) }))
    }

    fn stop(&mut self, phase: Phase, reason: String) {
        (self.state.phase, self.state.reason, self.state.since) = (phase, Some(reason), self.now);
    }

    fn end_saving(&mut self, kept: Kept) {
        let Some(Saving { checkpoint, .. }) = self.state.saving.take() else { return };
        let loss = match kept {
            Kept::Whole => return,
            Kept::DiskOnly => format!(
                "checkpoint {checkpoint} has only the files from before the rollback, since the VM was lost before its memory was saved"
            ),
            Kept::Nothing => {
                self.state.kept_checkpoint.take_if(|kept| *kept == checkpoint);
                "the state from before the rollback was lost before it was saved".into()
            }
        };
        let reasons = Vec::from_iter(self.state.reason.take().into_iter().chain([loss]));
        self.state.reason = Some(reasons.join("; "));
    }

    /// The disk is as sound as after any crash, so a resume boots it.
    fn stop_for_damage(&mut self, why: &str, disk: Option<CrashedDisk>) {
        let mut reason = format!("checkpoint_damaged: {why}");
        if let Some(CrashedDisk { checkpoint, .. }) = disk {
            reason += ". Its processes are lost; a resume boots it with its files";
            (self.state.checkpoint, self.state.kept_checkpoint) = (checkpoint, None);
        }
        self.state.generation += 1;
        self.stop(Phase::Failed { after_loss: true, is_damaged: true }, reason);
    }

    /// Chooses between the crashed disk and the newest checkpoint. They cannot be combined, since
    /// older memory would corrupt a newer disk.
    fn go_on_after_crash(
        &mut self,
        why: &str,
        disk: Option<CrashedDisk>,
        taken_at: Option<Timestamp>,
    ) {
        let taken = taken_at.map(|time| format!(", taken at {time}")).unwrap_or_default();
        let newest = format!("checkpoint {}{taken}", self.state.checkpoint);
        let (kept, outcome) = match disk {
            Some(CrashedDisk { checkpoint, has_changed: true })
                if self.settings.on_crash == OnCrash::Reboot =>
            {
                (
                    Some(std::mem::replace(&mut self.state.checkpoint, checkpoint)),
                    format!(
                        "it was rebooted with its files, and its processes were lost; they were last saved in {newest}"
                    ),
                )
            }
            Some(CrashedDisk { checkpoint, has_changed }) => {
                let files = if has_changed {
                    "the crashed disk is"
                } else {
                    "its disk had not changed, and is"
                };
                let outcome = format!("it went back to {newest}; {files} checkpoint {checkpoint}");
                (Some(checkpoint), outcome)
            }
            None => (None, format!("it went back to {newest}")),
        };
        self.state.kept_checkpoint = kept;
        self.state.reason = Some(format!("{why}, so {outcome}"));
        self.state.generation += 1;
    }

    fn lose_node(&mut self, node: &str, checkpoint: CheckpointId, taken_at: Option<Timestamp>) {
        let state = &mut self.state;
        state.reason = Some(match taken_at {
            Some(time) => format!(
                "recovered from checkpoint {checkpoint}, taken at {time:.0}, since node {node} was lost"
            ),
            None => format!(
                "started again from its template, since node {node} was lost and none of its checkpoints was replicated"
            ),
        });
        state.generation += 1;
        state.saving = None;
        // Keep the unreplicated checkpoint, for a rollback if the node returns.
        state.kept_checkpoint =
            Some(state.checkpoint.clone()).filter(|newest| *newest != checkpoint);
        state.checkpoint = checkpoint;
        let kind = match state.phase.public() {
            State::Paused | State::Failed => state.phase.pause().kind,
            State::Starting | State::Running | State::Pausing => PauseKind::Move,
        };
        if state.phase.public() != State::Paused {
            state.since = self.now;
        }
        state.phase = Phase::Paused(Pause { kind, after_loss: true });
    }
}

fn rolled_back_to(checkpoint: &CheckpointId) -> String {
    format!("rolled back to checkpoint {checkpoint}")
}
