//! Building flat images, the raw disk and memory files that VMMs use, from layers.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};

use crate::layer::Reader;
use crate::pages::{PageSet, ZERO_PAGE, clone_file};
use crate::{Checkpoint, Image, PAGE, Result, Step, Store, damaged};

/// How many templates' sealed images stay cached when no VM uses them. An image that has grown past
/// `SEALED_KEPT_BYTES` is dropped.
const SEALED_KEPT: usize = 4;

/// Whether an image may start as a clone of a cached one.
#[derive(Clone, Copy)]
enum Start {
    Empty,
    /// Clones only a cached root image. Repeated cloning and patching would fragment a memory image
    /// until a clone takes longer than writing it afresh.
    CachedRoot,
    NearestCached,
}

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
        let start = if image == Image::Disk { Start::NearestCached } else { Start::CachedRoot };
        store.build(&layer, start, built.as_file(), store.room_maker())?;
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
        let file = Arc::new(sealed(|file| store.build(&layer, Start::Empty, file, |_| Ok(())))?);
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

    fn build(
        &self,
        layer: &str,
        start: Start,
        target: &File,
        mut make_room: impl FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let (chain, base) = self.open_chain(layer, start)?;
        if let Some(base) = &base {
            clone_file(base, target).step("clone an image")?;
        }
        if let Some(newest) = chain.first() {
            target.set_len(newest.summary.image_bytes).step("size an image")?;
        }
        let (mut seen, mut zeroed) = (PageSet::default(), Vec::new());
        for reader in chain {
            reader.visit(&mut seen, |number, bytes| {
                let offset = u64::from(number) * PAGE as u64;
                if bytes != ZERO_PAGE {
                    make_room(bytes.len())?;
                    target.write_all_at(bytes, offset).step("write an image")
                } else {
                    zeroed.extend(base.is_some().then_some(number));
                    Ok(())
                }
            })?;
        }
        // Punch whole runs of pages, since a guest that has freed its heap leaves very many.
        zeroed.sort_unstable();
        for run in zeroed.chunk_by(|page, next| next - page == 1) {
            let offset = |page: u32| u64::from(page) * PAGE as u64;
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let write = |page: &u32| target.write_all_at(&ZERO_PAGE, offset(*page));
            rustix::fs::fallocate(target, punch, offset(run[0]), (run.len() * PAGE) as u64)
                .or_else(|_| run.iter().try_for_each(write))
                .step("write an image")?;
        }
        Ok(())
    }

    /// The layers from `layer` down, newest first, and the cached image to apply them to, if any.
    fn open_chain(&self, layer: &str, start: Start) -> Result<(Vec<Reader>, Option<File>)> {
        let index = self.index.lock();
        let mut chain = vec![Reader::open(&self.layers, layer)?];
        while let Some(parent) = chain.last().and_then(|reader| reader.summary.parent.clone()) {
            let usable = match start {
                Start::Empty => false,
                Start::CachedRoot => {
                    index.layers.get(&parent).is_some_and(|summary| summary.parent.is_none())
                }
                Start::NearestCached => true,
            };
            if let Some(base) = usable.then(|| self.cache.get(&parent)).flatten() {
                return Ok((chain, Some(base)));
            }
            if chain.len() > index.layers.len() {
                return Err(damaged(&self.layers.join(layer), "it is its own ancestor"));
            }
            chain.push(Reader::open(&self.layers, &parent)?);
        }
        Ok((chain, None))
    }
}
