//! The gate through which commands and file calls reach the guest agent, without waiting in the
//! lifecycle queue. It counts open sessions, so that the sandbox's task can tell when it is idle.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;
use warren_model::{Code, Result, Size};

use crate::{Agent, CommandDefaults, ConnectionPurpose, StepRecorder};

/// The most requests and streams that one sandbox may have open.
pub(super) const SESSION_LIMIT: usize = 512;
/// How many of those may be tunnels, so that traffic to a public port cannot lock the owner out.
const TUNNEL_LIMIT: usize = 384;

/// One VM, serving one generation of a sandbox.
pub struct GuestEndpoint {
    pub agent: Agent,
    pub generation: u32,
    pub size: Size,
    pub defaults: CommandDefaults,
    pub(super) recorder: Option<Arc<dyn StepRecorder>>,
    tunnels: Arc<Semaphore>,
}

impl GuestEndpoint {
    pub fn new(agent: Agent, generation: u32, size: Size, defaults: CommandDefaults) -> Self {
        let tunnels = Arc::new(Semaphore::new(TUNNEL_LIMIT));
        Self { agent, generation, size, defaults, recorder: None, tunnels }
    }

    pub fn recorded_by(self, recorder: Arc<dyn StepRecorder>) -> Self {
        Self { recorder: Some(recorder), ..self }
    }

    pub(super) fn admit_tunnel(&self) -> Result<OwnedSemaphorePermit> {
        self.tunnels.clone().try_acquire_owned().map_err(|_| {
            Code::TooManyRequests.because(format!(
                "the sandbox's ports have {TUNNEL_LIMIT} connections open; close some"
            ))
        })
    }
}

#[derive(Default)]
pub struct GuestGate(pub(super) Mutex<GateState>);

#[derive(Default)]
pub(super) struct GateState {
    pub endpoint: Option<Arc<GuestEndpoint>>,
    pub sessions: usize,
    tunnels: Option<Arc<Semaphore>>,
    last_activity: Option<Instant>,
    /// Sessions under way that have changed the sandbox, and may change it more.
    changing_sessions: usize,
    changed: bool,
    has_started_a_service: bool,
    /// What a crash has lost. Every new session gets a copy, until a command consumes it.
    pub notice: Option<String>,
}

impl GateState {
    fn idle_for(&self) -> Duration {
        self.last_activity
            .filter(|_| self.sessions == 0)
            .map_or(Duration::ZERO, |last| last.elapsed())
    }
}

impl GuestGate {
    pub fn open(&self, endpoint: GuestEndpoint) {
        self.replace(endpoint);
        self.note_activity();
    }

    /// Like `open`, but does not count as activity. Open tunnels still count against the limit.
    pub fn replace(&self, endpoint: GuestEndpoint) {
        let mut state = self.0.lock();
        let tunnels = state.tunnels.get_or_insert(endpoint.tunnels).clone();
        state.endpoint = Some(Arc::new(GuestEndpoint { tunnels, ..endpoint }));
    }

    /// Stores a message that tells the next command what a crash has lost.
    pub fn leave_notice(&self, notice: String) {
        self.0.lock().notice = Some(notice);
    }

    /// Refuses new sessions. Open sessions continue until their agent is interrupted.
    pub fn close(&self) {
        self.0.lock().endpoint = None;
    }

    /// Checks and closes atomically, so that an idle pause interrupts no request.
    pub fn close_if_idle_for(&self, limit: Duration) -> bool {
        let mut state = self.0.lock();
        let idle = state.idle_for() >= limit;
        if idle {
            state.endpoint = None;
        }
        idle
    }

    pub fn is_open(&self) -> bool {
        self.0.lock().endpoint.is_some()
    }

    /// Whether a session has ever started a process that is no step's.
    pub fn has_started_a_service(&self) -> bool {
        self.0.lock().has_started_a_service
    }

    pub fn idle_for(&self) -> Duration {
        self.0.lock().idle_for()
    }

    /// How long the sandbox has been idle. `None` while the gate is closed.
    pub fn open_and_idle_for(&self) -> Option<Duration> {
        let state = self.0.lock();
        state.endpoint.as_ref().map(|_| state.idle_for())
    }

    pub fn note_activity(&self) {
        self.0.lock().last_activity = Some(Instant::now());
    }

    /// Whether a session has changed the sandbox since the last call.
    pub fn take_changed(&self) -> bool {
        let mut state = self.0.lock();
        std::mem::take(&mut state.changed) || state.changing_sessions > 0
    }
}

pub(super) enum Session {
    Sandbox {
        gate: Arc<GuestGate>,
        changing: AtomicBool,
    },
    /// A session that no gate counts. Dropping it releases any VM that was launched for it.
    Ungated {
        _vm: Box<dyn Any + Send + Sync>,
    },
}

impl Session {
    pub(super) fn note(&self, purpose: ConnectionPurpose) {
        if let (
            Self::Sandbox { gate, changing },
            ConnectionPurpose::Change | ConnectionPurpose::Command | ConnectionPurpose::Service,
        ) = (self, purpose)
        {
            let mut state = gate.0.lock();
            state.changing_sessions += usize::from(!changing.swap(true, Ordering::Relaxed));
            state.has_started_a_service |= purpose == ConnectionPurpose::Service;
            state.notice.take_if(|_| purpose == ConnectionPurpose::Command);
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Self::Sandbox { gate, changing } = self {
            let mut state = gate.0.lock();
            state.sessions -= 1;
            state.last_activity = Some(Instant::now());
            if *changing.get_mut() {
                state.changing_sessions -= 1;
                state.changed = true;
            }
        }
    }
}
