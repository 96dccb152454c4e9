//! Writing one layer.

use std::io::{BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use tempfile::NamedTempFile;

use super::duplicates::Duplicates;
use super::header::{HEADER_BYTES, Sections, Summary};
use super::index::{LayerIndex, Place};
use super::{CHECKSUM_BYTES, RECORD_PAGES, checksum, disk_beside};
use crate::pages::ZERO_PAGE;
use crate::{PAGE, Result, Step};

const BUFFER_BYTES: usize = 256 << 10;

pub(crate) struct Writer<'a> {
    name: String,
    summary: Summary,
    file: BufWriter<NamedTempFile>,
    index: LayerIndex,
    duplicates: Duplicates<'a>,
    stored_pages: u32,
    /// The pages of the record that is being filled.
    pending: Vec<u8>,
}

impl<'a> Writer<'a> {
    pub(crate) fn create(
        directory: &Path,
        name: &str,
        parent: Option<String>,
        image_bytes: u64,
        duplicates: Duplicates<'a>,
    ) -> Result<Self> {
        let file = crate::temporary_in(directory).step("create a layer")?;
        let mut file = BufWriter::with_capacity(BUFFER_BYTES, file);
        file.write_all(&[0; HEADER_BYTES]).step("write a layer")?;
        let file_bytes = HEADER_BYTES as u64;
        Ok(Self {
            name: name.into(),
            summary: Summary { parent, image_bytes, file_bytes, ..Summary::default() },
            file,
            index: LayerIndex::default(),
            duplicates,
            stored_pages: 0,
            pending: Vec::new(),
        })
    }

    /// Each page may be given once. They are stored in the order given.
    pub(crate) fn add(&mut self, number: u32, page: &[u8]) -> Result<()> {
        if page == ZERO_PAGE {
            self.add_zeros(number..number + 1);
            return Ok(());
        }
        let place = match self.duplicates.find(number, page, self.stored_pages)? {
            Some(place) => place,
            None => self.store(page)?,
        };
        if matches!(place, Place::OnDisk(_)) && self.summary.disk.is_none() {
            self.summary.disk = disk_beside(&self.name);
        }
        self.list(number..number + 1, place);
        Ok(())
    }

    pub(crate) fn add_zeros(&mut self, pages: Range<u32>) {
        if self.summary.parent.is_some() {
            self.list(pages, Place::Zero);
        }
    }

    /// Syncs the file, which is still under a temporary name.
    pub(crate) fn finish(mut self) -> Result<(NamedTempFile, Summary)> {
        self.write_record()?;
        self.index.sort();
        let index = self.write_verifiable(&self.index.encode())?;
        // Only a disk is searched later.
        let is_disk = disk_beside(&self.name).is_none();
        let hashes = if is_disk { self.duplicates.hashes() } else { Vec::new() };
        let sections = Sections { index, hashes: self.write_verifiable(&hashes)? };

        let file =
            self.file.into_inner().map_err(|error| error.into_error()).step("write a layer")?;
        let header = self.summary.encode(&self.name, sections);
        file.as_file().write_all_at(&header, 0).step("write a layer")?;
        file.as_file().sync_all().step("sync a layer")?;
        Ok((file, Summary { sections: Some(sections), ..self.summary }))
    }

    fn list(&mut self, pages: Range<u32>, place: Place) {
        self.summary.pages += pages.len() as u64;
        self.index.add(pages, place);
    }

    fn store(&mut self, page: &[u8]) -> Result<Place> {
        self.pending.extend_from_slice(page);
        self.stored_pages += 1;
        if self.stored_pages.is_multiple_of(RECORD_PAGES) {
            self.write_record()?;
        }
        Ok(Place::Stored(self.stored_pages - 1))
    }

    fn write_record(&mut self) -> Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        let mut pages = std::mem::take(&mut self.pending);
        let packed = lz4_flex::block::compress(&pages);
        // A length of whole pages is what marks a record as not packed.
        let gains = packed.len() < pages.len() && !packed.len().is_multiple_of(PAGE);
        self.write_verifiable(if gains { &packed } else { &pages })?;
        self.index.record_ends.push(self.summary.file_bytes);
        pages.clear();
        self.pending = pages;
        Ok(())
    }

    /// Appends the bytes and their checksum, and returns their offset.
    fn write_verifiable(&mut self, bytes: &[u8]) -> Result<u64> {
        let offset = self.summary.file_bytes;
        let sum = checksum(&self.name, offset, bytes);
        self.file
            .write_all(bytes)
            .and_then(|()| self.file.write_all(&sum))
            .step("write a layer")?;
        self.summary.file_bytes += (bytes.len() + CHECKSUM_BYTES) as u64;
        Ok(offset)
    }
}
