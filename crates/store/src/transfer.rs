//! Taking one checkpoint's files out of a store, and putting them into another.
//!
//! A layer's name stands for a whole image, so a layer from one store fits on its parent in any.

use std::fs::File;
use std::sync::Arc;

use tempfile::NamedTempFile;

use crate::layer::{Reader, checkpoint_of};
use crate::store::Index;
use crate::{Checkpoint, Error, Image, Result, Step, Store, damaged, sync_directory};

/// A manifest, named after its checkpoint, or a layer.
pub struct Part {
    pub name: String,
    /// The parent layer's name, if this is a layer that has one.
    pub parent: Option<String>,
    pub file: File,
}

impl Index {
    /// The layer and all its ancestors. `None` if any is missing.
    fn chain(&self, layer: &str) -> Option<Vec<String>> {
        let mut chain = vec![layer.to_owned()];
        while let Some(parent) = &self.layers.get(chain.last()?)?.parent {
            if chain.contains(parent) {
                return None;
            }
            chain.push(parent.clone());
        }
        Some(chain)
    }
}

impl Checkpoint {
    /// Every file that a launch reads: the manifest, then each layer before its parent.
    pub fn parts(&self) -> Result<Vec<Part>> {
        let (store, has_memory) = (self.store(), self.read()?.0.machine.is_some());
        let file = File::open(store.manifests.join(self.id())).step("open a manifest")?;
        let mut parts = vec![Part { name: self.id().into(), parent: None, file }];
        let index = store.index.lock();
        for image in [Image::Disk].into_iter().chain(has_memory.then_some(Image::Memory)) {
            let top = image.layer_of(self.id());
            let broken = || damaged(&store.layers.join(&top), "it, or one beneath it, is missing");
            for name in index.chain(&top).ok_or_else(broken)? {
                let parent = Reader::open(&store.layers, &name)?.summary.parent;
                let file = File::open(store.layers.join(&name)).step("open a layer")?;
                parts.push(Part { name, parent, file });
            }
        }
        Ok(parts)
    }
}

/// A checkpoint that is being downloaded. None of it is visible until all of it is durable.
pub struct Intake {
    checkpoint: Checkpoint,
    received: Vec<(String, NamedTempFile)>,
    /// The parents of the received layers.
    parents: Vec<String>,
    /// Pins each layer that `lacks` was asked about, since a dead one may be about to gain a child.
    pins: Vec<Arc<String>>,
}

impl Store {
    pub fn intake(self: &Arc<Self>, id: &str) -> Intake {
        let checkpoint = self.hold_in(&mut self.index.lock(), id);
        Intake { checkpoint, received: Vec::new(), parents: Vec::new(), pins: Vec::new() }
    }
}

impl Intake {
    /// Whether to download the part: the checkpoint or an added layer needs it, and it is missing.
    pub fn lacks(&mut self, name: &str) -> bool {
        let is_needed = checkpoint_of(name) == self.checkpoint.id()
            || self.parents.iter().any(|parent| parent == name);
        if !is_needed {
            return false;
        }
        let (mut index, pin) = (self.checkpoint.store().index.lock(), Arc::new(name.to_owned()));
        index.pins.push(Arc::downgrade(&pin));
        self.pins.push(pin);
        index.chain(name).is_none()
    }

    /// Returns a file to write the part into. Add each layer before its parent.
    pub fn add(&mut self, name: &str, parent: Option<String>, bytes: u64) -> Result<File> {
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
        self.parents.extend(parent);
        Ok(to_fill)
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
            if index.chain(&name).is_none() {
                file.persist(store.layers.join(&name)).step("publish a layer")?;
                let summary = Reader::open(&store.layers, &name)?.summary;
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
