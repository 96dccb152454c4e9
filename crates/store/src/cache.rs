//! The cache of flat images on disk, named after their layers.
//!
//! Images are never synced, so each boot of the host starts with an empty cache. Each is given one
//! fixed mtime, so an image that has been written to since is detected and not trusted.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use crate::{Filesystem, Result, Step, names_in, remove_if_present, remove_temporary_files};

const CACHE: &str = "cache";
const SEAL: SystemTime = SystemTime::UNIX_EPOCH;
/// An image is not evicted this soon after its use, since it is about to be linked into a jail.
const GRACE: Duration = Duration::from_secs(30);
/// The cache may take 1/10 of the host's file system, or `MIN_BUDGET_BYTES` if that is more.
const BUDGET_DIVISOR: u64 = 10;
const MIN_BUDGET_BYTES: u64 = 4 << 30;

pub(crate) struct Cache {
    pub directory: PathBuf,
    pub budget_bytes: u64,
    last_used: Mutex<HashMap<String, Instant>>,
}

/// The cache of this boot of the host.
pub(crate) fn directory_in(store: &Path) -> Result<PathBuf> {
    let boot =
        fs::read_to_string("/proc/sys/kernel/random/boot_id").step("read the host's boot id")?;
    Ok(store.join(CACHE).join(boot.trim()))
}

/// `None` unless the image is there, and has not been written to.
pub(crate) fn open(directory: &Path, layer: &str) -> Option<File> {
    let file = File::open(directory.join(layer)).ok()?;
    (file.metadata().ok()?.modified().ok()? == SEAL).then_some(file)
}

impl Cache {
    pub(crate) fn open(filesystem: &Filesystem) -> Result<Self> {
        let (root, directory) = (filesystem.path().join(CACHE), directory_in(filesystem.path())?);
        fs::create_dir_all(&directory)
            .and_then(|()| remove_temporary_files(&directory))
            .step("prepare the cache")?;
        for earlier in names_in(&root)?.iter().filter(|name| !directory.ends_with(name)) {
            fs::remove_dir_all(root.join(earlier)).step("empty the cache")?;
        }
        let budget_bytes = (filesystem.host_bytes() / BUDGET_DIVISOR).max(MIN_BUDGET_BYTES);
        Ok(Self { directory, budget_bytes, last_used: Mutex::default() })
    }

    pub(crate) fn get(&self, layer: &str) -> Option<File> {
        let mut last_used = self.last_used.lock();
        let file = open(&self.directory, layer)?;
        last_used.insert(layer.into(), Instant::now());
        Some(file)
    }

    /// Moves a finished image into the cache. It becomes root's, and read-only to any VMM.
    pub(crate) fn put(&self, layer: &str, path: &Path, file: &File) -> Result<()> {
        self.last_used.lock().insert(layer.into(), Instant::now());
        file.set_permissions(Permissions::from_mode(0o444))
            .and_then(|()| file.set_modified(SEAL))
            .and_then(|()| fs::rename(path, self.directory.join(layer)))
            .step("cache an image")
    }

    pub(crate) fn retain(&self, keep: impl Fn(&str) -> bool) -> Result<()> {
        for layer in names_in(&self.directory)?.iter().filter(|layer| !keep(layer)) {
            self.last_used.lock().remove(layer);
            remove_if_present(&self.directory.join(layer))?;
        }
        Ok(())
    }

    /// Evicts the least recently used images until the rest take `budget_bytes` or less. Shared
    /// blocks count for each image. An image linked into a jail is skipped, as it frees nothing.
    pub(crate) fn trim(&self, budget_bytes: u64) -> Result<()> {
        let mut last_used = self.last_used.lock();
        let mut images: Vec<_> = names_in(&self.directory)?
            .into_iter()
            .filter_map(|layer| {
                let metadata = fs::metadata(self.directory.join(&layer))
                    .ok()
                    .filter(|metadata| metadata.nlink() == 1)?;
                Some((last_used.get(&layer).copied(), metadata.blocks() * 512, layer))
            })
            .collect();
        images.sort();
        let mut total: u64 = images.iter().map(|(_, bytes, _)| bytes).sum();
        for (used, bytes, layer) in images {
            if total <= budget_bytes || used.is_some_and(|used| used.elapsed() < GRACE) {
                break;
            }
            remove_if_present(&self.directory.join(&layer))?;
            last_used.remove(&layer);
            total -= bytes;
        }
        Ok(())
    }
}
