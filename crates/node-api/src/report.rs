//! What a node tells control of itself.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use warren_model::{CheckpointId, Vmm};

use crate::Platform;

/// What a node is, and how it is doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub vmm: Vmm,
    pub vmm_version: String,
    pub cpu: String,
    /// Its VMM, CPU and kernel, as the checkpoints that it makes record them.
    pub series: String,
    /// The formats of memory that its older VMMs read, too.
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
    pub damaged_layers: u64,
    /// Of all its interfaces, which no guest of the cluster may reach.
    pub addresses: Vec<IpAddr>,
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
