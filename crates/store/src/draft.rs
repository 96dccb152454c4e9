//! Writing a checkpoint. Nothing of it can be seen until all of it is durable.

use std::io::Write;
use std::sync::Arc;

use tempfile::NamedTempFile;

use crate::image::{ImageReader, Opened};
use crate::layer::{Duplicates, Layer, Summary, Writer};
use crate::pages::ReadPages;
use crate::{Checkpoint, Image, Manifest, Pages, Result, Step, Store, manifest, sync_directory};

/// One image of a new checkpoint.
#[derive(Clone, Copy)]
pub struct Delta<'a> {
    /// Supplies every page that `pages` does not. With none, those are zero.
    pub parent: Option<&'a Checkpoint>,
    pub pages: &'a Pages,
    /// The parent's image. If given, pages that equal it are left out.
    pub compare_with: Option<&'a dyn ReadPages>,
}

pub struct Draft {
    checkpoint: Checkpoint,
    layers: Vec<(String, NamedTempFile, Summary)>,
    /// The parents stay held until the layers that need them are in the index.
    parents: Vec<Checkpoint>,
}

impl Store {
    /// `id` is new, at most 56 letters and digits.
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
    /// Add the disk before the memory, which then refers to the disk's pages in place of copies.
    pub fn add(&mut self, image: Image, delta: Delta<'_>) -> Result<bool> {
        let store = self.checkpoint.store().clone();
        let mut make_room = store.room_maker();
        let mut differs = false;
        let disk = (image == Image::Memory).then(|| self.open_disk().ok()).flatten();
        let mut duplicates = Duplicates::within(&delta.pages.file);
        if let Some(disk) = &disk {
            duplicates = duplicates.and_on(disk, disk.layers());
        }
        self.write(image, delta.parent, delta.pages.image_bytes, duplicates, |writer| {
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
        let reader = parent.image(image)?;
        self.write(image, Some(parent), reader.bytes(), Duplicates::within(&reader), |_| Ok(()))
    }

    fn open_disk(&self) -> Result<ImageReader> {
        let store = self.checkpoint.store();
        let _no_merges = store.index.lock();
        ImageReader::open(&Image::Disk.layer_of(self.checkpoint.id()), |name| {
            let layer = match self.layers.iter().find(|(own, ..)| own == name) {
                Some((_, file, _)) => {
                    let file = file.as_file().try_clone().step("open a layer")?;
                    Layer::of(Arc::new(file), &store.layers, name)
                }
                None => Layer::open(&store.layers, name),
            };
            layer.map(Opened::Layer)
        })
    }

    fn write(
        &mut self,
        image: Image,
        parent: Option<&Checkpoint>,
        image_bytes: u64,
        duplicates: Duplicates<'_>,
        fill: impl FnOnce(&mut Writer<'_>) -> Result<()>,
    ) -> Result<()> {
        let store = self.checkpoint.store();
        store.make_room(0)?;
        let name = image.layer_of(self.checkpoint.id());
        let mut writer = Writer::create(
            &store.layers,
            &name,
            parent.map(|parent| image.layer_of(parent.id())),
            image_bytes,
            duplicates,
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
