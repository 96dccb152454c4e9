//! The scratch directory. All of a run's state is under it, so clean-up needs nothing else.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::{UnmountFlags, unmount};
use warren_control::DataDir;
use warren_vmm::{Cgroups, Vm};

pub(crate) struct Scratch(PathBuf);

impl Scratch {
    pub(crate) fn new(parent: &Path) -> Result<Self> {
        let make = || {
            let mut builder = tempfile::Builder::new();
            builder.prefix("warren-bench-").permissions(Permissions::from_mode(0o700));
            builder.tempdir_in(parent.canonicalize()?)
        };
        let made = make().with_context(|| {
            format!("cannot make a scratch directory in {}; see --scratch", parent.display())
        })?;
        Ok(Self(made.keep()))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// The run's servers must have exited. Any VMs that they left are destroyed here.
    pub(crate) async fn remove(self) -> Result<()> {
        let removing = async {
            for data_dir in entries(&self.0) {
                for vm in entries(&data_dir.join("store/vms")) {
                    Vm::destroy(Cgroups::detect()?, &vm).await?;
                }
                DataDir::new(&data_dir)?.unmount()?;
            }
            // Newer versions of runsc keep a namespace mounted among their state.
            for mount in self.mounts()?.iter().rev() {
                unmount(mount, UnmountFlags::DETACH)?;
            }
            anyhow::Ok(fs::remove_dir_all(&self.0)?)
        };
        removing.await.with_context(|| format!("cannot remove {}", self.0.display()))
    }

    fn mounts(&self) -> Result<Vec<PathBuf>> {
        let table = String::from_utf8_lossy(&fs::read("/proc/self/mountinfo")?).into_owned();
        let points = table.lines().filter_map(|line| line.split(' ').nth(4));
        let points = points.map(|point| PathBuf::from(point.replace("\\040", " ")));
        Ok(points.filter(|point| point.starts_with(&self.0)).collect())
    }
}

/// Empty if there is no such directory.
pub(crate) fn entries(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
