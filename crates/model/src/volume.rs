//! Volumes: a project's folders, which outlive sandboxes and are outside their checkpoints.

use std::path::{Component, Path};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Code, Result, limits};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Volume {
    pub id: String,
    pub name: String,
    pub size_mib: u32,
    pub created_by: String,
    pub created_at: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateVolume {
    pub name: String,
    /// 10240 by default. All of it counts against the project's storage quota.
    #[schema(minimum = 1, maximum = 16777216)]
    pub size_mib: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeMount {
    /// A volume's name or id.
    pub name: String,
    /// An absolute path in the sandbox. It is made if it is missing.
    pub path: String,
    #[serde(default)]
    pub read_only: bool,
}

/// The agent needs the first two before any volume is served, and the kernel has the others.
fn is_reserved(path: &Path) -> bool {
    ["/", "/etc"].iter().any(|it| path == Path::new(it))
        || ["/proc", "/sys", "/dev"].iter().any(|it| path.starts_with(it))
}

pub fn check_mounts(mounts: &[VolumeMount]) -> Result<()> {
    limits::check_total("volumes", mounts.len(), limits::VOLUMES_PER_SANDBOX, "entries")?;
    for (at, mount) in mounts.iter().enumerate() {
        let (field, path) = (format!("volumes[{at}].path"), Path::new(&mount.path));
        limits::check_path(&field, &mount.path)?;
        let overlaps = |other: &VolumeMount| {
            path.starts_with(&other.path) || Path::new(&other.path).starts_with(path)
        };
        let problem =
            if !path.is_absolute() || path.components().any(|it| it == Component::ParentDir) {
                "give an absolute path with no `..`, such as /data"
            } else if is_reserved(path) {
                "the system needs that folder"
            } else if mounts[..at].iter().any(overlaps) {
                "no volume can be at or inside another's path"
            } else {
                continue;
            };
        return Err(Code::InvalidRequest.because(format!("`{field}` is {path:?}; {problem}")));
    }
    Ok(())
}
