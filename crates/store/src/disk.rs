//! A running VM's disk, and what has changed on it.
//!
//! Beside the file that the VMM writes is a *shadow*: a clone that equals the last checkpoint. A
//! capture clones only the ranges in which the two differ, so its cost follows the changes, however
//! old and fragmented the disk is.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::FallocateFlags;

use crate::extents::{self, add_range};
use crate::pages::{clone_file, copy_ranges, data_ranges};
use crate::{Checkpoint, Image, PAGE, Pages, Result, Step};

pub struct Disk {
    directory: PathBuf,
    live: File,
    shadow: File,
    bytes: u64,
}

impl Disk {
    /// The name of the file that the VMM reads and writes.
    pub const LIVE: &str = "disk";
    const SHADOW: &str = "shadow";

    /// Clones the checkpoint's disk into `directory`, and grows it to `bytes`.
    pub fn create(directory: &Path, from: &Checkpoint, bytes: u64) -> Result<Self> {
        from.store().make_room(0)?;
        let disk = Self::open(directory, bytes)?;
        let (image, _) = from.flat(Image::Disk)?;
        disk.fill(&disk.live, &image)?;
        disk.fill(&disk.shadow, &image)?;
        // A recovery boots this file, and a power cut could leave an unsynced copy with no data.
        if !from.store().filesystem().has_reflinks() {
            disk.flush()?;
        }
        Ok(disk)
    }

    /// Opens the disk that an earlier server left in `directory`.
    pub fn open(directory: &Path, bytes: u64) -> Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        let open = |name| options.open(directory.join(name)).step("open a VM's disk");
        Ok(Self {
            directory: directory.into(),
            live: open(Self::LIVE)?,
            shadow: open(Self::SHADOW)?,
            bytes,
        })
    }

    /// Syncs the guest's writes early, so that little is left to sync while it is stopped.
    pub fn flush(&self) -> Result<()> {
        self.live.sync_data().step("flush a VM's disk")
    }

    /// The live file's mtime and allocated bytes: a cheap way to tell whether it has changed.
    pub fn stamp(&self) -> Result<(SystemTime, u64)> {
        let stamp = |found: std::fs::Metadata| Ok((found.modified()?, found.blocks() * 512));
        self.live.metadata().and_then(stamp).step("look at a VM's disk")
    }

    /// The bytes that have been written since the last checkpoint, and those that have been erased.
    pub fn growth(&self, reflinks: bool) -> Result<(u64, u64)> {
        if reflinks {
            return extents::growth(&self.live, &self.shadow, self.bytes)
                .step("measure a VM's disk");
        }
        let before = self.shadow.metadata().step("measure a VM's disk")?.blocks() * 512;
        let now = self.stamp()?.1;
        Ok((now.saturating_sub(before), before.saturating_sub(now)))
    }

    /// Punches holes in ranges that the guest has freed. It must not write to them meanwhile.
    pub fn erase(&self, ranges: &[Range<u64>]) -> Result<()> {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        for range in ranges {
            let start = range.start.min(self.bytes).next_multiple_of(PAGE as u64);
            let end = range.end.min(self.bytes) / PAGE as u64 * PAGE as u64;
            if start < end {
                rustix::fs::fallocate(&self.live, punch, start, end - start)
                    .step("erase a disk's free space")?;
            }
        }
        Ok(())
    }

    /// Rebuilds a shadow that cannot be trusted, to equal `base` or else all zeros.
    pub fn reset_shadow(&self, base: Option<&Checkpoint>) -> Result<()> {
        let image = base.map(|base| base.flat(Image::Disk)).transpose()?;
        self.shadow.set_len(0).step("empty a disk's shadow")?;
        match image {
            Some((image, _)) => self.fill(&self.shadow, &image),
            None => self.shadow.set_len(self.bytes).step("size a disk's shadow"),
        }
    }

    /// An empty file for [`Disk::changes`], made apart so that the guest need not be stopped for it.
    pub fn file_for_changes(&self) -> Result<File> {
        let file =
            tempfile::tempfile_in(&self.directory).step("create a file for a disk's changes")?;
        file.set_len(self.bytes).step("size a file for a disk's changes").map(|()| file)
    }

    /// Sets aside every page that may differ from the shadow. The guest must be stopped, and may
    /// run again as soon as this returns.
    pub fn changes(&self, file: File, reflinks: bool) -> Result<Pages> {
        let ranges =
            match reflinks.then(|| extents::differences(&self.live, &self.shadow, self.bytes)) {
                Some(Ok(ranges)) => copy_ranges(&self.live, &file, &ranges)
                    .map(|()| ranges)
                    .step("clone a disk's changes")?,
                _ => self.copy_changed_pages(&file)?,
            };
        Ok(Pages { file, ranges, image_bytes: self.bytes })
    }

    /// The last checkpoint's image, to compare changes with.
    pub fn shadow(&self) -> &File {
        &self.shadow
    }

    /// Brings the shadow up to date, once `changes` are in a checkpoint.
    pub fn settle(&self, changes: &Pages) -> Result<()> {
        copy_ranges(&changes.file, &self.shadow, &changes.ranges).step("update a disk's shadow")
    }

    /// Caches the shadow as the image of `checkpoint`, which it must equal, so that a launch need
    /// not build it.
    pub fn cache_shadow_as(&self, checkpoint: &Checkpoint) -> Result<()> {
        let cache = &checkpoint.store().cache;
        let image = crate::temporary_in(&cache.directory).step("create an image")?;
        clone_file(&self.shadow, image.as_file()).step("clone a disk's shadow")?;
        cache.put(&Image::Disk.layer_of(checkpoint.id()), image.path(), image.as_file())
    }

    fn fill(&self, file: &File, image: &File) -> Result<()> {
        clone_file(image, file).and_then(|()| file.set_len(self.bytes)).step("clone a disk")
    }

    /// The fallback without extent maps: compares every page that either file holds.
    fn copy_changed_pages(&self, to: &File) -> Result<Vec<Range<u64>>> {
        let list = |file| data_ranges(file, self.bytes).step("find a disk's data");
        let mut held = [list(&self.live)?, list(&self.shadow)?].concat();
        held.sort_by_key(|range| range.start);
        let mut candidates = Pages {
            file: self.live.try_clone().step("open a VM's disk")?,
            ranges: Vec::new(),
            image_bytes: self.bytes,
        };
        held.into_iter().for_each(|range| add_range(&mut candidates.ranges, range));

        let mut changed = Vec::new();
        candidates.visit_changed(Some(&self.shadow), |number, page| {
            let offset = u64::from(number) * PAGE as u64;
            add_range(&mut changed, offset..offset + PAGE as u64);
            to.write_all_at(page, offset).step("copy a disk's changes")
        })?;
        Ok(changed)
    }
}
