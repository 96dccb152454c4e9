//! Reading one layer. Each byte is verified when it is read, and not before.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use super::header::{HEADER_BYTES, Summary};
use super::index::{LayerIndex, Run};
use super::{CHECKSUM_BYTES, RECORD_PAGES, checksum, format1};
use crate::{PAGE, Result, Step, damaged};

/// The bytes of a layer: a file, or a download that fetches what is asked for first.
pub trait Source: Send + Sync {
    fn fill(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
}

impl Source for File {
    fn fill(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }
}

pub(crate) struct Layer {
    pub summary: Summary,
    pub path: PathBuf,
    name: String,
    source: Arc<dyn Source>,
    index: OnceLock<LayerIndex>,
}

/// The record that was last unpacked, since the next page that is wanted is often in it.
#[derive(Default)]
pub(crate) struct Unpacked {
    /// The address of its layer, and its number.
    record: Option<(usize, usize)>,
    packed: Vec<u8>,
    pages: Vec<u8>,
}

impl Layer {
    pub(crate) fn open(directory: &Path, name: &str) -> Result<Self> {
        let path = directory.join(name);
        match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(damaged(&path, "it is missing"))
            }
            opened => Self::of(Arc::new(opened.step("open a layer")?), directory, name),
        }
    }

    /// Reads only the header.
    pub(crate) fn of(source: Arc<dyn Source>, directory: &Path, name: &str) -> Result<Self> {
        let (path, summary, index) = (directory.join(name), Summary::default(), OnceLock::new());
        let layer = Self { summary, path, name: name.into(), source, index };
        let mut header = [0; HEADER_BYTES];
        layer.read(&mut header, 0)?;
        let summary = Summary::decode(name, &header)
            .ok_or_else(|| damaged(&layer.path, "its header fails its checksum"))?;
        Ok(Self { summary, ..layer })
    }

    /// The runs that overlap `pages`, in order.
    pub(crate) fn runs_in(&self, pages: &Range<u32>) -> Result<&[Run]> {
        let runs = &self.index()?.runs;
        let runs = &runs[runs.partition_point(|run| run.pages.end <= pages.start)..];
        Ok(&runs[..runs.partition_point(|run| run.pages.start < pages.end)])
    }

    /// Fills `buffer` with stored pages, from the one at `first`.
    pub(crate) fn read_stored(
        &self,
        first: u32,
        mut buffer: &mut [u8],
        last: &mut Unpacked,
    ) -> Result<()> {
        let per_record = self.record_pages();
        let (mut record, mut skipped) = (first as usize / per_record, first as usize % per_record);
        while !buffer.is_empty() {
            let wanted = buffer.len().min((per_record - skipped) * PAGE);
            let pages = self.unpack(record, last)?.get(skipped * PAGE..skipped * PAGE + wanted);
            let (now, later) = buffer.split_at_mut(wanted);
            now.copy_from_slice(pages.ok_or_else(|| damaged(&self.path, "a record is too short"))?);
            (buffer, record, skipped) = (later, record + 1, 0);
        }
        Ok(())
    }

    /// The hashes of the stored pages. See [`super::Duplicates`].
    pub(super) fn hashes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if let Some(sections) = self.summary.sections {
            self.read_verified(sections.hashes..self.summary.file_bytes, &mut bytes)?;
        }
        Ok(bytes)
    }

    /// Reads every byte.
    pub(crate) fn verify(&self) -> Result<()> {
        let last = &mut Unpacked::default();
        (0..self.index()?.record_ends.len()).try_for_each(|it| self.unpack(it, last).map(drop))?;
        self.hashes().map(drop)
    }

    fn record_pages(&self) -> usize {
        (if self.summary.is_format_1() { format1::RECORD_PAGES } else { RECORD_PAGES }) as usize
    }

    fn unpack<'a>(&self, record: usize, last: &'a mut Unpacked) -> Result<&'a [u8]> {
        let key = (std::ptr::from_ref(self).addr(), record);
        if last.record.take() != Some(key) {
            let bytes = self.index()?.record(record);
            let bytes = bytes.ok_or_else(|| damaged(&self.path, "a record is missing"))?;
            self.read_verified(bytes, &mut last.packed)?;
            let packed = match self.summary.is_format_1() {
                true => Some(format1::split(&last.packed).1),
                false => Some(&last.packed[..]).filter(|packed| packed.len() % PAGE != 0),
            };
            match packed {
                None => std::mem::swap(&mut last.packed, &mut last.pages),
                Some([]) => last.pages.clear(),
                Some(packed) => {
                    last.pages.resize(self.record_pages() * PAGE, 0);
                    let length = lz4_flex::block::decompress_into(packed, &mut last.pages)
                        .map_err(|_| damaged(&self.path, "a record does not unpack"))?;
                    last.pages.truncate(length);
                }
            }
        }
        last.record = Some(key);
        Ok(&last.pages)
    }

    fn index(&self) -> Result<&LayerIndex> {
        if let Some(index) = self.index.get() {
            return Ok(index);
        }
        let index = match self.summary.sections {
            Some(sections) => {
                let mut bytes = Vec::new();
                self.read_verified(sections.index..sections.hashes, &mut bytes)?;
                LayerIndex::decode(&bytes)
                    .ok_or_else(|| damaged(&self.path, "its index cannot be read"))?
            }
            None => self.scan_format_1()?,
        };
        Ok(self.index.get_or_init(|| index))
    }

    /// Verifies the whole file, since a damaged page number would hide a page.
    fn scan_format_1(&self) -> Result<LayerIndex> {
        let (mut index, mut record) = (LayerIndex::default(), Vec::new());
        let mut offset = HEADER_BYTES as u64;
        while offset < self.summary.file_bytes {
            let mut prefix = [0; format1::PREFIX_BYTES];
            self.read(&mut prefix, offset)?;
            let bytes = format1::record_bytes(&prefix)
                .ok_or_else(|| damaged(&self.path, "a record has an impossible length"))?;
            self.read_verified(offset..offset + bytes, &mut record)?;
            offset = format1::add_to_index(&mut index, &record);
        }
        index.sort();
        Ok(index)
    }

    /// Reads bytes that end in their checksum, and leaves that off.
    fn read_verified(&self, range: Range<u64>, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.resize((range.end - range.start) as usize, 0);
        self.read(bytes, range.start)?;
        match bytes.split_last_chunk::<CHECKSUM_BYTES>() {
            Some((body, sum)) if *sum == checksum(&self.name, range.start, body) => {
                bytes.truncate(body.len());
                Ok(())
            }
            _ => Err(damaged(&self.path, "a part of it fails its checksum")),
        }
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        match self.source.fill(buffer, offset) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                Err(damaged(&self.path, "it is cut short"))
            }
            read => read.step("read a layer"),
        }
    }
}
