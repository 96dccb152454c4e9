//! Files as sequences of pages.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::PAGE;
use crate::extents::{self, add_range};
use crate::{Result, Step};

pub(crate) const ZERO_PAGE: [u8; PAGE] = [0; PAGE];
const BATCH_BYTES: u64 = 1 << 20;

/// Some pages of an image, each at its own offset in `file`.
#[derive(Debug)]
pub struct Pages {
    pub file: File,
    /// In bytes: aligned to pages, ascending, and not overlapping.
    pub ranges: Vec<Range<u64>>,
    pub image_bytes: u64,
}

impl Pages {
    /// The pages of a sparse file that are not holes.
    pub fn in_sparse(file: File, image_bytes: u64) -> Result<Self> {
        Ok(Self {
            ranges: data_ranges(&file, image_bytes).step("find a file's data")?,
            file,
            image_bytes,
        })
    }

    /// Calls `visit` with each page's number and bytes, but for those that `old` has already.
    pub(crate) fn visit_changed(
        &self,
        old: Option<&File>,
        mut visit: impl FnMut(u32, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut new_bytes, mut old_bytes) =
            (vec![0; BATCH_BYTES as usize], vec![0; BATCH_BYTES as usize]);
        for range in &self.ranges {
            for start in range.clone().step_by(BATCH_BYTES as usize) {
                let length = (range.end - start).min(BATCH_BYTES) as usize;
                read_or_zero(&self.file, &mut new_bytes[..length], start)
                    .step("read changed pages")?;
                if let Some(old) = old {
                    read_or_zero(old, &mut old_bytes[..length], start)
                        .step("read the previous image")?;
                }
                let pairs =
                    new_bytes[..length].chunks_exact(PAGE).zip(old_bytes.chunks_exact(PAGE));
                for ((new_page, old_page), number) in pairs.zip((start / PAGE as u64) as u32..) {
                    if old.is_none() || new_page != old_page {
                        visit(number, new_page)?;
                    }
                }
            }
        }
        Ok(())
    }
}

/// A disk that has grown is longer than its previous image, which counts as zero there.
fn read_or_zero(file: &File, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
    loop {
        match file.read_at(buffer, offset)? {
            0 => break buffer.fill(0),
            read => (buffer, offset) = (&mut buffer[read..], offset + read as u64),
        }
        if buffer.is_empty() {
            break;
        }
    }
    Ok(())
}

/// The parts of `file` below `end` that are not holes, widened to whole pages.
pub fn data_ranges(file: &File, end: u64) -> io::Result<Vec<Range<u64>>> {
    // Before Linux 6.9, `SEEK_DATA` on XFS skips data in a clone that has been written to. So it is
    // used only where there are no extent maps, as on tmpfs.
    match extents::data(file, end) {
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => seek_data(file, end),
        mapped => mapped,
    }
}

fn seek_data(file: &File, end: u64) -> io::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    let mut offset = 0;
    while offset < end {
        let start = match seek(file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => break,
            found => found?,
        };
        offset = seek(file, SeekFrom::Hole(start))?;
        add_range(&mut ranges, start..offset.min(end));
    }
    Ok(ranges)
}

/// Copies ranges to the same offsets in another file, sharing blocks where the file system can.
pub(crate) fn copy_ranges(from: &File, to: &File, ranges: &[Range<u64>]) -> io::Result<()> {
    for range in ranges {
        let (mut source, mut target) = (range.start, range.start);
        while source < range.end {
            let length = (range.end - source) as usize;
            if rustix::fs::copy_file_range(from, Some(&mut source), to, Some(&mut target), length)?
                == 0
            {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }
    Ok(())
}

/// Fills the empty file `to`, by reflink or else by a sparse copy.
pub(crate) fn clone_file(from: &File, to: &File) -> io::Result<()> {
    match rustix::fs::ioctl_ficlone(to, from) {
        Err(Errno::OPNOTSUPP | Errno::XDEV | Errno::INVAL | Errno::NOTTY) => {
            let length = from.metadata()?.len();
            to.set_len(length)?;
            copy_ranges(from, to, &data_ranges(from, length)?)
        }
        cloned => Ok(cloned?),
    }
}

/// A set of page numbers.
#[derive(Default)]
pub(crate) struct PageSet(Vec<u64>);

impl PageSet {
    /// Returns false if the page was in the set already.
    pub(crate) fn insert(&mut self, page: u32) -> bool {
        let (word, bit) = (page as usize / 64, 1 << (page % 64));
        if word >= self.0.len() {
            self.0.resize(word + 1, 0);
        }
        let new = self.0[word] & bit == 0;
        self.0[word] |= bit;
        new
    }
}
