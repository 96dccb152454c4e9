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
pub(crate) const BATCH_PAGES: usize = 256;
const BATCH_BYTES: u64 = (BATCH_PAGES * PAGE) as u64;

pub trait ReadPages {
    /// `buffer` holds whole pages. Those beyond the end of the image are zero.
    fn read_pages(&self, first: u32, buffer: &mut [u8]) -> Result<()>;
}

impl ReadPages for File {
    fn read_pages(&self, first: u32, buffer: &mut [u8]) -> Result<()> {
        read_or_zero(self, buffer, u64::from(first) * PAGE as u64).step("read an image")
    }
}

/// Some pages of an image, each at its own offset in `file`.
#[derive(Debug)]
pub struct Pages {
    pub file: File,
    /// In bytes: aligned to pages, not overlapping, and ascending until [`Pages::put_first`].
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

    /// Reorders the ranges so that these pages, which are ascending, are stored first and together.
    pub fn put_first(&mut self, pages: &[(u32, u32)]) {
        let offset = |page: u32| u64::from(page) * PAGE as u64;
        let (mut first, mut rest) = (Vec::new(), Vec::new());
        for mut range in std::mem::take(&mut self.ranges) {
            let before = pages.partition_point(|(_, end)| offset(*end) <= range.start);
            for (start, end) in pages[before..].iter().take_while(|it| offset(it.0) < range.end) {
                let start = offset(*start).clamp(range.start, range.end);
                let end = offset(*end).clamp(start, range.end);
                rest.push(range.start..start);
                first.push(start..end);
                range.start = end;
            }
            rest.push(range);
        }
        self.ranges = first.into_iter().chain(rest).filter(|range| !range.is_empty()).collect();
    }

    /// Calls `visit` with each page's number and bytes, but for those that `old` has already.
    pub(crate) fn visit_changed(
        &self,
        old: Option<&dyn ReadPages>,
        mut visit: impl FnMut(u32, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut new_bytes, mut old_bytes) =
            (vec![0; BATCH_BYTES as usize], vec![0; BATCH_BYTES as usize]);
        for range in &self.ranges {
            for start in range.clone().step_by(BATCH_BYTES as usize) {
                let length = (range.end - start).min(BATCH_BYTES) as usize;
                let first = (start / PAGE as u64) as u32;
                self.file.read_pages(first, &mut new_bytes[..length])?;
                if let Some(old) = old {
                    old.read_pages(first, &mut old_bytes[..length])?;
                }
                let pairs =
                    new_bytes[..length].chunks_exact(PAGE).zip(old_bytes.chunks_exact(PAGE));
                for ((new_page, old_page), number) in pairs.zip(first..) {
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
