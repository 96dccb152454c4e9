//! Keeps memory that the guest has freed out of its checkpoints.
//!
//! The guest reports free blocks to the balloon, and Firecracker maps fresh, empty memory over
//! them. That does not make them dirty. A block that was written since the last snapshot is in the
//! diff, as zeros, but an older one is not, and the checkpoint would inherit its bytes. That is
//! harmless, since Linux assumes nothing of a free page, but they would be stored and loaded for
//! ever. So a block is added to the diff when it is first seen to be empty.
//!
//! Only what is certain to read as zeros is added. Missing a block merely costs room.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::Process;
use crate::working_set::{Mapping, PRESENT_OR_SWAPPED, mappings};

/// The smallest block that Linux's free page reporting covers.
const BLOCK: u64 = 2 << 20;
const PAGE: u64 = 4096;

/// The offsets of the blocks that a snapshot of this VM has recorded as zeros.
#[derive(Default)]
pub(super) struct EmptyBlocks(BTreeSet<u64>);

impl EmptyBlocks {
    /// The other blocks that are empty now. The guest must stay stopped until its snapshot is taken.
    pub(super) fn emptied(&self, process: &Process, image_bytes: u64) -> io::Result<Vec<u64>> {
        let proc = |name| format!("/proc/{}/{name}", process.pid());
        let page_map = File::open(proc("pagemap"))?;
        let (mut emptied, mut entries) = (Vec::new(), [0; (BLOCK / PAGE * 8) as usize]);
        for Mapping { offsets, base } in gaps(&fs::read_to_string(proc("maps"))?) {
            let blocks = offsets.start.div_ceil(BLOCK)..offsets.end.min(image_bytes) / BLOCK;
            for block in blocks.map(|block| block * BLOCK).filter(|it| !self.0.contains(it)) {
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
        for block in written.iter().flat_map(blocks_of) {
            self.0.remove(&block);
        }
        self.0.extend(emptied);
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

/// The parts of the image that Firecracker has mapped over: the gaps between pieces of one mapping.
/// A large guest's memory is in two mappings.
fn gaps(maps: &str) -> Vec<Mapping> {
    let gap = |[before, after]: &[Mapping; 2]| {
        let offsets = before.offsets.end..after.offsets.start;
        (before.base == after.base && !offsets.is_empty())
            .then_some(Mapping { offsets, base: before.base })
    };
    Vec::from_iter(mappings(maps)).array_windows().filter_map(gap).collect()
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
        assert_eq!(gaps(maps), [Mapping { offsets: 0x40_0000..0xa0_0000, base: 0x70_0000_0000 }]);
    }

    #[test]
    fn an_emptied_block_joins_the_diff_and_is_then_known_until_it_is_written() {
        let mut empty = EmptyBlocks([0, 2 * BLOCK, 4 * BLOCK].into());
        let written = vec![0..PAGE, BLOCK + PAGE..BLOCK + 2 * PAGE, 5 * BLOCK - PAGE..6 * BLOCK];
        let ranges = empty.advance(&[BLOCK], written);
        assert_eq!(ranges, [0..PAGE, BLOCK..2 * BLOCK, 5 * BLOCK - PAGE..6 * BLOCK]);
        assert_eq!(empty.0, [BLOCK, 2 * BLOCK].into());
    }
}
