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

use super::{Agent, Errand, Guest};
use crate::{Defaults, Waking};

/// Open requests and streams for one sandbox.
const VISITOR_LIMIT: usize = 512;
/// Of those. Strangers on a public port must not shut the sandbox's owner out.
const TUNNEL_LIMIT: usize = 384;

/// One VM, serving one generation of a sandbox.
pub(crate) struct Line {
    pub agent: Agent,
    pub generation: u32,
    pub size: Size,
    pub defaults: Defaults,
    tunnels: Arc<Semaphore>,
}

impl Line {
    pub(crate) fn new(agent: Agent, generation: u32, size: Size, defaults: Defaults) -> Self {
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
pub(crate) struct Door(Mutex<Inside>);

#[derive(Default)]
struct Inside {
    line: Option<Arc<Line>>,
    visitors: usize,
    tunnels: Option<Arc<Semaphore>>,
    last_activity: Option<Instant>,
    /// Visits under way that have changed the sandbox, and may change it more.
    changers: usize,
    changed: bool,
    /// For every visitor, until a command has been told.
    notice: Option<String>,
}

impl Inside {
    fn idle_for(&self) -> Duration {
        self.last_activity
            .filter(|_| self.visitors == 0)
            .map_or(Duration::ZERO, |last| last.elapsed())
    }
}

impl Door {
    pub(crate) fn open(&self, line: Line) {
        self.replace(line);
        self.note_activity();
    }

    /// As `open`, for new settings. The tunnels that are open go on counting.
    pub(crate) fn replace(&self, line: Line) {
        let mut inside = self.0.lock();
        let tunnels = inside.tunnels.get_or_insert(line.tunnels).clone();
        inside.line = Some(Arc::new(Line { tunnels, ..line }));
    }

    /// Says that the sandbox is not as its user left it.
    pub(crate) fn leave_notice(&self, notice: Option<String>) {
        if notice.is_some() {
            self.0.lock().notice = notice;
        }
    }

    /// Keeps new visitors out. Those inside go on until their agent is interrupted.
    pub(crate) fn close(&self) {
        self.0.lock().line = None;
    }

    /// Checks and closes in one step, so that a pause for idleness interrupts nobody.
    pub(crate) fn close_if_idle_for(&self, limit: Duration) -> bool {
        let mut inside = self.0.lock();
        let idle = inside.idle_for() >= limit;
        if idle {
            inside.line = None;
        }
        idle
    }

    pub(crate) fn idle_for(&self) -> Duration {
        self.0.lock().idle_for()
    }

    /// `None` while it is closed.
    pub(crate) fn open_and_idle_for(&self) -> Option<Duration> {
        let inside = self.0.lock();
        inside.line.as_ref().map(|_| inside.idle_for())
    }

    pub(crate) fn note_activity(&self) {
        self.0.lock().last_activity = Some(Instant::now());
    }

    /// Whether a visitor has changed the sandbox since the last call.
    pub(crate) fn take_changed(&self) -> bool {
        let mut inside = self.0.lock();
        std::mem::take(&mut inside.changed) || inside.changers > 0
    }

    /// `None` while the door is closed.
    pub(crate) fn enter(self: Arc<Self>, waking: Waking) -> Option<Result<Guest>> {
        let (line, notice) = {
            let mut inside = self.0.lock();
            let line = inside.line.clone()?;
            if waking == Waking::Unnoticed {
                return Some(Ok(Guest {
                    line,
                    notice: None,
                    visit: Arc::new(Visit::Throwaway { _vm: Box::new(()) }),
                }));
            }
            if inside.visitors >= VISITOR_LIMIT {
                return Some(Err(Code::TooManyRequests.because(format!(
                    "the sandbox has {VISITOR_LIMIT} requests and streams open; close some"
                ))));
            }
            inside.visitors += 1;
            (line, inside.notice.clone())
        };
        let visit = Visit::Sandbox { door: self, changing: AtomicBool::new(false) };
        Some(Ok(Guest { line, notice, visit: Arc::new(visit) }))
    }
}

pub(super) enum Visit {
    Sandbox {
        door: Arc<Door>,
        changing: AtomicBool,
    },
    /// No door counts it. A VM that was launched or borrowed for it is let go when this is dropped.
    Throwaway {
        _vm: Box<dyn Any + Send + Sync>,
    },
}

impl Visit {
    pub(super) fn note(&self, errand: Errand) {
        if let (Self::Sandbox { door, changing }, Errand::Change | Errand::Command) = (self, errand)
        {
            let mut inside = door.0.lock();
            inside.changers += usize::from(!changing.swap(true, Ordering::Relaxed));
            inside.notice.take_if(|_| errand == Errand::Command);
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        if let Self::Sandbox { door, changing } = self {
            let mut inside = door.0.lock();
            inside.visitors -= 1;
            inside.last_activity = Some(Instant::now());
            if *changing.get_mut() {
                inside.changers -= 1;
                inside.changed = true;
            }
        }
    }
}

impl Guest {
    /// A guest that belongs to no sandbox. `vm` is dropped with the last of its streams.
    pub(crate) fn throwaway(line: Line, vm: impl Any + Send + Sync) -> Self {
        Self {
            line: Arc::new(line),
            notice: None,
            visit: Arc::new(Visit::Throwaway { _vm: Box::new(vm) }),
        }
    }
}
