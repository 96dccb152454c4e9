//! A frame is one byte of kind, a big-endian 32-bit length, and that many bytes.

use std::io;

pub const HEADER_BYTES: usize = 5;

/// The longest request: a command with the largest input that the API takes, escaped as JSON.
pub const MAX_REQUEST_BYTES: usize = 32 << 20;
/// The longest frame that the host takes from a guest.
pub const MAX_REPLY_BYTES: usize = 1 << 20;
/// The longest data frame that either side sends.
pub const MAX_DATA_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A request or a reply, as JSON.
    Message = 1,
    /// Raw bytes. A *run* is a sequence of data frames ended by an empty one, so a truncated run
    /// never looks complete.
    Data = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    pub length: usize,
}

impl Header {
    pub fn encode(self) -> [u8; HEADER_BYTES] {
        let [a, b, c, d] = u32::try_from(self.length).unwrap_or(u32::MAX).to_be_bytes();
        [self.kind as u8, a, b, c, d]
    }

    /// Checks the length against `limit`, so that the caller can allocate it.
    pub fn decode([kind, length @ ..]: [u8; HEADER_BYTES], limit: usize) -> io::Result<Self> {
        let invalid = |message| Err(io::Error::new(io::ErrorKind::InvalidData, message));
        let kind = match kind {
            1 => Kind::Message,
            2 => Kind::Data,
            other => return invalid(format!("a frame of unknown kind {other}")),
        };
        let length = u32::from_be_bytes(length) as usize;
        if length > limit {
            return invalid(format!("a frame of {length} bytes, over the limit of {limit}"));
        }
        Ok(Self { kind, length })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_at_the_limit_passes_and_one_byte_more_does_not() {
        let header = Header { kind: Kind::Data, length: 70_000 };
        assert_eq!(Header::decode(header.encode(), 70_000).unwrap(), header);
        assert!(Header::decode(header.encode(), 69_999).is_err());
    }

    #[test]
    fn an_unknown_kind_is_refused() {
        assert!(Header::decode(*b"HTTP/", usize::MAX).is_err());
    }
}
