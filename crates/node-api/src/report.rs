//! The status that a node reports to control.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use warren_model::{CheckpointId, Vmm};

use crate::Platform;

/// A node's platform, capacity and current load. Control stores it, so a new field needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub vmm: Vmm,
    pub vmm_version: String,
    pub cpu: String,
    /// The node's [`Platform`] as text, which the checkpoints that it makes record too.
    pub series: String,
    /// The snapshot formats that the node can load, including those of its older VMMs.
    #[serde(default)]
    pub formats: Vec<String>,
    /// Changes with anything that a template's booted checkpoint depends on.
    pub fingerprint: String,
    pub memory_mib: u64,
    /// The most that the sizes of its running sandboxes may add up to.
    pub capacity_mib: u64,
    pub reflinks: bool,
    /// Whether it has the memory and disk for one more VM now.
    pub has_room: bool,
    pub object_store_fails: bool,
    pub vms: u32,
    pub store_free_bytes: u64,
    pub standbys: StandbyCounts,
    pub cached: Vec<CheckpointId>,
    #[serde(default)]
    pub damaged_layers: u64,
    /// The addresses of all the node's interfaces, which no guest in the cluster may reach.
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
    /// How many requests wait in each of its admission queues.
    #[serde(default)]
    pub waiting: Vec<(String, u64)>,
}

impl Report {
    /// Whether the node can load memory that was saved with `series`.
    pub fn loads(&self, series: &str) -> bool {
        let (saved, here) = (Platform::parse(series), Platform::parse(&self.series));
        (saved.format == here.format || self.formats.contains(&saved.format))
            && saved.obstacle_on(&here).is_none()
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct StandbyCounts {
    pub ready: u64,
    pub starting: u64,
    pub hits: u64,
    pub misses: u64,
}
