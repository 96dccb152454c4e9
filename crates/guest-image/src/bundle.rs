//! The folder beside a release's program, with which set-up needs no network and no package manager.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::kernel::Kernel;
use crate::{Mirror, Progress, debian};

pub(crate) const KERNEL: &str = "kernel";
/// The base template's files.
pub(crate) const BASE: &str = "base.squashfs";

/// `None` unless this program has a bundle that holds it.
pub(crate) fn part(name: &str) -> Option<PathBuf> {
    Some(warren_programs::bundle()?.join(name)).filter(|path| path.exists())
}

/// Fills `dir` from Debian's archive and the host's apt sources.
pub fn make_bundle(dir: &Path, mirror: &Mirror, progress: Progress) -> Result<()> {
    warren_programs::add_to_bundle(dir, progress)?;
    Kernel::fetch(dir.join(KERNEL), mirror, progress)?;
    debian::pack_base(&dir.join(BASE), mirror, progress)
}
