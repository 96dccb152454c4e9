//! What sandboxes run on.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// QEMU emulates, for hosts without KVM. It is slower, and a weaker boundary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Vmm {
    Firecracker,
    Qemu,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    #[default]
    Ready,
    /// It takes no sandboxes, and is handing on those that it has.
    Draining,
    /// It runs no sandbox, and holds the only copy of no checkpoint.
    Drained,
    /// Its lease has ended.
    Lost,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NodeInfo {
    pub name: String,
    #[serde(default)]
    pub state: NodeState,
    pub vmm: Vmm,
    pub vmm_version: String,
    pub cpu: String,
    pub vms: u32,
    /// The sum of the running VMs' sizes, and its limit.
    pub memory_reserved_mib: u64,
    pub memory_capacity_mib: u64,
    pub reflinks: bool,
    /// VMs that were launched ahead of need and are ready, and those on their way.
    pub standbys: u64,
    pub standbys_starting: u64,
    /// Sandboxes' launches that found a standby, and those that did not, since the server started.
    pub standby_hits: u64,
    pub standby_misses: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Health {
    pub version: String,
    pub vmm: Vmm,
}
