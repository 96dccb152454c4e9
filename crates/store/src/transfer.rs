//! Taking one checkpoint's files out of a store, and putting them into another.
//!
//! A layer's name stands for a whole image, so a layer from one store fits on its parent in any.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::{self, File};
use std::sync::Arc;

use tempfile::NamedTempFile;

use crate::layer::{Layer, Source, checkpoint_of, disk_beside};
use crate::store::Arrival;
use crate::{Checkpoint, Error, Image, Result, Step, Store, damaged, sync_directory};

/// A manifest, named after its checkpoint, or a layer.
pub struct Part {
    pub name: String,
    /// The parent layer's name, if this is a layer that has one.
    pub parent: Option<String>,
    /// The disk layer that this refers to, if it is a memory layer that does.
    pub disk: Option<String>,
    pub file: File,
}

/// Sorts layers so that each comes before those that it needs.
pub fn sort_newest_first<'a, T>(
    layers: &mut [T],
    name_of: impl Fn(&T) -> &'a str,
    parent_of: impl Fn(&str) -> Option<&'a str>,
) {
    let count = layers.len();
    layers.sort_by_cached_key(|layer| {
        let ancestors = std::iter::successors(Some(name_of(layer)), |name| parent_of(name));
        (disk_beside(name_of(layer)).is_none(), Reverse(ancestors.take(count).count()))
    });
}

impl Checkpoint {
    /// Every file that a launch reads: the manifest, then each layer before those that it needs.
    pub fn parts(&self) -> Result<Vec<Part>> {
        let (store, has_memory) = (self.store(), self.read()?.0.machine.is_some());
        let file = File::open(store.manifests.join(self.id())).step("open a manifest")?;
        let mut parts = vec![Part { name: self.id().into(), parent: None, disk: None, file }];
        let index = store.index.lock();
        let mut needed = Vec::new();
        for image in [Image::Disk].into_iter().chain(has_memory.then_some(Image::Memory)) {
            let top = image.layer_of(self.id());
            let (layers, true) = index.needed_by(&top) else {
                return Err(damaged(&store.layers.join(&top), "it, or one beneath it, is missing"));
            };
            needed.extend(layers);
        }
        needed.sort();
        needed.dedup();
        let mut names = Vec::from_iter(needed.iter().map(String::as_str));
        sort_newest_first(&mut names, |name| name, |name| index.layers[name].parent.as_deref());
        for name in names {
            let summary = Layer::open(&store.layers, name)?.summary;
            let file = File::open(store.layers.join(name)).step("open a layer")?;
            parts.push(Part {
                name: name.into(),
                parent: summary.parent,
                disk: summary.disk,
                file,
            });
        }
        Ok(parts)
    }
}

/// A checkpoint that is being downloaded. It joins the store once all of it is durable.
pub struct Intake {
    checkpoint: Checkpoint,
    received: Vec<(String, NamedTempFile)>,
    /// The layers that the received ones need.
    beneath: Vec<String>,
    /// Pins each layer that `lacks` was asked about, since a dead one may be about to gain a child.
    pins: Vec<Arc<String>>,
}

impl Store {
    pub fn intake(self: &Arc<Self>, id: &str) -> Intake {
        let checkpoint = self.hold_in(&mut self.index.lock(), id);
        Intake { checkpoint, received: Vec::new(), beneath: Vec::new(), pins: Vec::new() }
    }
}

impl Intake {
    /// Whether to download the part: the checkpoint or an added layer needs it, and it is missing.
    pub fn lacks(&mut self, name: &str) -> bool {
        let is_needed = checkpoint_of(name) == self.checkpoint.id()
            || self.beneath.iter().any(|layer| layer == name);
        if !is_needed {
            return false;
        }
        let (mut index, pin) = (self.checkpoint.store().index.lock(), Arc::new(name.to_owned()));
        index.pins.push(Arc::downgrade(&pin));
        self.pins.push(pin);
        !index.needed_by(name).1
    }

    /// Returns a file to write the part into. Add each layer before those `beneath` it.
    pub fn add(&mut self, name: &str, beneath: Vec<String>, bytes: u64) -> Result<File> {
        let (store, id) = (self.checkpoint.store(), checkpoint_of(name));
        let is_layer = [Image::Disk, Image::Memory].iter().any(|image| image.layer_of(id) == name);
        let is_plain = !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if !is_plain || !(is_layer || name == self.checkpoint.id()) {
            return Err(Error::Missing(name.into()));
        }
        store.make_room(bytes)?;
        let directory = if is_layer { &store.layers } else { &store.manifests };
        let file = crate::temporary_in(directory).step("create a part of a checkpoint")?;
        let to_fill = file.as_file().try_clone().step("create a part of a checkpoint")?;
        self.received.push((name.into(), file));
        self.beneath.extend(beneath);
        Ok(to_fill)
    }

    /// Returns the checkpoint for reading. Every part has been added. The
    /// layers in `unfinished` are read from their sources, which must have their headers at hand.
    pub fn preview(&self, mut unfinished: HashMap<String, Arc<dyn Source>>) -> Result<Checkpoint> {
        let id = self.checkpoint.id();
        let mut arrival =
            Arrival { manifest: Vec::new(), layers: HashMap::new(), _pins: self.pins.clone() };
        for (name, file) in &self.received {
            if name == id {
                arrival.manifest = fs::read(file).step("read a manifest")?;
            } else {
                let finished = Arc::new(file.reopen().step("open a layer")?);
                arrival.layers.insert(name.clone(), unfinished.remove(name).unwrap_or(finished));
            }
        }
        self.checkpoint.read_from(arrival);
        Ok(self.checkpoint.clone())
    }

    pub fn publish(self) -> Result<Checkpoint> {
        let (store, id) = (self.checkpoint.store(), self.checkpoint.id());
        for (_, file) in &self.received {
            file.as_file().sync_all().step("sync a part of a checkpoint")?;
        }
        let (manifests, layers): (Vec<_>, Vec<_>) =
            self.received.into_iter().partition(|(name, _)| name == id);
        for (name, file) in layers.into_iter().rev() {
            let mut index = store.index.lock();
            if !index.needed_by(&name).1 {
                file.persist(store.layers.join(&name)).step("publish a layer")?;
                let summary = Layer::open(&store.layers, &name)?.summary;
                index.layers.insert(name, summary);
            }
        }
        sync_directory(&store.layers)?;
        let (_, manifest) = manifests.into_iter().next().ok_or(Error::Missing(id.into()))?;
        manifest.persist(store.manifests.join(id)).step("publish a manifest")?;
        store.index.lock().checkpoints.insert(id.into());
        sync_directory(&store.manifests)?;
        Ok(self.checkpoint)
    }
}
