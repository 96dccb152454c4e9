//! Finds the pages that a guest has touched, so that a launch of its checkpoint can read them ahead.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use warren_store::PAGE;

use crate::Process;

/// 32 MiB. The shortest runs are kept, since the kernel's own readahead copes with long ones.
const MAX_PAGES: u32 = 8192;
const BATCH_PAGES: usize = 4096;
pub(crate) const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;

/// A part of the memory image that a VMM has mapped, and the address of the image's offset 0.
#[derive(Debug, PartialEq)]
pub(crate) struct Mapping {
    pub offsets: Range<u64>,
    pub base: u64,
}

/// Parses `/proc/PID/maps`. A guest that Firecracker has booted has no image.
pub(crate) fn mappings(maps: &str) -> impl Iterator<Item = Mapping> {
    maps.lines().filter_map(|line| {
        let mut fields = line.split_whitespace();
        let ((start, end), offset) = (fields.next()?.split_once('-')?, fields.nth(1)?);
        fields.nth(2).filter(|path| *path == "/memory" || path.contains("guest-memory"))?;
        let [start, end, offset] = [start, end, offset].map(|it| u64::from_str_radix(it, 16).ok());
        let base = start?.checked_sub(offset?).filter(|base| *base < 1 << 57)?;
        Some(Mapping { offsets: offset?..end?.checked_sub(base)?, base })
    })
}

pub(crate) fn of(process: &Process, image_bytes: u64) -> io::Result<Vec<(u32, u32)>> {
    let proc = |name| format!("/proc/{}/{name}", process.pid());
    let page_map = File::open(proc("pagemap"))?;
    let mut mappings = Vec::from_iter(mappings(&fs::read_to_string(proc("maps"))?));
    mappings.sort_by_key(|mapping| mapping.offsets.start);

    let page_at = |offset: u64| (offset.min(image_bytes) / PAGE as u64) as u32;
    let (mut runs, mut entries, mut done) = (Vec::new(), vec![[0; 8]; BATCH_PAGES], 0);
    for Mapping { offsets, base } in mappings {
        let end = page_at(offsets.end);
        for first in (page_at(offsets.start).max(done)..end).step_by(BATCH_PAGES) {
            let entries = &mut entries[..BATCH_PAGES.min((end - first) as usize)];
            let position = (base / PAGE as u64 + u64::from(first)) * 8;
            page_map.read_exact_at(entries.as_flattened_mut(), position)?;
            let is_touched = |entry: &[u8; 8]| u64::from_le_bytes(*entry) & PRESENT_OR_SWAPPED != 0;
            for (_, page) in entries.iter().zip(first..).filter(|(entry, _)| is_touched(entry)) {
                match runs.last_mut() {
                    Some((_, end)) if *end == page => *end += 1,
                    _ => runs.push((page, page + 1)),
                }
            }
        }
        done = done.max(end);
    }
    Ok(shortest(runs))
}

fn shortest(mut runs: Vec<(u32, u32)>) -> Vec<(u32, u32)> {
    runs.sort_by_key(|(start, end)| end - start);
    let mut pages = 0;
    runs.retain(|(start, end)| {
        pages += end - start;
        pages <= MAX_PAGES
    });
    runs.sort_unstable();
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_heap_does_not_crowd_out_scattered_pages() {
        let runs = vec![(0, 16), (100, 100 + MAX_PAGES), (90_000, 90_001)];
        assert_eq!(shortest(runs), [(0, 16), (90_000, 90_001)]);
    }
}
