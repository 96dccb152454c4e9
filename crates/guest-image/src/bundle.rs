//! The folder beside a release's program, with which set-up needs no network and no package manager.

use std::path::PathBuf;

pub(crate) const KERNEL: &str = "kernel";
/// The base template's files.
pub(crate) const BASE: &str = "base.squashfs";

/// `None` unless this program has a bundle that holds it.
pub(crate) fn part(name: &str) -> Option<PathBuf> {
    Some(warren_programs::bundle()?.join(name)).filter(|path| path.exists())
}
