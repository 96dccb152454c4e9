//! The VMs that rollbacks have replaced, until they are saved or ended.

use tokio::time::Instant;
use warren_node_api::Captured;

use crate::admission::disk_guard::Guard;
use crate::machines::{Machine, Machines};

pub(super) struct LeftBehind {
    /// The VM that the state's `saving` names, unless it is dead or has yet to be adopted.
    pub to_save: Option<Box<dyn Machine>>,
    /// Holds the room for saving it.
    pub promise: Option<Captured>,
    /// Its guest runs briefly to be saved, and must keep to its limits then.
    pub guard: Option<Guard>,
    pub to_end: Vec<Box<dyn Machine>>,
    pub due: Instant,
}

impl LeftBehind {
    pub(super) fn new() -> Self {
        Self { to_save: None, promise: None, guard: None, to_end: Vec::new(), due: Instant::now() }
    }

    /// For a sandbox that is being deleted. The disk of `to_save` is the caller's to discard.
    pub(super) async fn kill(&mut self, machines: &dyn Machines) {
        self.end_unwanted(machines).await;
        self.stop_saving().await;
    }

    pub(super) async fn stop_saving(&mut self) {
        (self.promise, self.guard) = (None, None);
        if let Some(machine) = self.to_save.take() {
            machine.kill().await;
        }
    }

    pub(super) async fn end_unwanted(&mut self, machines: &dyn Machines) {
        while let Some(machine) = self.to_end.pop() {
            machine.kill().await;
            machines.discard(machine.id()).await;
        }
    }
}
