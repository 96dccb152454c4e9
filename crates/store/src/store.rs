//! The store's index, and the holds that protect checkpoints from the garbage collector.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::cache::Cache;
use crate::layer::{Reader, Summary};
use crate::sealed::SealedImages;
use crate::{
    Error, Filesystem, Manifest, Result, Step, manifest, names_in, remove_temporary_files,
};

pub(crate) const CHECKPOINTS: &str = "checkpoints";
pub(crate) const LAYERS: &str = "layers";

pub struct Store {
    pub(crate) filesystem: Filesystem,
    pub(crate) manifests: PathBuf,
    pub(crate) layers: PathBuf,
    pub(crate) cache: Cache,
    pub(crate) sealed: SealedImages,
    /// Layer files are opened, renamed and removed only under this lock, so a reader that opens a
    /// whole chain under it gets one that fits together.
    pub(crate) index: Mutex<Index>,
}

#[derive(Default)]
pub(crate) struct Index {
    pub checkpoints: HashSet<String>,
    pub layers: HashMap<String, Summary>,
    pub holds: HashMap<String, usize>,
    /// Layers that a download under way depends on. The collector treats them as live.
    pub pins: Vec<Weak<String>>,
    /// The layers that have been found damaged since the store was opened.
    pub damaged: HashSet<String>,
}

/// A checkpoint that is not collected while this, or a clone of it, exists.
#[derive(Clone)]
pub struct Checkpoint(Arc<Hold>);

struct Hold {
    id: String,
    store: Arc<Store>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        let holds = &mut self.store.index.lock().holds;
        match holds.get_mut(&self.id) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(holds.remove(&self.id)),
        }
    }
}

impl Checkpoint {
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// The manifest, and the VMM's device state.
    pub fn read(&self) -> Result<(Manifest, Vec<u8>)> {
        manifest::read(&self.store().manifests, self.id())
    }

    pub(crate) fn store(&self) -> &Arc<Store> {
        &self.0.store
    }
}

impl Store {
    /// Only one process may have a store open.
    pub fn open(filesystem: Filesystem) -> Result<Arc<Self>> {
        let (manifests, layers) =
            (filesystem.path().join(CHECKPOINTS), filesystem.path().join(LAYERS));
        for directory in [&manifests, &layers] {
            fs::create_dir_all(directory)
                .and_then(|()| remove_temporary_files(directory))
                .step("prepare the store")?;
        }
        crate::sync_directory(filesystem.path())?;
        let mut index =
            Index { checkpoints: names_in(&manifests)?.into_iter().collect(), ..Index::default() };
        for name in names_in(&layers)? {
            let summary = match Reader::open(&layers, &name) {
                // The damage is reported at launch, and the layer can still be collected.
                Err(error @ Error::Damaged { .. }) => {
                    index.note_damage(&error);
                    Summary::default()
                }
                opened => opened?.summary,
            };
            index.layers.insert(name, summary);
        }
        let cache = Cache::open(&filesystem)?;
        Ok(Arc::new(Self {
            filesystem,
            manifests,
            layers,
            cache,
            sealed: SealedImages::default(),
            index: Mutex::new(index),
        }))
    }

    pub fn filesystem(&self) -> &Filesystem {
        &self.filesystem
    }

    /// Reads nothing, so a damaged checkpoint can be held too.
    pub fn hold(self: &Arc<Self>, id: &str) -> Result<Checkpoint> {
        let mut index = self.index.lock();
        if !index.checkpoints.contains(id) {
            return Err(Error::Missing(id.into()));
        }
        Ok(self.hold_in(&mut index, id))
    }

    pub(crate) fn hold_in(self: &Arc<Self>, index: &mut Index, id: &str) -> Checkpoint {
        *index.holds.entry(id.into()).or_default() += 1;
        Checkpoint(Arc::new(Hold { id: id.into(), store: self.clone() }))
    }

    /// Grows the file system, or else evicts cached images, until `bytes` can be written.
    pub fn make_room(&self, bytes: u64) -> Result<()> {
        self.filesystem.make_room(bytes).or_else(|_| {
            self.cache.trim(0)?;
            self.filesystem.make_room(bytes)
        })
    }

    /// Returns a function to call with the size of each write. It makes room 16 MiB at a time.
    pub(crate) fn room_maker(&self) -> impl FnMut(usize) -> Result<()> {
        const STRETCH_BYTES: usize = 16 << 20;
        let mut left = 0;
        move |bytes| {
            if left < bytes {
                self.make_room(STRETCH_BYTES as u64)?;
                left = STRETCH_BYTES;
            }
            left = left.saturating_sub(bytes);
            Ok(())
        }
    }
}
