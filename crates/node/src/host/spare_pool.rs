//! The spare jails that are ready, and how many are wanted. `spares` makes and ends them.

use std::time::Duration;

use tokio::time::Instant;
use warren_gateway::Listeners;
use warren_model::VmId;
use warren_vmm::Jail;

pub(super) struct Spare {
    pub id: VmId,
    pub jail: Jail,
    pub listeners: Option<Listeners>,
}

#[derive(Default)]
pub(super) struct SparePool {
    pub ready: Vec<Spare>,
    pub depth: u64,
    pub is_filling: bool,
    pub is_making_one: bool,
    pub last_launch: Option<Instant>,
}

impl SparePool {
    pub(super) fn count(&self) -> usize {
        self.ready.len() + usize::from(self.is_making_one)
    }

    pub(super) fn idle_for(&self) -> Duration {
        self.last_launch.map_or(Duration::MAX, |time| time.elapsed())
    }
}
