//! Copying a store's checkpoints for a backup, while another process has the store open.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::layer::Layer;
use crate::{CHECKPOINTS, Error, LAYERS, Result, Step, manifest, names_in};

/// While this exists nothing is collected, so no file is removed or rewritten.
pub struct Backup {
    root: PathBuf,
    _shared_lock: File,
}

impl Backup {
    pub fn begin(root: &Path) -> Result<Self> {
        let lock = File::open(root)
            .and_then(|lock| lock.lock_shared().map(|()| lock))
            .step("lock the store")?;
        Ok(Self { root: root.into(), _shared_lock: lock })
    }

    pub fn bytes(&self) -> Result<u64> {
        let layers = self.root.join(LAYERS);
        names_in(&layers)?
            .iter()
            .map(|name| fs::metadata(layers.join(name)).map(|file| file.len()).step("size a layer"))
            .sum()
    }

    /// Verifies each copy, and returns the damaged ones. They do not stop the rest being saved.
    pub fn copy_to(&self, destination: &Path) -> Result<Vec<PathBuf>> {
        let mut damaged = Vec::new();
        // A manifest is published after its layers, so it is listed before them.
        for folder in [CHECKPOINTS, LAYERS] {
            let (from, to) = (self.root.join(folder), destination.join(folder));
            fs::create_dir_all(&to).step("create a folder for the copy")?;
            for name in names_in(&from)? {
                fs::copy(from.join(&name), to.join(&name)).step("copy a checkpoint")?;
                let verified = match folder {
                    CHECKPOINTS => manifest::read(&to, &name).map(drop),
                    _ => Layer::open(&to, &name).and_then(|layer| layer.verify()),
                };
                match verified {
                    Err(Error::Damaged { file, .. }) => damaged.push(file),
                    verified => verified?,
                }
            }
        }
        rustix::fs::syncfs(File::open(destination).step("sync the copy")?).step("sync the copy")?;
        Ok(damaged)
    }
}
