//! One step, from the wait for the state before it to its end.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{sleep, timeout};
use warren_model::{CheckpointId, Code, Error, Result, StepKind};
use warren_node_api::{NewStep, OpenStep, StepEnd, StepRecorder};

use super::state::{Ending, State};
use super::{ASKING_LIMIT, History, Vm};

/// After this long without a checkpoint, a step runs and cannot be undone.
const CHECKPOINT_WAIT: Duration = Duration::from_secs(30);
/// How long a reply waits for its step to be in the database. A slow one must not slow commands.
const SAVE_WAIT: Duration = Duration::from_millis(25);
/// The first and the longest interval for polling a command that the agent cannot wait for.
const FIRST_POLL: Duration = Duration::from_millis(50);
const LONGEST_POLL: Duration = Duration::from_secs(5);

pub(crate) struct Recorder(pub Arc<History>);

struct Step {
    history: Arc<History>,
    vm: Arc<Vm>,
    n: u64,
    /// The agent's count when it began. The agent keeps a command's itself.
    file_changes: Option<u64>,
    has_ended: bool,
}

fn interrupted() -> Error {
    Code::Interrupted.because("the sandbox was being paused or rolled back; try again")
}

#[async_trait]
impl StepRecorder for Recorder {
    async fn begin(&self, step: NewStep) -> Result<Option<Box<dyn OpenStep>>> {
        let history = &self.0;
        let vm = history.vm.lock().clone().ok_or_else(interrupted)?;
        if !matches!(timeout(ASKING_LIMIT, history.load(&vm)).await, Ok(Ok(()))) {
            history.change(State::miss_a_step);
            return Ok(None);
        }
        let file_changes = match step.kind {
            StepKind::Command => None,
            StepKind::Code | StepKind::File => vm.activity(false).await.map(|it| it.file_changes),
        };
        let before = timeout(CHECKPOINT_WAIT, history.state_before(&vm)).await.ok().flatten();
        // The task closes the gate and then saves the steps, so none slips in after a rollback.
        let begun = history.change_for(&vm, |state| {
            history.gate.is_open().then(|| state.begin(step, vm.generation, before))
        });
        let Some(n) = begun.flatten().ok_or_else(interrupted)? else { return Ok(None) };
        history.urgent.notify_one();
        Ok(Some(Box::new(Step { history: history.clone(), vm, n, file_changes, has_ended: false })))
    }
}

impl History {
    /// A checkpoint with the files that the guest has now.
    async fn state_before(&self, vm: &Vm) -> Option<CheckpointId> {
        let at_first = Some(self.state.borrow()).filter(|state| state.keeps_states)?.captures;
        loop {
            self.until(State::is_steady).await;
            let may_be_quiet = !self.gate.has_started_a_service();
            let asked_at = match &*self.state.borrow() {
                state if !state.is_steady() => continue,
                state => match state.known_before(at_first, may_be_quiet) {
                    Some(before) => return before,
                    None => state.captures,
                },
            };
            let is_unsaved = self.catch_up(vm, true).await.is_none_or(|it| it.unsaved);
            let before = self.change_for(vm, |state| {
                let still_holds = state.captures == asked_at && state.is_steady();
                still_holds.then(|| state.before_or_request(is_unsaved)).flatten()
            })?;
            if before.is_some() {
                return before;
            }
        }
    }

    /// Waits for a command that runs on after its request.
    pub(super) async fn follow(self: Arc<Self>, vm: Arc<Vm>, n: u64) {
        let Some(id) = self.state.borrow().command_of(n) else { return };
        let ending = async {
            let mut interval = FIRST_POLL;
            loop {
                if let Ok(outcome) = vm.agent.outcome(&id).await {
                    return Some(vm.ending(StepEnd::Reported(outcome), None).await);
                }
                match vm.agent.exit_of(&id).await {
                    Ok(Some(exit)) => {
                        let (exit_code, output) = (Some(exit.exit_code), String::new());
                        return Some(vm.ending(StepEnd::Done { exit_code, output }, None).await);
                    }
                    Err(error) if error.code == Code::CommandNotFound => return None,
                    _ => sleep(interval).await,
                }
                interval = LONGEST_POLL.min(2 * interval);
            }
        };
        match vm.gone.run_until_cancelled(ending).await.flatten() {
            Some(ending) => self.change_for(&vm, |state| state.end(n, ending)),
            None => self.change_for(&vm, |state| state.abandon(n)),
        };
    }
}

impl Vm {
    async fn ending(&self, end: StepEnd, file_changes: Option<u64>) -> Ending {
        let (exit_code, output) = match end {
            StepEnd::Reported(outcome) => {
                return Ending {
                    exit_code: Some(outcome.exit.code),
                    timed_out: outcome.exit.timed_out,
                    output: outcome.output,
                    changed: outcome.changed,
                    left_processes: outcome.left_processes,
                    activity: Some(outcome.activity),
                };
            }
            StepEnd::Refused(output) => return Ending { output, ..Ending::default() },
            StepEnd::Done { exit_code, output } => (exit_code, output),
            StepEnd::Unseen => (None, String::new()),
        };
        let activity = self.activity(false).await;
        let changed = activity.as_ref().is_none_or(|it| Some(it.file_changes) != file_changes);
        Ending { exit_code, output, changed, activity, ..Ending::default() }
    }
}

impl Step {
    /// Goes on in a task of its own, so that a client who hangs up cannot leave it half done.
    fn finish(&mut self, end: StepEnd) -> tokio::task::JoinHandle<()> {
        self.has_ended = true;
        let (history, vm, n, file_changes) =
            (self.history.clone(), self.vm.clone(), self.n, self.file_changes);
        tokio::spawn(async move {
            let is_command = history.state.borrow().command_of(n).is_some();
            if is_command && matches!(end, StepEnd::Unseen) {
                if history.change_for(&vm, |state| state.follow(n)).is_some() {
                    tokio::spawn(history.follow(vm, n));
                }
                return;
            }
            let ending = vm.ending(end, file_changes).await;
            history.change_for(&vm, |state| state.end(n, ending));
            if !is_command {
                history.urgent.notify_one();
            }
        })
    }
}

#[async_trait]
impl OpenStep for Step {
    fn n(&self) -> u64 {
        self.n
    }

    async fn end(mut self: Box<Self>, end: StepEnd) {
        let _ = self.finish(end).await;
        let _ = timeout(SAVE_WAIT, self.history.until(|state| state.is_safe(self.n))).await;
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        if !self.has_ended && tokio::runtime::Handle::try_current().is_ok() {
            self.finish(StepEnd::Unseen);
        }
    }
}
