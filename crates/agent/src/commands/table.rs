//! The commands that the agent knows of, and the memory that their output may take.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use warren_protocol::{KEPT_OUTPUT_TOTAL_BYTES, MAX_ENDED_COMMANDS};

use super::command::Command;
use crate::machine::Machine;
use crate::workload::Workload;

pub(crate) struct Commands {
    pub(super) workload: Arc<Workload>,
    pub(super) machine: Arc<Machine>,
    /// Locked before any command's own state.
    pub(super) table: Mutex<Table>,
    /// The memory used by all commands' buffered output.
    pub(super) output_bytes: Arc<AtomicUsize>,
    pub(super) running: AtomicUsize,
    /// The number of running commands, not counting services.
    pub(super) busy: AtomicUsize,
}

#[derive(Default)]
pub(super) struct Table {
    /// Running and ended commands, in the order in which they started.
    pub all: Vec<Arc<Command>>,
    /// Ended commands, in the order in which they ended.
    pub ended: VecDeque<Arc<Command>>,
}

impl Commands {
    pub(super) fn running(&self) -> usize {
        self.running.load(Relaxed)
    }

    pub(super) fn retire(&self, command: &Arc<Command>) {
        let mut table = self.table.lock();
        self.running.fetch_sub(1, Relaxed);
        self.busy.fetch_sub((!command.is_service).into(), Relaxed);
        table.ended.push_back(command.clone());
        if table.ended.len() > MAX_ENDED_COMMANDS
            && let Some(oldest) = table.ended.pop_front()
        {
            table.all.retain(|other| !Arc::ptr_eq(other, &oldest));
        }
    }

    /// The bytes of buffered output that each running command is guaranteed.
    pub(super) fn fair_share(&self) -> usize {
        KEPT_OUTPUT_TOTAL_BYTES / self.running().max(1)
    }

    /// Evicts output, from ended commands first, until the total is within its limit.
    pub(super) fn shed_output(&self) {
        let excess = || self.output_bytes.load(Relaxed).saturating_sub(KEPT_OUTPUT_TOTAL_BYTES);
        if excess() == 0 {
            return;
        }
        let table = self.table.lock();
        let ended = table.ended.iter().map(|command| (command, 0));
        let others = table.all.iter().map(|command| (command, self.fair_share()));
        for (command, floor) in ended.chain(others).take_while(|_| excess() > 0) {
            let mut state = command.state.lock();
            let limit = state.output.memory().saturating_sub(excess()).max(floor);
            state.trim(limit);
        }
    }
}
