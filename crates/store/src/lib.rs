//! Checkpoints on disk.
//!
//! A checkpoint is a manifest and one or two layers, for its disk and its memory. A layer holds
//! the pages that differ from its parent's image, packed, checksummed and indexed, so any page can
//! be read alone. Flat images are unpacked from the layers on demand, and are only ever a cache.
//!
//! Every call blocks. Whatever is published has been synced, and whatever is read is verified.
//! `docs/storage.md` gives the formats.

mod backup;
mod cache;
mod collect;
mod disk;
mod draft;
mod export;
mod extents;
mod filesystem;
mod flat;
mod image;
mod layer;
mod manifest;
mod pages;
mod rewrite;
mod sealed;
mod store;
#[cfg(test)]
mod tests;
mod transfer;

use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

pub use backup::Backup;
pub use collect::LayerUse;
pub use disk::Disk;
pub use draft::{Delta, Draft};
pub use export::{ExportHeader, Import, Imported, ImportedMemory};
pub use filesystem::{Filesystem, Room};
pub use image::ImageReader;
pub use layer::{Image, Source, checkpoint_of, disk_beside};
pub use manifest::{Manifest, SnapshotOrigin};
pub use pages::{Pages, ReadPages, data_ranges};
pub use store::{Checkpoint, Store};
pub use transfer::{Intake, Part, sort_newest_first};

pub const PAGE: usize = 4096;
const CHECKPOINTS: &str = "checkpoints";
const LAYERS: &str = "layers";
/// A long write asks for room for this much at a time.
const STRETCH_BYTES: usize = 16 << 20;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no checkpoint {0}")]
    Missing(String),
    #[error("{} is damaged: {what}", file.display())]
    Damaged { file: PathBuf, what: &'static str },
    #[error("the file cannot be imported: {0}")]
    BadExport(&'static str),
    #[error("the host's disk is full")]
    Full,
    #[error("cannot {step}: {cause}")]
    Io { step: &'static str, cause: io::Error },
}

fn damaged(file: &Path, what: &'static str) -> Error {
    Error::Damaged { file: file.to_owned(), what }
}

trait Step<T> {
    /// Names the step that failed, in words that follow "cannot".
    fn step(self, step: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for std::result::Result<T, E> {
    fn step(self, step: &'static str) -> Result<T> {
        self.map_err(|cause| match cause.into() {
            cause
                if matches!(
                    cause.kind(),
                    io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
                ) =>
            {
                Error::Full
            }
            cause => Error::Io { step, cause },
        })
    }
}

/// The names in a directory, but for temporary files.
fn names_in(directory: &Path) -> Result<Vec<String>> {
    let names = || {
        let names = std::fs::read_dir(directory)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        names
            .filter(|name| !name.as_ref().is_ok_and(|name| name.starts_with('.')))
            .collect::<io::Result<_>>()
    };
    names().step("list the store")
}

/// Replaces `NamedTempFile::new_in`, which hides the errno that shows a lack of descriptors.
fn temporary_in(directory: &Path) -> io::Result<tempfile::NamedTempFile> {
    let mut options = std::fs::File::options();
    options.read(true).write(true).create_new(true).mode(0o600);
    tempfile::Builder::new().make_in(directory, |path| options.open(path))
}

fn sync_directory(directory: &Path) -> Result<()> {
    std::fs::File::open(directory).and_then(|directory| directory.sync_all()).step("sync the store")
}

fn remove_if_present(file: &Path) -> Result<()> {
    match std::fs::remove_file(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.step("remove a file from the store"),
    }
}

pub(crate) fn remove_temporary_files(directory: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(b".") {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}
