//! Unpacking whole images from layers: every disk, and memory that is not served page by page.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};

use crate::image::ImageReader;
use crate::layer::Place;
use crate::pages::{ZERO_PAGE, clone_file};
use crate::{Checkpoint, Image, PAGE, Result, Step, Store};

/// How many templates' sealed images stay cached when no VM uses them. An image that has grown past
/// `SEALED_KEPT_BYTES` is dropped.
const SEALED_KEPT: usize = 4;

impl Checkpoint {
    /// The image as a read-only file. The path stays valid long enough to hard-link it.
    pub fn flat(&self, image: Image) -> Result<(File, PathBuf)> {
        let (store, layer) = (self.store(), image.layer_of(self.id()));
        let build_lock = store.sealed.build_lock(&layer);
        let _turn = build_lock.lock();
        let path = store.cache.directory.join(&layer);
        if let Some(file) = store.cache.get(&layer) {
            return Ok((file, path));
        }
        let built = crate::temporary_in(&store.cache.directory).step("create an image")?;
        // Memory is not cloned and patched, which would scatter it into too many extents.
        let reader = self.open_image(image, |name| {
            (image == Image::Disk).then(|| store.cache.get(name)).flatten()
        })?;
        unpack(&reader, built.as_file(), store.room_maker())?;
        let file = File::open(built.path()).step("open an image")?;
        store.cache.put(&layer, built.path(), built.as_file())?;
        Ok((file, path))
    }

    /// The memory image in a write-sealed memfd, for a VMM that insists on opening it for writing.
    /// VMs share it for as long as one of them keeps the `Arc`.
    pub fn sealed_memory(&self) -> Result<Arc<File>> {
        let (store, layer) = (self.store(), Image::Memory.layer_of(self.id()));
        let build_lock = store.sealed.build_lock(&layer);
        let mut shared = build_lock.lock();
        if let Some(file) = shared.upgrade() {
            return Ok(file);
        }
        let reader = self.image(Image::Memory)?;
        let file = Arc::new(sealed(|file| unpack(&reader, file, |_| Ok(())))?);
        *shared = Arc::downgrade(&file);
        if store.index.lock().layers.get(&layer).is_some_and(|summary| summary.parent.is_none()) {
            let mut kept = store.sealed.kept.lock();
            kept.insert(0, (layer, file.clone()));
            kept.truncate(SEALED_KEPT);
        }
        Ok(file)
    }
}

fn sealed(fill: impl FnOnce(&File) -> Result<()>) -> Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file =
        File::from(rustix::fs::memfd_create("guest-memory", flags).step("create a memory image")?);
    fill(&file)?;
    let seals = SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL;
    rustix::fs::fcntl_add_seals(&file, seals).step("seal a memory image")?;
    Ok(file)
}

impl Store {
    /// Zeroed memory, as [`Checkpoint::sealed_memory`] gives it.
    pub fn sealed_blank(bytes: u64) -> Result<File> {
        sealed(|file| file.set_len(bytes).step("size a memory image"))
    }
}

fn unpack(
    reader: &ImageReader,
    target: &File,
    mut make_room: impl FnMut(usize) -> Result<()>,
) -> Result<()> {
    let offset = |page: u32| u64::from(page) * PAGE as u64;
    let found = reader.locate_all(usize::MAX)?;
    if let Some(base) = found.base {
        clone_file(base, target).step("clone an image")?;
    }
    target.set_len(reader.bytes()).step("size an image")?;
    reader.visit(&found.pieces, |first, bytes| {
        make_room(bytes.len())?;
        target.write_all_at(bytes, offset(first)).step("write an image")
    })?;
    let zeroed = found.pieces.iter().filter(|it| it.run.place == Place::Zero);
    for pages in zeroed.filter(|_| found.base.is_some()).map(|piece| piece.run.pages.clone()) {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let write = |page| target.write_all_at(&ZERO_PAGE, offset(page));
        rustix::fs::fallocate(target, punch, offset(pages.start), (pages.len() * PAGE) as u64)
            .or_else(|_| pages.clone().try_for_each(write))
            .step("write an image")?;
    }
    Ok(())
}
