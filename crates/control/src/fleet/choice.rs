//! Placement's input and output: what some work needs of a node, and the node chosen for it.

use std::sync::Arc;

use warren_model::{CheckpointId, NodeInfo, NodeState, Size, Vmm};
use warren_node_api::{NodeApi, Report};

/// A node that has been chosen.
#[derive(Clone)]
pub(crate) struct ChosenNode {
    pub name: String,
    pub vmm: Vmm,
    pub fingerprint: String,
    pub capacity_mib: u64,
    pub api: Arc<dyn NodeApi>,
}

impl ChosenNode {
    pub(crate) fn new(name: &str, report: &Report, api: Arc<dyn NodeApi>) -> Self {
        let (vmm, fingerprint) = (report.vmm, report.fingerprint.clone());
        Self { name: name.into(), vmm, fingerprint, capacity_mib: report.capacity_mib, api }
    }
}

/// What some work asks of a node.
#[derive(Default)]
pub(crate) struct PlacementRequest {
    /// The size of each sandbox. `None` for work that reserves no memory.
    pub size: Option<Size>,
    /// A checkpoint whose memory is to be loaded, if it has any.
    pub loads: Option<CheckpointId>,
    /// Other checkpoints that the work reads. A node that has them cached is preferred.
    pub reads: Vec<CheckpointId>,
    /// The node that is about to make the checkpoint to be loaded.
    pub beside: Option<String>,
}

impl PlacementRequest {
    pub(crate) fn to_read(checkpoints: &[CheckpointId]) -> Self {
        Self { reads: checkpoints.into(), ..Self::default() }
    }
}

pub(crate) fn describe(
    name: &str,
    state: NodeState,
    report: Report,
    reserved_mib: u64,
) -> NodeInfo {
    NodeInfo {
        name: name.into(),
        state,
        vmm: report.vmm,
        vmm_version: report.vmm_version,
        cpu: report.cpu,
        vms: report.vms,
        memory_reserved_mib: reserved_mib,
        memory_capacity_mib: report.capacity_mib,
        reflinks: report.reflinks,
        standbys: report.standbys.ready,
        standbys_starting: report.standbys.starting,
        standby_hits: report.standbys.hits,
        standby_misses: report.standbys.misses,
    }
}
