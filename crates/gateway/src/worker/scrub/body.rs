//! Scrubs a response body, including gzipped bodies and gRPC messages.

use std::io::Write;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};

use super::{Needles, Scrubber, unscrubbable};
use crate::verdict::Verdict;

/// Deflate expands at most about a thousandfold, so one step yields at most about 1 MiB.
const GZIP_STEP: usize = 1024;

pub(crate) struct BodyScrubber {
    scrubber: Scrubber,
    gzip: Option<Gunzip>,
    envelopes: Option<Envelopes>,
}

struct Gunzip {
    decoder: MultiGzDecoder<Vec<u8>>,
    /// A response to HEAD has a `Content-Encoding` but no body, which is not a truncated stream.
    has_input: bool,
}

impl BodyScrubber {
    /// Also makes `headers` describe the body as it will be passed on: not compressed.
    pub(crate) fn new(needles: Arc<Needles>, headers: &mut HeaderMap) -> Result<Self, Verdict> {
        let codings = headers.get_all(CONTENT_ENCODING).iter();
        let codings: Vec<_> = codings.map(|value| value.as_bytes().to_ascii_lowercase()).collect();
        let gzip = match &codings.join(&b',')[..] {
            b"" | b"identity" => None,
            b"gzip" | b"x-gzip" => {
                headers.remove(CONTENT_ENCODING);
                headers.remove(CONTENT_LENGTH);
                Some(Gunzip { decoder: MultiGzDecoder::new(Vec::new()), has_input: false })
            }
            _ => return Err(unscrubbable("its Content-Encoding is not gzip")),
        };
        let kind = headers.get(CONTENT_TYPE).map(|value| value.as_bytes().to_ascii_lowercase());
        let is_enveloped = kind.is_some_and(|kind| {
            (kind.starts_with(b"application/grpc")
                && !kind.starts_with(b"application/grpc-web-text"))
                || kind.starts_with(b"application/connect+")
        });
        Ok(Self {
            scrubber: Scrubber::new(needles),
            gzip,
            envelopes: is_enveloped.then(Envelopes::default),
        })
    }

    /// Consumes some of `input`, and returns a bounded amount of output, which may be empty.
    pub(crate) fn step(&mut self, input: &mut Bytes) -> Result<Vec<u8>, Verdict> {
        let Some(Gunzip { decoder, has_input }) = &mut self.gzip else {
            return self.scrub(&std::mem::take(input));
        };
        let count = input.len().min(GZIP_STEP);
        *has_input |= count > 0;
        decoder.write_all(&input[..count]).and_then(|()| decoder.flush()).map_err(unscrubbable)?;
        input.advance(count);
        let plain = std::mem::take(decoder.get_mut());
        self.scrub(&plain)
    }

    /// Returns the remaining output, once the upstream's body has ended cleanly.
    pub(crate) fn finish(&mut self) -> Result<Vec<u8>, Verdict> {
        let mut output = match self.gzip.take() {
            Some(Gunzip { decoder, has_input: true }) => {
                self.scrub(&decoder.finish().map_err(unscrubbable)?)?
            }
            _ => Vec::new(),
        };
        self.scrubber.flush(&mut output);
        Ok(output)
    }

    pub(crate) fn scrub_trailers(&self, trailers: &mut HeaderMap) {
        self.scrubber.needles.scrub_headers(trailers);
    }

    fn scrub(&mut self, mut plain: &[u8]) -> Result<Vec<u8>, Verdict> {
        let mut output = Vec::with_capacity(plain.len());
        // Flush at each message's end: the guest may wait for it before it sends more.
        while let Some(envelopes) = &mut self.envelopes
            && let Some(end) = envelopes.next_end(plain)?
        {
            self.scrubber.push(&plain[..end], &mut output);
            self.scrubber.flush(&mut output);
            plain = &plain[end..];
        }
        self.scrubber.push(plain, &mut output);
        Ok(output)
    }
}

/// Finds the boundaries of gRPC messages, each prefixed by a flags byte and a 4-byte length.
#[derive(Default)]
struct Envelopes {
    head_seen: usize,
    remaining: usize,
}

impl Envelopes {
    const HEAD: usize = 5;
    const COMPRESSED: u8 = 1;

    /// Returns where the current message ends in `bytes`, or `None` if it continues past them.
    fn next_end(&mut self, bytes: &[u8]) -> Result<Option<usize>, Verdict> {
        let mut at = 0;
        while self.head_seen < Self::HEAD {
            let Some(&byte) = bytes.get(at) else { return Ok(None) };
            match self.head_seen {
                0 if byte & Self::COMPRESSED != 0 => {
                    return Err(unscrubbable("a gRPC message is compressed"));
                }
                0 => {}
                _ => self.remaining = self.remaining << 8 | usize::from(byte),
            }
            self.head_seen += 1;
            at += 1;
        }
        let count = self.remaining.min(bytes.len() - at);
        self.remaining -= count;
        if self.remaining > 0 {
            return Ok(None);
        }
        self.head_seen = 0;
        Ok(Some(at + count))
    }
}
