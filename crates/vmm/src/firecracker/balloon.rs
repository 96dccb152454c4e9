//! Keeps memory that the guest has freed out of its checkpoints.
//!
//! The guest reports free blocks to the balloon, and Firecracker maps fresh, empty memory over
//! them. That does not make them dirty. A block that was written since the last snapshot is in the
//! diff, as zeros, but an older one is not, and the checkpoint would inherit its bytes. That is
//! harmless, since Linux assumes nothing of a free page, but they would be stored and loaded for
//! ever. So the blocks that once held data and are now seen to be empty are added to the diff.
//!
//! Only what is certain to read as zeros is added. Missing a block merely costs room.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::Process;

/// The smallest block that Linux's free page reporting covers.
const BLOCK: u64 = 2 << 20;
const PAGE: u64 = 4096;
const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;

/// The offsets of the blocks that may hold data in the last snapshot.
#[derive(Default)]
pub(super) struct UsedBlocks(BTreeSet<u64>);

impl UsedBlocks {
    pub(super) fn of_image(image: &File) -> Self {
        let data = warren_store::data_ranges(image, u64::MAX).unwrap_or_default();
        Self(data.iter().flat_map(blocks_of).collect())
    }

    /// The used blocks that are empty now. The guest must stay stopped until its snapshot is taken.
    pub(super) fn emptied(&self, process: &Process) -> io::Result<Vec<u64>> {
        let proc = |name| format!("/proc/{}/{name}", process.pid());
        let page_map = File::open(proc("pagemap"))?;
        let (mut emptied, mut entries) = (Vec::new(), [0; (BLOCK / PAGE * 8) as usize]);
        for Gap { offsets, base } in gaps(&fs::read_to_string(proc("maps"))?) {
            for &block in self.0.range(offsets.clone()).filter(|it| *it + BLOCK <= offsets.end) {
                page_map.read_exact_at(&mut entries, (base + block) / PAGE * 8)?;
                let mut flags = entries.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it));
                if flags.all(|flags| flags & PRESENT_OR_SWAPPED == 0) {
                    emptied.push(block);
                }
            }
        }
        Ok(emptied)
    }

    /// Takes note of a snapshot, and returns its `written` ranges with the `emptied` blocks added.
    pub(super) fn advance(&mut self, emptied: &[u64], written: Vec<Range<u64>>) -> Vec<Range<u64>> {
        self.0.extend(written.iter().flat_map(blocks_of));
        for block in emptied {
            self.0.remove(block);
        }
        let mut ranges = written;
        ranges.extend(emptied.iter().map(|&block| block..block + BLOCK));
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        ranges
    }
}

fn blocks_of(range: &Range<u64>) -> impl Iterator<Item = u64> + use<> {
    (range.start - range.start % BLOCK..range.end).step_by(BLOCK as usize)
}

/// A part of the image that Firecracker has mapped over, and the address of the image's offset 0.
#[derive(Debug, PartialEq)]
struct Gap {
    offsets: Range<u64>,
    base: u64,
}

/// The gaps between pieces of one mapping of the image, from `/proc/PID/maps`. A booted guest has
/// no image, and a large guest's memory is in two mappings.
fn gaps(maps: &str) -> Vec<Gap> {
    let piece = |line: &str| {
        let mut fields = line.split_whitespace();
        let ((start, end), offset) = (fields.next()?.split_once('-')?, fields.nth(1)?);
        let [start, end, offset] = [start, end, offset].map(|it| u64::from_str_radix(it, 16).ok());
        let base = start?.checked_sub(offset?)?;
        Some((base, offset?..end?.checked_sub(base)?))
    };
    let of_image = maps.lines().filter(|line| line.split_whitespace().nth(5) == Some("/memory"));
    let pieces: Vec<_> = of_image.filter_map(piece).collect();
    let gap = |[(base, before), (next_base, after)]: &[(u64, Range<u64>); 2]| {
        (base == next_base && before.end < after.start)
            .then_some(Gap { offsets: before.end..after.start, base: *base })
    };
    pieces.array_windows().filter_map(gap).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_lies_within_one_mapping_is_a_gap() {
        let maps = "\
            7000000000-7000400000 rw-p 00000000 07:00 12 /memory\n\
            7000400000-7000a00000 rw-p 00000000 00:00 0\n\
            7000a00000-7000c00000 rw-p 00a00000 07:00 12 /memory\n\
            7000c00000-7100000000 rw-p 00000000 00:00 0\n\
            7100000000-7100200000 rw-p c0000000 07:00 12 /memory\n\
            7100400000-7100600000 rw-p c0400000 07:00 13 /snapshots/memory\n";
        assert_eq!(gaps(maps), [Gap { offsets: 0x40_0000..0xa0_0000, base: 0x70_0000_0000 }]);
    }

    #[test]
    fn an_emptied_block_joins_the_diff_and_is_then_forgotten() {
        let mut used = UsedBlocks([BLOCK, 2 * BLOCK].into());
        let written = vec![0..PAGE, BLOCK + PAGE..BLOCK + 2 * PAGE, 5 * BLOCK - PAGE..6 * BLOCK];
        let ranges = used.advance(&[BLOCK], written);
        assert_eq!(ranges, [0..PAGE, BLOCK..2 * BLOCK, 5 * BLOCK - PAGE..6 * BLOCK]);
        assert_eq!(used.0, [0, 2 * BLOCK, 4 * BLOCK, 5 * BLOCK].into());
    }
}
