//! Where requests enter a sandbox without queueing behind its task, and where the task sees
//! whether anyone is inside.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;
use warren_model::{Code, Result, Size};

use crate::{Agent, ConnectionPurpose, Defaults};

/// Open requests and streams for one sandbox.
pub(super) const SESSION_LIMIT: usize = 512;
/// Of those. Strangers on a public port must not shut the sandbox's owner out.
const TUNNEL_LIMIT: usize = 384;

/// One VM, serving one generation of a sandbox.
pub struct GuestEndpoint {
    pub agent: Agent,
    pub generation: u32,
    pub size: Size,
    pub defaults: Defaults,
    tunnels: Arc<Semaphore>,
}

impl GuestEndpoint {
    pub fn new(agent: Agent, generation: u32, size: Size, defaults: Defaults) -> Self {
        Self { agent, generation, size, defaults, tunnels: Arc::new(Semaphore::new(TUNNEL_LIMIT)) }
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
    /// For every session, until a command has been told.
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

    /// As `open`, for new settings. The tunnels that are open go on counting.
    pub fn replace(&self, endpoint: GuestEndpoint) {
        let mut state = self.0.lock();
        let tunnels = state.tunnels.get_or_insert(endpoint.tunnels).clone();
        state.endpoint = Some(Arc::new(GuestEndpoint { tunnels, ..endpoint }));
    }

    /// Says that the sandbox is not as its user left it.
    pub fn leave_notice(&self, notice: String) {
        self.0.lock().notice = Some(notice);
    }

    /// Keeps new sessions out. Those inside go on until their agent is interrupted.
    pub fn close(&self) {
        self.0.lock().endpoint = None;
    }

    /// Checks and closes in one step, so that a pause for idleness interrupts nobody.
    pub fn close_if_idle_for(&self, limit: Duration) -> bool {
        let mut state = self.0.lock();
        let idle = state.idle_for() >= limit;
        if idle {
            state.endpoint = None;
        }
        idle
    }

    pub fn idle_for(&self) -> Duration {
        self.0.lock().idle_for()
    }

    /// `None` while it is closed.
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
    /// No gate counts it. A VM that was launched or opened for it is let go when this is dropped.
    Throwaway {
        _vm: Box<dyn Any + Send + Sync>,
    },
}

impl Session {
    pub(super) fn note(&self, purpose: ConnectionPurpose) {
        if let (
            Self::Sandbox { gate, changing },
            ConnectionPurpose::Change | ConnectionPurpose::Command,
        ) = (self, purpose)
        {
            let mut state = gate.0.lock();
            state.changing_sessions += usize::from(!changing.swap(true, Ordering::Relaxed));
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
