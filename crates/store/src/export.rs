//! The export file: one checkpoint, whole, for another installation. `docs/storage.md` gives the
//! format.
//!
//! It holds plain pages and no layers, so an import, which is hostile input, is checked by little
//! code and then stored like any capture.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;

use lz4_flex::frame::{BlockSize, FrameDecoder, FrameEncoder, FrameInfo};
use ring::digest::{Context, SHA256, SHA256_OUTPUT_LEN};
use serde::{Deserialize, Serialize};

use crate::extents::add_range;
use crate::pages::BATCH_PAGES;
use crate::{Checkpoint, Error, Image, Manifest, PAGE, Pages, Result, Step, Store};

const MAGIC: &[u8; 8] = b"WRNXPRT1";
const MAX_HEADER_BYTES: usize = 8 << 20;
const MAX_DEVICE_STATE_BYTES: usize = 1 << 20;
const MAX_MODULES_BYTES: u64 = 1 << 30;
const MIB: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct ExportHeader {
    pub manifest: Manifest,
    /// What control knows of the checkpoint.
    pub details: serde_json::Value,
}

/// Passes bytes through, and hashes them.
struct Hashed<T>(T, Context);

impl<T: Write> Hashed<T> {
    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.1.update(bytes);
        self.0.write_all(bytes).step("write the export")
    }

    fn put_sized(&mut self, bytes: &[u8]) -> Result<()> {
        self.put(&(bytes.len() as u32).to_le_bytes()).and_then(|()| self.put(bytes))
    }

    fn put_image(&mut self, checkpoint: &Checkpoint, image: Image) -> Result<()> {
        let reader = checkpoint.image(image)?;
        let mut pieces = reader.locate_all(usize::MAX)?.pieces;
        pieces.sort_by_key(|piece| piece.run.pages.start);
        self.put(&reader.bytes().to_le_bytes())?;
        reader.visit(&pieces, |first, bytes| {
            self.put(&first.to_le_bytes()).and_then(|()| self.put_sized(bytes))
        })?;
        self.put(&[0; 8])
    }
}

impl Checkpoint {
    /// `modules` is the checkpoint that its manifest names. Without it, the memory is left out.
    pub fn export(
        &self,
        modules: Option<&Checkpoint>,
        details: serde_json::Value,
        mut out: impl Write,
    ) -> Result<()> {
        let (mut manifest, mut device_state) = self.read()?;
        if modules.is_none() {
            manifest = Manifest { size: manifest.size, ..Manifest::default() };
            device_state.clear();
        }
        let header = serde_json::to_vec(&ExportHeader { manifest, details });
        out.write_all(MAGIC).step("write the export")?;
        let frame = FrameInfo::new().block_size(BlockSize::Max256KB);
        let mut out = Hashed(FrameEncoder::with_frame_info(frame, out), Context::new(&SHA256));
        out.put_sized(&header.step("encode a manifest")?)?;
        out.put_sized(&device_state)?;
        out.put_image(self, Image::Disk)?;
        if let Some(modules) = modules {
            out.put_image(self, Image::Memory)?;
            out.put_image(modules, Image::Disk)?;
        }
        let Hashed(mut frame, digest) = out;
        frame.write_all(digest.finish().as_ref()).step("write the export")?;
        frame.finish().step("write the export")?.flush().step("write the export")
    }
}

/// An export file whose header has been read. Nothing in it is verified until [`Import::finish`].
pub struct Import<R: Read> {
    pub header: ExportHeader,
    device_state: Vec<u8>,
    input: Hashed<FrameDecoder<R>>,
}

/// The verified contents of an export file, in temporary files.
pub struct Imported {
    pub header: ExportHeader,
    pub disk: Pages,
    pub memory: Option<ImportedMemory>,
}

pub struct ImportedMemory {
    pub pages: Pages,
    pub device_state: Vec<u8>,
    pub modules: Pages,
    /// The SHA-256 of the modules' image, in hex.
    pub modules_digest: String,
}

/// A failure of the upload carries its own API error. Any other is the file's fault.
fn unreadable(cause: io::Error) -> Error {
    match cause.get_ref() {
        Some(inner) if inner.is::<warren_model::Error>() => {
            Error::Io { step: "read the file", cause }
        }
        _ if cause.kind() == ErrorKind::UnexpectedEof => Error::BadExport("it is cut short"),
        _ => Error::BadExport("it is damaged"),
    }
}

fn require(holds: bool, otherwise: &'static str) -> Result<()> {
    holds.then_some(()).ok_or(Error::BadExport(otherwise))
}

impl<T: Read> Hashed<T> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes).map_err(unreadable)?;
        self.1.update(&bytes);
        Ok(bytes)
    }

    fn take_sized(&mut self, limit: usize) -> Result<Vec<u8>> {
        let length = u32::from_le_bytes(self.take()?) as usize;
        require(length <= limit, "a part of it is too long")?;
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).map_err(unreadable)?;
        self.1.update(&bytes);
        Ok(bytes)
    }

    /// Calls `keep` with each offset and its bytes, and returns the image's size.
    fn take_image(
        &mut self,
        fits: impl Fn(u64) -> bool,
        mut keep: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<u64> {
        let (image_bytes, mut end) = (u64::from_le_bytes(self.take()?), 0);
        require(
            image_bytes.is_multiple_of(MIB) && fits(image_bytes),
            "an image has the wrong size",
        )?;
        loop {
            let offset = u64::from(u32::from_le_bytes(self.take()?)) * PAGE as u64;
            let bytes = self.take_sized(BATCH_PAGES * PAGE)?;
            if bytes.is_empty() {
                return Ok(image_bytes);
            }
            let is_in_order = offset >= end && bytes.len().is_multiple_of(PAGE);
            end = offset + bytes.len() as u64;
            require(is_in_order && end <= image_bytes, "its pages are out of place")?;
            keep(offset, &bytes)?;
        }
    }
}

impl<R: Read> Import<R> {
    pub fn begin(mut input: R) -> Result<Self> {
        let mut magic = Vec::new();
        (&mut input).take(MAGIC.len() as u64).read_to_end(&mut magic).map_err(unreadable)?;
        require(magic.starts_with(&MAGIC[..7]), "it was not made by `warren export`")?;
        require(magic == MAGIC, "it is of a later format; upgrade Warren")?;
        let mut input = Hashed(FrameDecoder::new(input), Context::new(&SHA256));
        let header = serde_json::from_slice(&input.take_sized(MAX_HEADER_BYTES)?)
            .map_err(|_| Error::BadExport("its header cannot be read"))?;
        Ok(Self { header, device_state: input.take_sized(MAX_DEVICE_STATE_BYTES)?, input })
    }

    /// Reads the rest. Check the manifest's size first, since that is what bounds the images.
    /// `admit_disk` is called with the bytes that the disk holds so far.
    pub fn finish(
        mut self,
        store: &Store,
        keeps_memory: bool,
        admit_disk: impl Fn(u64) -> Result<()>,
    ) -> Result<Imported> {
        let size = self.header.manifest.size;
        let (mut disk, mut disk_bytes) = (Staged::new(store)?, 0);
        let fits = |bytes| (1..=u64::from(size.disk_mib) * MIB).contains(&bytes);
        disk.pages.image_bytes = self.input.take_image(fits, |offset, bytes| {
            disk_bytes += bytes.len() as u64;
            admit_disk(disk_bytes).and_then(|()| disk.write(offset, bytes))
        })?;

        let mut memory = None;
        if self.header.manifest.machine.is_some() {
            let (mut pages, mut modules) = (Staged::new(store)?, Staged::new(store)?);
            let mut digest = Context::new(&SHA256);
            let fits = |bytes| bytes == u64::from(size.memory_mib) * MIB;
            pages.pages.image_bytes = self.input.take_image(fits, |offset, bytes| {
                if keeps_memory { pages.write(offset, bytes) } else { Ok(()) }
            })?;
            let fits = |bytes| (1..=MAX_MODULES_BYTES).contains(&bytes);
            modules.pages.image_bytes = self.input.take_image(fits, |offset, bytes| {
                for (page, offset) in bytes.chunks(PAGE).zip((offset..).step_by(PAGE)) {
                    digest.update(&offset.to_le_bytes());
                    digest.update(page);
                }
                if keeps_memory { modules.write(offset, bytes) } else { Ok(()) }
            })?;
            digest.update(&modules.pages.image_bytes.to_le_bytes());
            memory = keeps_memory.then(|| ImportedMemory {
                pages: pages.pages,
                device_state: self.device_state,
                modules: modules.pages,
                modules_digest: hex::encode(digest.finish()),
            });
        }

        let expected = self.input.1.clone().finish();
        let found = self.input.take::<SHA256_OUTPUT_LEN>()?;
        require(found == expected.as_ref(), "it fails its checksum")?;
        // The first read ends the frame, and the second would begin another.
        for _ in 0..2 {
            require(self.input.0.read(&mut [0]).map_err(unreadable)? == 0, "more follows its end")?;
        }
        Ok(Imported { header: self.header, disk: disk.pages, memory })
    }
}

/// An image that is being written to a temporary file.
struct Staged<'a> {
    pages: Pages,
    make_room: Box<dyn FnMut(usize) -> Result<()> + 'a>,
}

impl<'a> Staged<'a> {
    fn new(store: &'a Store) -> Result<Self> {
        let file: File = tempfile::tempfile_in(&store.layers).step("create an image")?;
        let pages = Pages { file, ranges: Vec::new(), image_bytes: 0 };
        Ok(Self { pages, make_room: Box::new(store.room_maker()) })
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        (self.make_room)(bytes.len())?;
        add_range(&mut self.pages.ranges, offset..offset + bytes.len() as u64);
        self.pages.file.write_all_at(bytes, offset).step("write an image")
    }
}
