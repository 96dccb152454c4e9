//! One sandbox's history, as its node records it.
//!
//! Each step notes the checkpoint that has the files which it found. That is the VM's last one, the
//! *basis*, unless something has changed since. A step that changes something asks the sandbox's
//! task for a capture once it has ended, and the next step waits only until the guest has been
//! stopped for that. Whatever fails here, the step still runs; it just cannot be undone.
//!
//! ```text
//! step 1  [ writes ]                   step 2  [ reads ]   step 3  [ writes ]
//! task              [ stop | store A ]                                       [ stop | store B ]
//! before   launch                               A                   A
//! ```

mod recorder;
mod saver;
mod state;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;
use warren_model::{CheckpointId, Outside, Result, SandboxId};
use warren_node_api::{Agent, GuestGate, RecordStore};
use warren_protocol::Activity;

pub(crate) use self::recorder::Recorder;
pub(crate) use self::state::Launched;
use self::state::State;

/// For the agent to say what has changed, and then for the commands that it says have ended.
const ASKING_LIMIT: Duration = Duration::from_secs(5);

pub(crate) struct History {
    sandbox: SandboxId,
    records: Arc<dyn RecordStore>,
    gate: Arc<GuestGate>,
    state: watch::Sender<State>,
    vm: Mutex<Option<Arc<Vm>>>,
    /// Held while steps are being saved, so that they arrive in order.
    saving: tokio::sync::Mutex<()>,
    urgent: Notify,
}

/// The VM whose steps are being recorded.
struct Vm {
    agent: Agent,
    generation: u32,
    loaded: tokio::sync::OnceCell<()>,
    gone: CancellationToken,
}

impl History {
    pub(crate) fn new(
        sandbox: &SandboxId,
        records: Arc<dyn RecordStore>,
        gate: Arc<GuestGate>,
    ) -> Arc<Self> {
        let (state, vm, saving, urgent) = Default::default();
        Arc::new(Self { sandbox: sandbox.clone(), records, gate, state, vm, saving, urgent })
    }

    /// Begins to record a VM's steps. `launch` names the checkpoint whose memory it has just loaded.
    pub(crate) fn start(self: &Arc<Self>, agent: Agent, generation: u32, launch: Option<Launched>) {
        self.stop();
        let (loaded, gone) = Default::default();
        let vm = Arc::new(Vm { agent, generation, loaded, gone });
        self.change(|state| state.restart(launch));
        *self.vm.lock() = Some(vm.clone());
        tokio::spawn(self.clone().keep_saving(vm).in_current_span());
    }

    pub(crate) fn stop(&self) {
        if let Some(vm) = self.vm.lock().take() {
            self.change(|state| {
                vm.gone.cancel();
                state.stop();
            });
        }
    }

    pub(crate) fn keep_states(&self, keeps_states: bool) {
        self.change(|state| state.keeps_states = keeps_states);
    }

    pub(crate) fn note_outside(&self, outside: &Outside) {
        self.state.send_if_modified(|state| state.note_outside(outside));
    }

    pub(crate) async fn capture_wanted(&self) {
        self.until(State::wants_capture).await;
    }

    /// Every capture of the VM must come through here, since each resets what the agent compares
    /// with.
    pub(crate) fn begin_capture(self: &Arc<Self>) -> Capture {
        self.change(State::capture_begins);
        let (id, next_step) = (CheckpointId::generate(), Mutex::default());
        Capture { history: self.clone(), id, next_step, is_stored: false }
    }

    /// Returns once the record store has all that has happened, or after `wait`.
    pub(crate) async fn settle(self: &Arc<Self>, wait: Duration) {
        let vm = self.vm.lock().clone();
        let settling = async {
            if let Some(vm) = vm.filter(|_| self.gate.is_open())
                && self.load(&vm).await.is_ok()
                && self.state.borrow().followed().next().is_some()
            {
                self.catch_up(&vm, false).await;
            }
            self.until(State::is_settled).await;
            self.urgent.notify_one();
            self.until(|state| state.unsaved().next().is_none()).await;
        };
        let _ = timeout(wait, settling).await;
    }

    /// Asks the guest what has changed, and waits until the commands that have ended there have
    /// ended here too.
    async fn catch_up(&self, vm: &Vm, flush: bool) -> Option<Activity> {
        let mut ended = Vec::from_iter(self.state.borrow().followed());
        let activity = vm.activity(flush).await?;
        let runs = |n: &u64| {
            self.state.borrow().command_of(*n).is_some_and(|id| activity.running.contains(&id))
        };
        ended.retain(|n| !runs(n));
        let caught_up = self.until(|state| state.followed().all(|n| !ended.contains(&n)));
        let _ = timeout(ASKING_LIMIT, caught_up).await;
        Some(activity)
    }

    /// Reads where the history stands, once for each VM: a rollback or another node has moved it.
    async fn load(self: &Arc<Self>, vm: &Arc<Vm>) -> Result<()> {
        let loading = async || {
            self.save().await?;
            let recent = self.records.recent_steps(&self.sandbox).await?;
            for n in self.change_for(vm, |state| state.load(recent)).unwrap_or_default() {
                tokio::spawn(self.clone().follow(vm.clone(), n).in_current_span());
            }
            Ok(())
        };
        vm.loaded.get_or_try_init(loading).await.copied()
    }

    async fn until(&self, condition: impl FnMut(&State) -> bool) {
        // This fails only once the sender is gone, and `self` has it.
        let _ = self.state.subscribe().wait_for(condition).await;
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        self.state.send_modify(change);
    }

    /// `None`, with nothing changed, if that VM is no longer the sandbox's.
    fn change_for<T>(&self, vm: &Vm, change: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut result = None;
        self.change(|state| result = (!vm.gone.is_cancelled()).then(|| change(state)));
        result
    }
}

impl Vm {
    async fn activity(&self, flush: bool) -> Option<Activity> {
        timeout(ASKING_LIMIT, self.agent.activity(flush)).await.ok()?.ok()
    }
}

/// A capture that is under way. Dropped before [`Capture::stored`], it has failed.
pub(crate) struct Capture {
    history: Arc<History>,
    pub id: CheckpointId,
    next_step: Mutex<Option<u64>>,
    is_stored: bool,
}

impl Capture {
    /// What it holds is fixed now, so steps may go on.
    pub(crate) fn stopped(&self, has_memory: bool) {
        let is_loaded = self.history.vm.lock().as_ref().is_some_and(|vm| vm.loaded.initialized());
        self.history.change(|state| {
            let next_step = state.capture_stopped(&self.id, has_memory);
            *self.next_step.lock() = is_loaded.then_some(next_step);
        });
    }

    pub(crate) fn next_step(&self) -> Option<u64> {
        *self.next_step.lock()
    }

    pub(crate) fn stored(mut self) {
        self.is_stored = true;
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.history.change(|state| state.capture_ended(self.is_stored));
    }
}
