//! The layer file: a header, records of packed pages, and an index that says where each page is.
//!
//! A layer's name stands for a whole image, not for one file's contents: collection may replace the
//! file with another that gives the same image on top of an earlier parent.

mod duplicates;
mod format1;
mod header;
mod index;
mod reader;
mod writer;

use xxhash_rust::xxh3::xxh3_64_with_seed;

pub(crate) use self::duplicates::Duplicates;
pub(crate) use self::header::Summary;
pub(crate) use self::index::{Place, Run};
pub use self::reader::Source;
pub(crate) use self::reader::{Layer, Unpacked};
pub(crate) use self::writer::Writer;

/// A record is read and unpacked whole, so it is small. LZ4 gains little from a larger one.
const RECORD_PAGES: u32 = 4;
const CHECKSUM_BYTES: usize = 8;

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

/// For a memory layer, the disk layer of the same checkpoint.
pub fn disk_beside(layer: &str) -> Option<String> {
    layer.strip_suffix(".memory").map(|checkpoint| Image::Disk.layer_of(checkpoint))
}

/// Seeded by the layer's name and the offset, so that misplaced but intact bytes are caught too.
fn checksum(name: &str, offset: u64, bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    xxh3_64_with_seed(bytes, xxh3_64_with_seed(name.as_bytes(), offset)).to_le_bytes()
}

fn number_at<const N: usize>(bytes: &[u8], offset: usize) -> u64 {
    let mut number = [0; 8];
    number[..N].copy_from_slice(&bytes[offset..offset + N]);
    u64::from_le_bytes(number)
}
