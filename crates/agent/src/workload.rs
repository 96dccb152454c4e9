//! All the user's processes: one cgroup, bounded so that the agent always has room, and freezable.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use warren_protocol::{FailureKind, KEPT_OUTPUT_TOTAL_BYTES};

use crate::cgroup::Cgroup;
use crate::connection::{Connection, PEER_CHECK_INTERVAL};
use crate::failure::{Context, Result, failure};
use crate::tolerate;

/// Kept from the workload, for the agent's output, threads and sockets.
const RESERVED_BYTES: u64 = 2 * KEPT_OUTPUT_TOTAL_BYTES as u64;
/// Roughly what the smallest process costs. It sets how many the workload may have.
const BYTES_PER_PROCESS: u64 = 128 << 10;
/// Against 100 for each of the agent's threads.
const CPU_WEIGHT: u32 = 10;

pub(crate) struct Workload {
    cgroup: Arc<Cgroup>,
    state: Mutex<State>,
    thawed: Condvar,
}

struct State {
    /// Absent while frozen.
    running_since: Option<Instant>,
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
            // A user's own kernel may lack a controller.
            let enabled = root.set("cgroup.subtree_control", controller);
            tolerate(enabled.and_then(|()| cgroup.set(file, value)).context(file));
        }
        tolerate(cgroup.set("cgroup.subtree_control", "+memory").context("memory accounting"));
        let running_since = Some(Instant::now());
        let state = State { running_since, ran_before: Duration::ZERO, cgroups_made: 0 };
        Ok(Self { cgroup, state: Mutex::new(state), thawed: Condvar::new() })
    }

    /// Waits for the thaw, and returns a cgroup for a new command. There is none for a `requester`
    /// that has gone in the meantime.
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
        let mut state = self.state.lock();
        self.cgroup.set("cgroup.freeze", 1).context("freezing the workload")?;
        if let Some(since) = state.running_since.take() {
            state.ran_before += since.elapsed();
        }
        Ok(())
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
        let mut state = self.state.lock();
        self.cgroup.set("cgroup.freeze", 0).context("thawing the workload")?;
        state.running_since.get_or_insert_with(Instant::now);
        self.thawed.notify_all();
        Ok(())
    }

    /// The time for which the workload has been allowed to run. Timeouts count on this clock.
    pub(crate) fn clock(&self) -> Duration {
        let state = self.state.lock();
        state.ran_before + state.running_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(crate) fn cpu_micros(&self) -> u64 {
        self.cgroup.cpu_micros()
    }
}
