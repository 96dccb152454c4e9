//! Finds a stopped guest's changed memory, from outside QEMU.
//!
//! The guest's memory is a private mapping of an immutable file, so the pages written since its launch
//! are exactly those that are no longer file-backed. Not every kernel can tell which were written
//! again, so they are compared with the last snapshot by hash.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use warren_store::Pages;
use xxhash_rust::xxh3::xxh3_64;

use crate::Process;

const PAGE: usize = 4096;
const BATCH_PAGES: usize = 512;
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const OF_FILE: u64 = 1 << 61;

/// Hashes by page number. A guest that forged a collision would spoil only its own checkpoint.
#[derive(Default)]
pub(super) struct Fingerprints(HashMap<u32, u64>);

pub(super) fn written_pages(
    process: &Process,
    image_bytes: u64,
    saved: &mut Fingerprints,
    file: File,
) -> io::Result<Pages> {
    let proc = |name| format!("/proc/{}/{name}", process.pid());
    let (page_map, memory) = (File::open(proc("pagemap"))?, File::open(proc("mem"))?);
    let base = guest_base(&fs::read_to_string(proc("maps"))?)?;
    let mut pages = Pages { file, ranges: Vec::new(), image_bytes };

    let (mut entries, mut bytes) = ([0; BATCH_PAGES * 8], vec![0; BATCH_PAGES * PAGE]);
    for batch in (0..image_bytes).step_by(bytes.len()) {
        let count = BATCH_PAGES.min((image_bytes - batch) as usize / PAGE);
        page_map.read_exact_at(&mut entries[..count * 8], (base + batch) / PAGE as u64 * 8)?;
        let flags = entries.as_chunks().0[..count].iter().map(|entry| u64::from_le_bytes(*entry));
        for written in
            runs(flags.map(|flags| flags & SWAPPED != 0 || flags & (PRESENT | OF_FILE) == PRESENT))
        {
            let (start, bytes) = (batch + written.start as u64, &mut bytes[written]);
            memory.read_exact_at(bytes, base + start)?;
            let changed =
                bytes.chunks(PAGE).zip((start / PAGE as u64) as u32..).map(|(page, number)| {
                    let fingerprint = xxh3_64(page);
                    saved.0.insert(number, fingerprint) != Some(fingerprint)
                });
            for run in runs(changed) {
                pages.file.write_all_at(&bytes[run.clone()], start + run.start as u64)?;
                pages.ranges.push(start + run.start as u64..start + run.end as u64);
            }
        }
    }
    // A process that is dying has no pages, which would pass for a guest that changed nothing.
    memory.read_exact_at(&mut [0], base)?;
    if process.has_exited() { Err(io::Error::other("QEMU exited")) } else { Ok(pages) }
}

/// The byte ranges of the pages that are marked.
fn runs(marks: impl Iterator<Item = bool>) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for offset in marks.enumerate().filter_map(|(page, marked)| marked.then_some(page * PAGE)) {
        match runs.last_mut() {
            Some(run) if run.end == offset => run.end += PAGE,
            _ => runs.push(offset..offset + PAGE),
        }
    }
    runs
}

fn guest_base(maps: &str) -> io::Result<u64> {
    let mapping = crate::working_set::mappings(maps).next();
    mapping.map(|it| it.base).ok_or_else(|| io::Error::other("QEMU has no mapping of it"))
}
