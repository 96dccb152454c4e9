//! The files of a Firecracker and its jailer: finding them, keeping them, and downloading them.

mod release;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use warren_programs::is_executable;

pub use self::release::Release;
use crate::staging::make_once;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Firecracker {
    pub binary: PathBuf,
    pub jailer: PathBuf,
}

impl Firecracker {
    const FOLDER_PREFIX: &str = "firecracker-";

    /// The Firecracker at `binary`. Its jailer must be beside it or on `PATH`.
    pub fn at(binary: &Path) -> Result<Self> {
        Self::with_jailer(binary, || warren_programs::find("jailer"))
    }

    /// Every Firecracker that was installed or kept in `dir`.
    pub fn all_in(dir: &Path) -> Vec<Self> {
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(Self::FOLDER_PREFIX))
            .filter_map(|entry| Self::in_folder(&entry.path()).ok())
            .collect()
    }

    /// Copies both programs into `dir`, so that their snapshots still load after an upgrade.
    pub fn keep(&self, dir: &Path, version: &str) -> Result<()> {
        if self.binary.starts_with(dir) {
            return Ok(());
        }
        make_once(&dir.join(format!("{}kept-{version}", Self::FOLDER_PREFIX)), |staging| {
            fs::create_dir(staging.result())?;
            fs::copy(&self.binary, staging.result().join("firecracker"))?;
            fs::copy(&self.jailer, staging.result().join("jailer"))?;
            Ok(())
        })
    }

    fn in_folder(folder: &Path) -> Result<Self> {
        Self::with_jailer(&folder.join("firecracker"), || None)
    }

    fn with_jailer(binary: &Path, elsewhere: impl FnOnce() -> Option<PathBuf>) -> Result<Self> {
        let binary = std::path::absolute(binary)?;
        ensure!(
            is_executable(&binary),
            "{} is not an executable file; give the path of the firecracker program",
            binary.display()
        );
        // In a release archive, both names end with the version.
        let suffix = binary.file_name().and_then(|name| name.to_str()?.strip_prefix("firecracker"));
        let jailer = [suffix.unwrap_or_default(), ""]
            .into_iter()
            .map(|suffix| binary.with_file_name(format!("jailer{suffix}")))
            .find(|jailer| is_executable(jailer))
            .or_else(elsewhere)
            .with_context(|| {
                format!(
                    "{} has no jailer; put the one from the same release beside it or on PATH",
                    binary.display()
                )
            })?;
        Ok(Self { binary, jailer })
    }
}
