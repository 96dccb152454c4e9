//! Finds pages that are stored already: earlier in the same layer or, for memory, on the
//! checkpoint's disk, which holds most of what is in a guest's page cache.
//!
//! A hash only says where to look. Pages count as equal once their bytes have been compared, so a
//! guest that forges collisions gains nothing. Nothing outside the checkpoint is ever looked at.

use std::cmp::Reverse;
use std::collections::HashMap;

use xxhash_rust::xxh3::xxh3_64;

use super::index::Place;
use super::reader::Layer;
use crate::pages::ReadPages;
use crate::{PAGE, Result};

/// 4 GiB of distinct pages. Any more are stored, but their copies are not found.
const REMEMBERED_PAGES: usize = 1 << 20;
/// This many of the disk's newest layers are searched, and as many of its largest.
const DISK_LAYERS: usize = 4;

/// A hash and a page's number, both big-endian so that entries sort as bytes.
type Entry = [u8; 8];

pub(crate) struct Duplicates<'a> {
    image: &'a dyn ReadPages,
    /// By hash: a stored page's number, and its place among the stored pages.
    stored: HashMap<u32, (u32, u32)>,
    disk: Option<&'a dyn ReadPages>,
    /// Each is a sorted list of entries.
    disk_hashes: Vec<Vec<u8>>,
}

impl<'a> Duplicates<'a> {
    /// `image` has the pages that are being written.
    pub(crate) fn within(image: &'a dyn ReadPages) -> Self {
        Self { image, stored: HashMap::new(), disk: None, disk_hashes: Vec::new() }
    }

    /// Also searches a disk, whose `layers` are given newest first.
    pub(crate) fn and_on(self, disk: &'a dyn ReadPages, mut layers: Vec<&Layer>) -> Self {
        if let Some(older) = layers.get_mut(DISK_LAYERS..) {
            older.sort_by_key(|layer| Reverse(layer.summary.file_bytes));
        }
        let hashes = layers.iter().take(2 * DISK_LAYERS).filter_map(|layer| layer.hashes().ok());
        Self { disk: Some(disk), disk_hashes: hashes.collect(), ..self }
    }

    /// Where the page's bytes are already. If nowhere, it is remembered as stored at `next`.
    pub(super) fn find(&mut self, number: u32, page: &[u8], next: u32) -> Result<Option<Place>> {
        let (hash, mut other) = (xxh3_64(page) as u32, [0; PAGE]);
        if let Some(disk) = self.disk {
            // A disk that cannot be read only costs room.
            let mut equals =
                |number: &u32| disk.read_pages(*number, &mut other).is_ok() && other == page;
            let candidates = self.disk_hashes.iter().filter_map(|hashes| look_up(hashes, hash));
            if let Some(number) = candidates.into_iter().find(&mut equals) {
                return Ok(Some(Place::OnDisk(number)));
            }
        }
        if let Some(&(number, at)) = self.stored.get(&hash) {
            self.image.read_pages(number, &mut other)?;
            return Ok((other == page).then_some(Place::Stored(at)));
        }
        if self.stored.len() < REMEMBERED_PAGES {
            self.stored.insert(hash, (number, next));
        }
        Ok(None)
    }

    /// The stored pages' entries, sorted.
    pub(super) fn hashes(&self) -> Vec<u8> {
        let entry = |(hash, (number, _)): (&u32, &(u32, u32))| {
            (u64::from(*hash) << 32 | u64::from(*number)).to_be_bytes()
        };
        let mut entries: Vec<Entry> = self.stored.iter().map(entry).collect();
        entries.sort_unstable();
        entries.into_flattened()
    }
}

fn look_up(hashes: &[u8], hash: u32) -> Option<u32> {
    let (entries, value) = (hashes.as_chunks().0, |entry: &Entry| u64::from_be_bytes(*entry));
    let found = entries.binary_search_by_key(&hash, |entry| (value(entry) >> 32) as u32).ok()?;
    Some(value(&entries[found]) as u32)
}
