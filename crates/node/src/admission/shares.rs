//! The running VMs, by project, and their weights in the kernel's scheduler.
//!
//! A project's busy VMs divide its weight, so running more of them gains it nothing. The weight
//! falls with recent CPU use, so heavy projects get equal shares and a light one has priority.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use warren_model::ProjectId;
use warren_vmm::Controls;

pub(crate) const WEIGHING_INTERVAL: Duration = Duration::from_millis(500);
/// A VM that uses more CPU time than this in one `WEIGHING_INTERVAL` counts as busy.
const BUSY: Duration = Duration::from_millis(10);
/// The smoothing factor of the moving average of a project's CPU use.
const RENEWAL: f64 = 0.125;
/// The largest divisor of a project's weight, reached when it has been using every CPU.
const HEAVIEST: f64 = 64.0;

pub(crate) struct Shares {
    cpus: f64,
    vms: Mutex<Vec<Weak<Share>>>,
    loads: Mutex<HashMap<ProjectId, Load>>,
}

#[derive(Clone, Copy, Default)]
struct Load {
    busy_vms: u32,
    /// A moving average of CPU use, as a fraction of all the CPUs.
    recent_use: f64,
}

/// One VM's entry in [`Shares`]. Dropping it unregisters the VM.
pub(crate) struct Share {
    pub controls: Controls,
    state: Mutex<State>,
    /// Whether the VM is frozen because the host's memory is exhausted.
    frozen: watch::Sender<bool>,
}

#[derive(Default)]
struct State {
    project: ProjectId,
    cpu_time: Duration,
    /// The divisor of the VM's cgroup weight. 0 until it is first set.
    parts: u32,
    is_exempt: bool,
}

/// While this exists, the VM is not frozen for lack of memory.
pub(crate) struct Exemption(Arc<Share>);

impl Shares {
    pub(crate) fn new(cpus: usize) -> Self {
        Self { cpus: cpus as f64, vms: Mutex::default(), loads: Mutex::default() }
    }

    pub(crate) fn add(&self, project: &ProjectId, controls: Controls) -> Arc<Share> {
        let state = Mutex::new(State { project: project.clone(), ..State::default() });
        let share = Arc::new(Share { controls, state, frozen: watch::Sender::new(false) });
        self.vms.lock().push(Arc::downgrade(&share));
        self.set_weight(&share);
        share
    }

    /// Reassigns a claimed standby to its new project.
    pub(crate) fn give(&self, share: &Share, project: &ProjectId) {
        share.state.lock().project = project.clone();
        self.set_weight(share);
    }

    pub(crate) fn all(&self) -> Vec<Arc<Share>> {
        let mut shares = self.vms.lock();
        shares.retain(|share| share.strong_count() > 0);
        shares.iter().filter_map(Weak::upgrade).collect()
    }

    /// Samples each VM's CPU time, and updates the weights. Blocks.
    pub(crate) fn weigh(&self) {
        let (shares, earlier) = (self.all(), self.loads.lock().clone());
        let mut loads = HashMap::<ProjectId, Load>::new();
        for share in &shares {
            let now = share.controls.cpu_time().unwrap_or_default();
            let mut state = share.state.lock();
            let used = now.saturating_sub(std::mem::replace(&mut state.cpu_time, now));
            let load = loads.entry(state.project.clone()).or_insert_with_key(|project| {
                let before = earlier.get(project).map_or(0.0, |load| load.recent_use);
                Load { busy_vms: 0, recent_use: before * (1.0 - RENEWAL) }
            });
            load.busy_vms += u32::from(used > BUSY);
            // The first reading of an adopted VM covers its whole life.
            load.recent_use +=
                RENEWAL * (used.div_duration_f64(WEIGHING_INTERVAL) / self.cpus).min(1.0);
        }
        *self.loads.lock() = loads;
        shares.iter().for_each(|share| self.set_weight(share));
    }

    fn set_weight(&self, share: &Share) {
        let project = share.project();
        let load = self.loads.lock().get(&project).copied().unwrap_or_default();
        let penalty = (load.recent_use * HEAVIEST).clamp(1.0, HEAVIEST);
        let parts = load.busy_vms.max(1).saturating_mul(penalty as u32);
        if std::mem::replace(&mut share.state.lock().parts, parts) != parts {
            share.controls.divide_share(parts);
        }
    }
}

impl Share {
    pub(crate) fn project(&self) -> ProjectId {
        self.state.lock().project.clone()
    }

    pub(crate) fn freeze(&self) {
        let state = self.state.lock();
        if !state.is_exempt {
            self.frozen.send_replace(true);
            self.controls.freeze();
        }
    }

    pub(crate) fn thaw(&self) {
        if self.frozen.send_replace(false) {
            self.controls.thaw();
        }
    }

    pub(crate) fn exempt(self: &Arc<Self>) -> Exemption {
        self.state.lock().is_exempt = true;
        self.thaw();
        Exemption(self.clone())
    }

    pub(crate) async fn frozen(&self) {
        // This fails only once the sender is gone, and `self` has it.
        let _ = self.frozen.subscribe().wait_for(|frozen| *frozen).await;
    }
}

impl Drop for Exemption {
    fn drop(&mut self) {
        self.0.state.lock().is_exempt = false;
    }
}
