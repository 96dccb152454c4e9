//! File systems that exist for one step of a build.

use serde::{Deserialize, Serialize};

/// Where the host imports what is to be mounted. It is on the root disk, since a compiler's cache
/// seldom fits in memory.
pub const MOUNT_STAGING: &str = "/.warren-mounts";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    /// Absolute. It is made if it is missing.
    pub target: String,
    pub source: MountSource,
    pub read_only: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MountSource {
    /// The file or directory of this name in [`MOUNT_STAGING`].
    Staged(String),
    /// Without a size, it may take half of the memory.
    Tmpfs { bytes: Option<u64> },
}
