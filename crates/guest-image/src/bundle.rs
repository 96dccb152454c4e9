//! The bundle: a folder beside a release's binary, which lets set-up work without a network or a
//! package manager.

use std::path::PathBuf;

pub(crate) const KERNEL: &str = "kernel";
/// The base template's files.
pub(crate) const BASE: &str = "base.squashfs";

/// The path of a part of the bundle. `None` if there is no bundle, or it lacks that part.
pub(crate) fn part(name: &str) -> Option<PathBuf> {
    Some(warren_programs::bundle()?.join(name)).filter(|path| path.exists())
}
