//! Where two files that began as clones have come to differ, told from their extent maps alone.
//!
//! A block that two files share is copied before either writes to it. So wherever both map the
//! same offset to the same place on the device, they hold the same bytes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use crate::PAGE;

const FS_IOC_FIEMAP: libc::c_ulong = 0xC020_660B;
const FLAG_SYNC: u32 = 0x1;
const EXTENT_LAST: u32 = 0x1;
/// Allocated but never written, so it reads as zeros.
const EXTENT_UNWRITTEN: u32 = 0x800;
/// Any flag but "last", "merged" and "shared" means that the address cannot be relied on.
const EXTENT_PLAIN: u32 = EXTENT_LAST | 0x1000 | 0x2000;
const BATCH: usize = 512;

#[derive(Clone, Debug)]
struct Extent {
    range: Range<u64>,
    /// The address on the device minus the offset in the file.
    shift: Option<u64>,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct RawExtent {
    logical: u64,
    physical: u64,
    length: u64,
    reserved64: [u64; 2],
    flags: u32,
    reserved: [u32; 3],
}

#[repr(C)]
struct RawMap {
    start: u64,
    length: u64,
    flags: u32,
    mapped: u32,
    capacity: u32,
    reserved: u32,
    extents: [RawExtent; BATCH],
}

/// Writes out both files' dirty pages first.
pub(crate) fn differences(a: &File, b: &File, end: u64) -> io::Result<Vec<Range<u64>>> {
    Ok(compare(&map(a, FLAG_SYNC)?, &map(b, FLAG_SYNC)?, end))
}

/// Returns the bytes that were added or overwritten in `new`, and those that only `old` holds. It
/// does not wait for writeback, so it may miss the last few seconds' overwrites.
pub(crate) fn growth(new: &File, old: &File, end: u64) -> io::Result<(u64, u64)> {
    let (new, old) = (map(new, 0)?, map(old, 0)?);
    let bytes = |ranges: Vec<Range<u64>>| ranges.iter().map(|it| it.end - it.start).sum::<u64>();
    let alike = |extents: &[Extent]| -> Vec<_> {
        extents.iter().map(|it| Extent { range: it.range.clone(), shift: Some(0) }).collect()
    };
    let in_one_only = bytes(compare(&alike(&new), &alike(&old), end));
    let (in_new, in_old) = (bytes(compare(&new, &[], end)), bytes(compare(&old, &[], end)));
    let in_old_only = (in_one_only + in_old).saturating_sub(in_new) / 2;
    Ok((bytes(compare(&new, &old, end)).saturating_sub(in_old_only), in_old_only))
}

/// The ranges of the file that hold data. Writes out its dirty pages first.
pub(crate) fn data(file: &File, end: u64) -> io::Result<Vec<Range<u64>>> {
    // Blocks may be allocated beyond the end of the file.
    Ok(compare(&map(file, FLAG_SYNC)?, &[], end.min(file.metadata()?.len())))
}

#[allow(unsafe_code)]
fn map(file: &File, flags: u32) -> io::Result<Vec<Extent>> {
    let mut extents = Vec::new();
    let mut start = 0;
    loop {
        let mut raw = RawMap {
            start,
            length: u64::MAX - start,
            flags,
            mapped: 0,
            capacity: BATCH as u32,
            reserved: 0,
            extents: [RawExtent::default(); BATCH],
        };
        // SAFETY: `raw` has the layout of `struct fiemap` followed by `capacity` extents, and the
        // kernel writes no further than that.
        if unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP, &raw mut raw) } != 0 {
            return Err(io::Error::last_os_error());
        }
        let batch = &raw.extents[..raw.mapped as usize];
        extents.extend(batch.iter().filter(|extent| extent.flags & EXTENT_UNWRITTEN == 0).map(
            |extent| {
                Extent {
                    range: extent.logical..extent.logical + extent.length,
                    shift: (extent.flags & !EXTENT_PLAIN == 0)
                        .then_some(extent.physical.wrapping_sub(extent.logical)),
                }
            },
        ));
        match batch.last() {
            Some(last) if last.flags & EXTENT_LAST == 0 => start = last.logical + last.length,
            _ => return Ok(extents),
        }
    }
}

fn compare(mut a: &[Extent], mut b: &[Extent], end: u64) -> Vec<Range<u64>> {
    /// The extent at `offset`, if it is not a hole, and where that ends.
    fn at<'a>(extents: &mut &'a [Extent], offset: u64) -> (Option<&'a Extent>, u64) {
        *extents =
            &extents[extents.iter().take_while(|extent| extent.range.end <= offset).count()..];
        match extents.first() {
            Some(extent) if extent.range.start <= offset => (Some(extent), extent.range.end),
            next => (None, next.map_or(u64::MAX, |extent| extent.range.start)),
        }
    }
    let mut differences = Vec::new();
    let mut offset = 0;
    while offset < end {
        let ((in_a, a_until), (in_b, b_until)) = (at(&mut a, offset), at(&mut b, offset));
        let until = a_until.min(b_until).min(end);
        let same = match (in_a, in_b) {
            (Some(in_a), Some(in_b)) => in_a.shift.is_some() && in_a.shift == in_b.shift,
            (in_a, in_b) => in_a.is_none() && in_b.is_none(),
        };
        if !same {
            add_range(&mut differences, offset..until);
        }
        offset = until;
    }
    differences
}

/// Appends a range that starts no earlier than the last, widened to whole pages.
pub(crate) fn add_range(ranges: &mut Vec<Range<u64>>, range: Range<u64>) {
    if range.is_empty() {
        return;
    }
    let range = range.start - range.start % PAGE as u64..range.end.next_multiple_of(PAGE as u64);
    match ranges.last_mut() {
        Some(last) if last.end >= range.start => last.end = last.end.max(range.end),
        _ => ranges.push(range),
    }
}
