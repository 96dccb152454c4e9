//! The store's index, and the holds that protect checkpoints from the garbage collector.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use crate::cache::Cache;
use crate::filesystem::Room;
use crate::image::{ImageReader, Opened};
use crate::layer::{Layer, Source, Summary};
use crate::sealed::SealedImages;
use crate::{
    CHECKPOINTS, Error, Filesystem, Image, LAYERS, Manifest, Result, STRETCH_BYTES, Step, manifest,
    names_in, remove_temporary_files,
};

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

/// The files of a checkpoint that is still being downloaded. They can be read, even if the download
/// has failed, but nothing can be built on them.
pub(crate) struct Arrival {
    pub manifest: Vec<u8>,
    pub layers: HashMap<String, Arc<dyn Source>>,
    pub _pins: Vec<Arc<String>>,
}

impl Index {
    /// The layer and every other that a reader of it opens, as far as the store has them, and
    /// whether it has them all.
    pub(crate) fn needed_by(&self, layer: &str) -> (Vec<String>, bool) {
        let (mut found, mut is_whole) = (Vec::new(), true);
        let (mut seen, mut next) = (HashSet::from([layer]), vec![layer]);
        while let Some(name) = next.pop() {
            let Some(summary) = self.layers.get(name) else {
                is_whole = false;
                continue;
            };
            found.push(name.to_owned());
            next.extend(summary.beneath().map(String::as_str).filter(|name| seen.insert(name)));
        }
        (found, is_whole)
    }

    pub(crate) fn note_damage(&mut self, error: &Error) {
        if let Error::Damaged { file, .. } = error
            && self.damaged.insert(file.file_name().unwrap_or_default().to_string_lossy().into())
        {
            tracing::error!(%error, "the store is damaged, so some checkpoints will not launch");
        }
    }
}

/// A checkpoint that is not collected while this, or a clone of it, exists.
#[derive(Clone)]
pub struct Checkpoint(Arc<Hold>);

struct Hold {
    id: String,
    store: Arc<Store>,
    arrival: OnceLock<Arrival>,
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
        let (directory, id) = (&self.store().manifests, self.id());
        match self.0.arrival.get() {
            Some(arrival) => manifest::decode(directory, id, &arrival.manifest),
            None => manifest::read(directory, id),
        }
    }

    /// False while it is being downloaded, and after that has failed.
    pub fn is_stored(&self) -> bool {
        self.store().index.lock().checkpoints.contains(self.id())
    }

    pub(crate) fn read_from(&self, arrival: Arrival) {
        self.0.arrival.get_or_init(|| arrival);
    }

    /// Whether any page of its memory can be found without reading a whole layer, as in format 1.
    pub fn is_indexed(&self) -> bool {
        if !self.is_stored() {
            return self.image(Image::Memory).is_ok_and(|reader| reader.is_indexed());
        }
        let index = self.store().index.lock();
        let (layers, _) = index.needed_by(&Image::Memory.layer_of(self.id()));
        !layers.iter().any(|layer| index.layers[layer].is_format_1())
    }

    pub fn image(&self, image: Image) -> Result<ImageReader> {
        self.open_image(image, |_| None)
    }

    /// Reads all of the checkpoint's memory. A launch reads only the pages that its guest touches.
    pub fn verify_memory(&self) -> Result<()> {
        let verify = |reader: ImageReader| {
            reader.visit(&reader.locate_all(usize::MAX)?.pieces, |_, _| Ok(()))
        };
        let verified = self.image(Image::Memory).and_then(verify);
        verified.inspect_err(|error| self.store().index.lock().note_damage(error))
    }

    /// `cached` may give an ancestor's flat image, to be read in place of its layers.
    pub(crate) fn open_image(
        &self,
        image: Image,
        cached: impl Fn(&str) -> Option<File>,
    ) -> Result<ImageReader> {
        let (store, top) = (self.store(), image.layer_of(self.id()));
        let index = store.index.lock();
        let arrival = self.0.arrival.get().filter(|_| !index.checkpoints.contains(self.id()));
        ImageReader::open(&top, |name| {
            if let Some(flat) = (name != top).then(|| cached(name)).flatten() {
                return Ok(Opened::Flat(flat));
            }
            let layer = match arrival.and_then(|arrival| arrival.layers.get(name)) {
                Some(source) => Layer::of(source.clone(), &store.layers, name),
                None => Layer::open(&store.layers, name),
            };
            layer.map(Opened::Layer)
        })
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
            // The last server may have died between publishing a checkpoint and syncing it.
            crate::sync_directory(directory)?;
        }
        crate::sync_directory(filesystem.path())?;
        let mut index =
            Index { checkpoints: names_in(&manifests)?.into_iter().collect(), ..Index::default() };
        for name in names_in(&layers)? {
            let summary = match Layer::open(&layers, &name) {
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

    pub fn is_held(&self, id: &str) -> bool {
        self.index.lock().holds.contains_key(id)
    }

    pub(crate) fn hold_in(self: &Arc<Self>, index: &mut Index, id: &str) -> Checkpoint {
        *index.holds.entry(id.into()).or_default() += 1;
        Checkpoint(Arc::new(Hold { id: id.into(), store: self.clone(), arrival: OnceLock::new() }))
    }

    /// Grows the file system, or else evicts cached images, until `bytes` can be written.
    pub fn make_room(&self, bytes: u64) -> Result<()> {
        self.filesystem.make_room(bytes).or_else(|_| {
            self.cache.trim(0)?;
            self.filesystem.make_room(bytes)
        })
    }

    /// Makes room for `bytes`, and keeps other writes out of it.
    pub fn reserve(&self, bytes: u64) -> Result<Room> {
        let room = self.filesystem.reserve(bytes);
        self.make_room(0).map(|()| room)
    }

    /// Returns a function to call with the size of each write. It makes room a stretch at a time.
    pub(crate) fn room_maker(&self) -> impl FnMut(usize) -> Result<()> {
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
