//! The layer file: a header, then records that each hold some pages' numbers and their bytes.
//!
//! A layer's name stands for a whole image, not for one file's contents: collection may replace the
//! file with another that gives the same image on top of an earlier parent.

use std::fs::File;
use std::io::{BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::pages::{PageSet, ZERO_PAGE};
use crate::{PAGE, Result, Step, damaged};

const MAGIC: &[u8; 8] = b"WRNLAYR1";
const HEADER_BYTES: usize = 128;
const PARENT_FIELD: std::ops::Range<usize> = 40..HEADER_BYTES;
/// Enough for LZ4's 64 KiB window to pay, and small enough to stay in the CPU's cache.
const RECORD_PAGES: usize = 64;
/// A record of zero pages holds only their numbers.
const ZERO_RECORD_PAGES: usize = 16_384;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Image {
    Disk,
    Memory,
}

impl Image {
    pub fn layer_of(self, checkpoint: &str) -> String {
        match self {
            Self::Disk => format!("{checkpoint}.disk"),
            Self::Memory => format!("{checkpoint}.memory"),
        }
    }
}

/// The checkpoint that a layer or a manifest was made for.
pub fn checkpoint_of(layer: &str) -> &str {
    layer.split('.').next().unwrap_or(layer)
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Summary {
    pub parent: Option<String>,
    pub image_bytes: u64,
    pub pages: u64,
    pub file_bytes: u64,
}

/// Seeded by the layer's name and the offset, so that misplaced but intact bytes are caught too.
fn checksum(name: &str, offset: u64, bytes: &[u8]) -> [u8; 8] {
    xxh3_64_with_seed(bytes, xxh3_64_with_seed(name.as_bytes(), offset)).to_le_bytes()
}

fn number_at<const N: usize>(bytes: &[u8], offset: usize) -> u64 {
    let mut number = [0; 8];
    number[..N].copy_from_slice(&bytes[offset..offset + N]);
    u64::from_le_bytes(number)
}

pub(crate) struct Writer {
    name: String,
    summary: Summary,
    file: BufWriter<NamedTempFile>,
    numbers: Vec<u32>,
    bytes: Vec<u8>,
    zero_numbers: Vec<u32>,
}

impl Writer {
    pub(crate) fn create(
        directory: &Path,
        name: &str,
        parent: Option<String>,
        image_bytes: u64,
    ) -> Result<Self> {
        let mut file = BufWriter::new(crate::temporary_in(directory).step("create a layer")?);
        file.write_all(&[0; HEADER_BYTES]).step("write a layer")?;
        let summary = Summary { parent, image_bytes, pages: 0, file_bytes: HEADER_BYTES as u64 };
        Ok(Self {
            name: name.into(),
            summary,
            file,
            numbers: Vec::new(),
            bytes: Vec::new(),
            zero_numbers: Vec::new(),
        })
    }

    /// Each page may be given once, in any order.
    pub(crate) fn add(&mut self, number: u32, page: &[u8]) -> Result<()> {
        if page != ZERO_PAGE {
            self.numbers.push(number);
            self.bytes.extend_from_slice(page);
        } else if self.summary.parent.is_some() {
            self.zero_numbers.push(number);
        }
        if self.numbers.len() == RECORD_PAGES || self.zero_numbers.len() == ZERO_RECORD_PAGES {
            self.write_pending()?;
        }
        Ok(())
    }

    /// Syncs the file, which is still under a temporary name.
    pub(crate) fn finish(mut self) -> Result<(NamedTempFile, Summary)> {
        self.write_pending()?;
        let Summary { parent, image_bytes, pages, file_bytes } = &self.summary;
        let mut fields =
            [image_bytes, pages, file_bytes].map(|number| number.to_le_bytes()).concat();
        fields.extend(parent.iter().flat_map(|name| name.bytes()));
        fields.resize(HEADER_BYTES - 16, 0);
        let header = [MAGIC, &checksum(&self.name, 0, &fields), fields.as_slice()].concat();

        let file =
            self.file.into_inner().map_err(|error| error.into_error()).step("write a layer")?;
        file.as_file().write_all_at(&header, 0).step("write a layer")?;
        file.as_file().sync_all().step("sync a layer")?;
        Ok((file, self.summary))
    }

    fn write_pending(&mut self) -> Result<()> {
        let (numbers, zero_numbers) =
            (std::mem::take(&mut self.numbers), std::mem::take(&mut self.zero_numbers));
        self.write_record(&numbers, &lz4_flex::block::compress(&self.bytes))?;
        self.bytes.clear();
        self.write_record(&zero_numbers, &[])
    }

    fn write_record(&mut self, numbers: &[u32], packed: &[u8]) -> Result<()> {
        if numbers.is_empty() {
            return Ok(());
        }
        let counts = [numbers.len() as u32, packed.len() as u32];
        let mut record: Vec<u8> =
            counts.iter().chain(numbers).flat_map(|number| number.to_le_bytes()).collect();
        record.extend_from_slice(packed);
        record.extend(checksum(&self.name, self.summary.file_bytes, &record));
        self.summary.pages += numbers.len() as u64;
        self.summary.file_bytes += record.len() as u64;
        self.file.write_all(&record).step("write a layer")
    }
}

pub(crate) struct Reader {
    pub summary: Summary,
    name: String,
    path: PathBuf,
    file: File,
}

impl Reader {
    pub(crate) fn open(directory: &Path, name: &str) -> Result<Self> {
        let path = directory.join(name);
        let mut file = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(damaged(&path, "it is missing"));
            }
            opened => opened.step("open a layer")?,
        };
        let mut header = [0; HEADER_BYTES];
        read(&mut file, &mut header, &path)?;
        if !header.starts_with(MAGIC) || header[8..16] != checksum(name, 0, &header[16..]) {
            return Err(damaged(&path, "its header fails its checksum"));
        }
        let parent =
            String::from_utf8_lossy(&header[PARENT_FIELD]).trim_end_matches('\0').to_owned();
        let summary = Summary {
            parent: Some(parent).filter(|name| !name.is_empty()),
            image_bytes: number_at::<8>(&header, 16),
            pages: number_at::<8>(&header, 24),
            file_bytes: number_at::<8>(&header, 32),
        };
        Ok(Self { summary, name: name.into(), path, file })
    }

    /// Verifies every record, and calls `visit` with the first page's number and the bytes of each
    /// run of pages that is not yet in `seen`. Reading layers from newest to oldest with one
    /// `seen` gives each page of the image once.
    pub(crate) fn visit(
        self,
        seen: &mut PageSet,
        mut visit: impl FnMut(u32, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let Self { summary, name, path, file } = self;
        let mut file = BufReader::new(file);
        let (mut record, mut pages) = (Vec::new(), vec![0; RECORD_PAGES * PAGE]);
        let mut offset = HEADER_BYTES as u64;
        while offset < summary.file_bytes {
            record.resize(8, 0);
            read(&mut file, &mut record, &path)?;
            let (count, packed_bytes) =
                (number_at::<4>(&record, 0) as usize, number_at::<4>(&record, 4) as usize);
            if count > ZERO_RECORD_PAGES || packed_bytes > 2 * pages.len() {
                return Err(damaged(&path, "a record has an impossible length"));
            }
            record.resize(8 + 4 * count + packed_bytes + 8, 0);
            read(&mut file, &mut record[8..], &path)?;
            let (body, sum) = record.split_at(record.len() - 8);
            if sum != checksum(&name, offset, body) {
                return Err(damaged(&path, "a record fails its checksum"));
            }
            offset += record.len() as u64;

            let (numbers, packed) = body[8..].split_at(4 * count);
            let numbers = numbers.chunks_exact(4).map(|bytes| number_at::<4>(bytes, 0) as u32);
            let wanted: Vec<(usize, u32)> =
                numbers.enumerate().filter(|(_, number)| seen.insert(*number)).collect();
            if packed.is_empty() {
                wanted.iter().try_for_each(|(_, number)| visit(*number, &ZERO_PAGE))?;
            } else if !wanted.is_empty() {
                if lz4_flex::block::decompress_into(packed, &mut pages).ok() != Some(count * PAGE) {
                    return Err(damaged(&path, "a record does not unpack"));
                }
                for run in wanted.chunk_by(|a, b| b.0 == a.0 + 1 && b.1.checked_sub(a.1) == Some(1))
                {
                    visit(run[0].1, &pages[run[0].0 * PAGE..][..run.len() * PAGE])?;
                }
            }
        }
        Ok(())
    }
}

fn read(file: &mut impl Read, buffer: &mut [u8], path: &Path) -> Result<()> {
    match file.read_exact(buffer) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            Err(damaged(path, "it is cut short"))
        }
        read => read.step("read a layer"),
    }
}
