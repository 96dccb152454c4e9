//! All the user's processes: one cgroup, bounded so that the agent always has room, and freezable.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use warren_files::connection::{Connection, PEER_CHECK_INTERVAL};
use warren_files::failure::{Context, Result, failure};
use warren_protocol::{FailureKind, KEPT_OUTPUT_TOTAL_BYTES};

use crate::cgroup::Cgroup;
use crate::hold::{Hold, Scheduler, Stage};
use crate::{log, tolerate};

/// Memory withheld from the workload, for the agent's output buffers, threads and sockets.
const RESERVED_BYTES: u64 = 2 * KEPT_OUTPUT_TOTAL_BYTES as u64;
/// Roughly what the smallest process costs. It sets how many the workload may have.
const BYTES_PER_PROCESS: u64 = 128 << 10;
/// The workload's `cpu.weight`. Each of the agent's threads has the default, 100.
const CPU_WEIGHT: u32 = 10;

impl State {
    fn stop_clock(&mut self) {
        self.ran_before +=
            self.running_since.take().map_or(Duration::ZERO, |since| since.elapsed());
    }
}

pub(crate) struct Workload {
    cgroup: Arc<Cgroup>,
    state: Mutex<State>,
    thawed: Condvar,
}

#[derive(Default)]
struct State {
    /// `None` while the workload is frozen or held.
    running_since: Option<Instant>,
    hold: Option<Hold>,
    /// Numbers the holds, so that a late timeout from one hold cannot end the next.
    holds: u64,
    ran_before: Duration,
    cgroups_made: u64,
}

impl Workload {
    pub(crate) fn new(root: &Arc<Cgroup>, name: &str, available_bytes: u64) -> Result<Self> {
        let cgroup = root.create(name.into()).context("the workload's cgroup")?;
        let memory = available_bytes - RESERVED_BYTES.min(available_bytes / 4);
        let processes = (memory / BYTES_PER_PROCESS).clamp(512, 32_768);
        for (controller, file, value) in [
            ("+memory", "memory.max", memory),
            ("+pids", "pids.max", processes),
            ("+cpu", "cpu.weight", CPU_WEIGHT.into()),
        ] {
            // A custom kernel may lack a controller.
            let enabled = root.set("cgroup.subtree_control", controller);
            tolerate(enabled.and_then(|()| cgroup.set(file, value)).context(file));
        }
        tolerate(cgroup.set("cgroup.subtree_control", "+memory").context("memory accounting"));
        let state = State { running_since: Some(Instant::now()), ..State::default() };
        Ok(Self { cgroup, state: Mutex::new(state), thawed: Condvar::new() })
    }

    /// Waits for the thaw, and returns a cgroup for a new command. Fails if `requester` disconnects
    /// in the meantime.
    pub(crate) fn admit(&self, requester: &Connection) -> Result<Arc<Cgroup>> {
        let mut state = self.state.lock();
        while state.running_since.is_none() {
            self.thawed.wait_for(&mut state, PEER_CHECK_INTERVAL);
            requester.check_peer()?;
        }
        requester.check_cancelled().context("the host")?;
        state.cgroups_made += 1;
        self.cgroup
            .create(format!("command-{}", state.cgroups_made))
            .context("the command's cgroup")
    }

    pub(crate) fn freeze(&self) -> Result<()> {
        self.freeze_locked(&mut self.state.lock())
    }

    fn freeze_locked(&self, state: &mut State) -> Result<()> {
        self.cgroup.set("cgroup.freeze", 1).context("freezing the workload")?;
        state.stop_clock();
        state.hold = None;
        Ok(())
    }

    /// Like `freeze`, but no process can detect it. A no-op if the workload is already stopped.
    pub(crate) fn hold(self: &Arc<Self>, scheduler: &Arc<Scheduler>) -> Result<()> {
        let mut state = self.state.lock();
        if state.running_since.is_none() {
            return Ok(());
        } else if self.cgroup.is_empty() {
            return self.freeze_locked(&mut state);
        }
        state.holds += 1;
        let (workload, number) = (self.clone(), state.holds);
        match scheduler.hold(move |stage| tolerate(workload.end_overlong_hold(number, stage))) {
            Ok(hold) => state.hold = Some(hold),
            // A custom kernel may not allow real-time scheduling, so fall back to the freezer.
            Err(error) => {
                log(format_args!("holding the workload: {error}"));
                return self.freeze_locked(&mut state);
            }
        }
        state.stop_clock();
        Ok(())
    }

    /// From now on, a hold that lasts too long ends in a thaw.
    pub(crate) fn begin_waking(&self) {
        self.state.lock().hold.iter().for_each(Hold::begin_waking);
    }

    fn end_overlong_hold(&self, number: u64, stage: Stage) -> Result<()> {
        let mut state = self.state.lock();
        match stage {
            _ if state.hold.is_none() || state.holds != number => Ok(()),
            Stage::Waiting => self.freeze_locked(&mut state),
            Stage::Waking | Stage::Over => self.thaw_locked(&mut state),
        }
    }

    pub(crate) fn wait_until_frozen(&self, deadline: Option<Instant>) -> Result<()> {
        match self.cgroup.wait_until_frozen(deadline) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                Err(failure(FailureKind::TimedOut, "the workload did not freeze in time"))
            }
            other => other.context("freezing the workload"),
        }
    }

    pub(crate) fn thaw(&self) -> Result<()> {
        self.thaw_locked(&mut self.state.lock())
    }

    fn thaw_locked(&self, state: &mut State) -> Result<()> {
        if state.hold.take().is_none() {
            self.cgroup.set("cgroup.freeze", 0).context("thawing the workload")?;
        }
        state.running_since.get_or_insert_with(Instant::now);
        self.thawed.notify_all();
        Ok(())
    }

    /// The time for which the workload has been allowed to run. Timeouts count on this clock.
    pub(crate) fn clock(&self) -> Duration {
        let state = self.state.lock();
        state.ran_before + state.running_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(crate) fn has_processes(&self) -> bool {
        !self.cgroup.is_empty()
    }

    pub(crate) fn cpu_micros(&self) -> u64 {
        self.cgroup.cpu_micros()
    }
}
