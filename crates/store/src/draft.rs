//! Writing a checkpoint. Nothing of it can be seen until all of it is durable.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use tempfile::NamedTempFile;

use crate::layer::{Reader, Summary, Writer};
use crate::{Checkpoint, Image, Manifest, Pages, Result, Step, Store, manifest, sync_directory};

/// One image of a new checkpoint.
#[derive(Clone, Copy)]
pub struct Delta<'a> {
    /// Supplies every page that `pages` does not. With none, those are zero.
    pub parent: Option<&'a Checkpoint>,
    pub pages: &'a Pages,
    /// The parent's flat image. If given, pages that equal it are left out.
    pub compare_with: Option<&'a File>,
}

pub struct Draft {
    checkpoint: Checkpoint,
    layers: Vec<(String, NamedTempFile, Summary)>,
    /// The parents stay held until the layers that need them are in the index.
    parents: Vec<Checkpoint>,
}

impl Store {
    /// `id` is new, at most 64 letters and digits.
    pub fn draft(self: &Arc<Self>, id: &str) -> Draft {
        Draft {
            checkpoint: self.hold_in(&mut self.index.lock(), id),
            layers: Vec::new(),
            parents: Vec::new(),
        }
    }
}

impl Draft {
    /// Returns whether any page was written. Without `compare_with`, unchanged pages count too.
    pub fn add(&mut self, image: Image, delta: Delta<'_>) -> Result<bool> {
        let store = self.checkpoint.store().clone();
        let mut make_room = store.room_maker();
        let mut differs = false;
        self.write(image, delta.parent, delta.pages.image_bytes, |writer| {
            delta.pages.visit_changed(delta.compare_with, |number, page| {
                make_room(page.len())?;
                differs = true;
                writer.add(number, page)
            })
        })?;
        Ok(differs)
    }

    /// Adds an empty layer, so that the image equals `parent`'s.
    pub fn add_unchanged(&mut self, image: Image, parent: &Checkpoint) -> Result<()> {
        let layer = Reader::open(&parent.store().layers, &image.layer_of(parent.id()))?;
        self.write(image, Some(parent), layer.summary.image_bytes, |_| Ok(()))
    }

    fn write(
        &mut self,
        image: Image,
        parent: Option<&Checkpoint>,
        image_bytes: u64,
        fill: impl FnOnce(&mut Writer) -> Result<()>,
    ) -> Result<()> {
        let store = self.checkpoint.store();
        store.make_room(0)?;
        let name = image.layer_of(self.checkpoint.id());
        let mut writer = Writer::create(
            &store.layers,
            &name,
            parent.map(|parent| image.layer_of(parent.id())),
            image_bytes,
        )?;
        fill(&mut writer)?;
        let (file, summary) = writer.finish()?;
        self.layers.push((name, file, summary));
        self.parents.extend(parent.cloned());
        Ok(())
    }

    /// Returns the checkpoint, which would now survive a power cut, and the size of its layers.
    pub fn publish(self, manifest: &Manifest, device_state: &[u8]) -> Result<(Checkpoint, u64)> {
        let (store, id) = (self.checkpoint.store(), self.checkpoint.id());
        let mut file = crate::temporary_in(&store.manifests).step("create a manifest")?;
        file.write_all(&manifest::encode(id, manifest, device_state)?).step("write a manifest")?;
        file.as_file().sync_all().step("sync a manifest")?;

        let bytes = self.layers.iter().map(|(_, _, summary)| summary.file_bytes).sum();
        let mut index = store.index.lock();
        for (name, file, summary) in self.layers {
            file.persist(store.layers.join(&name)).step("publish a layer")?;
            index.layers.insert(name, summary);
        }
        file.persist(store.manifests.join(id)).step("publish a manifest")?;
        index.checkpoints.insert(id.into());
        drop(index);
        sync_directory(&store.layers)?;
        sync_directory(&store.manifests)?;
        Ok((self.checkpoint, bytes))
    }
}
