//! Making the folder that a release carries, so that setup needs no network.

use std::path::Path;

use anyhow::Result;

use crate::bundle::{BASE, KERNEL};
use crate::kernel::Kernel;
use crate::{Mirror, Progress, debian};

/// Fills `dir` from Debian's archive and the host's apt sources.
pub fn make_bundle(dir: &Path, mirror: &Mirror, progress: Progress) -> Result<()> {
    warren_programs::add_to_bundle(dir, progress)?;
    Kernel::fetch(dir.join(KERNEL), mirror, progress)?;
    debian::pack_base(&dir.join(BASE), mirror, progress)
}
