//! Format 1, which Warren 0.1 wrote. It has no index: each record lists its own pages' numbers.
//!
//! The collector rewrites such layers. They are read here until it has, and whenever one comes from
//! a backup or the object store.

use super::header::HEADER_BYTES;
use super::index::{LayerIndex, Place};
use super::{CHECKSUM_BYTES, number_at};
use crate::PAGE;

pub(super) const RECORD_PAGES: u32 = 64;
/// A record of zero pages holds only their numbers.
const ZERO_RECORD_PAGES: u64 = 16_384;
/// A record begins with its count of pages and its packed size.
pub(super) const PREFIX_BYTES: usize = 8;

/// The size of the record that begins with `prefix`. `None` if no record can have it.
pub(super) fn record_bytes(prefix: &[u8; PREFIX_BYTES]) -> Option<u64> {
    let (count, packed) = (number_at::<4>(prefix, 0), number_at::<4>(prefix, 4));
    (count <= ZERO_RECORD_PAGES && packed <= 2 * u64::from(RECORD_PAGES) * PAGE as u64)
        .then_some((PREFIX_BYTES + CHECKSUM_BYTES) as u64 + 4 * count + packed)
}

/// Splits a verified record into its pages' numbers and their packed bytes.
pub(super) fn split(record: &[u8]) -> (&[u8], &[u8]) {
    record[PREFIX_BYTES..].split_at(4 * number_at::<4>(record, 0) as usize)
}

/// Adds the next verified record to an index, and returns the offset at which it ends.
pub(super) fn add_to_index(index: &mut LayerIndex, record: &[u8]) -> u64 {
    let (numbers, packed) = split(record);
    let first = index.record_ends.len() as u32 * RECORD_PAGES;
    for (number, at) in numbers.as_chunks().0.iter().zip(first..) {
        let number = u32::from_le_bytes(*number);
        index.add(
            number..number + 1,
            if packed.is_empty() { Place::Zero } else { Place::Stored(at) },
        );
    }
    let start = index.record_ends.last().copied().unwrap_or(HEADER_BYTES as u64);
    let end = start + (record.len() + CHECKSUM_BYTES) as u64;
    index.record_ends.push(end);
    end
}
