//! Masks secrets in what an upstream sends. Pure.
//!
//! A secret becomes as many `*` as it had bytes, so lengths and framing stay valid. The output
//! does not depend on how the input is split.
//!
//! To catch a secret that spans two chunks, the end of each chunk is held back. How much depends
//! only on the kind of characters there, never on whether they begin a secret: otherwise a guest
//! that can have its own text echoed could guess a secret byte by byte from where chunks end.

mod body;
#[cfg(test)]
mod tests;
mod websocket;

use std::sync::Arc;

use http::{HeaderMap, HeaderValue};
use memchr::memmem::Finder;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub(crate) use body::BodyScrubber;
pub(crate) use websocket::FrameScrubber;

use crate::verdict::{Reason, Verdict};

const MASK: u8 = b'*';
const URL_ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

pub(crate) fn unscrubbable(why: impl std::fmt::Display) -> Verdict {
    Verdict::new(Reason::Unscrubbable, format!("the response cannot be checked for secrets: {why}"))
}

/// The byte strings to mask.
pub(crate) struct Needles {
    finders: Vec<Finder<'static>>,
    longest: usize,
    are_tokens: bool,
}

fn is_token_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.~+/=%\\".contains(&byte)
}

impl Needles {
    /// Matches each secret raw, JSON-escaped and URL-escaped. `None` if there are no secrets.
    pub(crate) fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Option<Arc<Self>> {
        let mut forms = Vec::new();
        // Servers trim a header's value before they echo it.
        for secret in secrets.into_iter().map(str::trim).filter(|secret| !secret.is_empty()) {
            let json = secret.replace('\\', "\\\\").replace('"', "\\\"");
            let url = utf8_percent_encode(secret, URL_ESCAPED).to_string();
            forms.extend([secret.to_owned(), json.replace('/', "\\/"), json, url]);
        }
        forms.sort_unstable();
        forms.dedup();
        Some(Arc::new(Self {
            longest: forms.iter().map(String::len).max()?,
            are_tokens: forms.iter().all(|form| form.bytes().all(is_token_byte)),
            finders: forms.iter().map(|form| Finder::new(form).into_owned()).collect(),
        }))
    }

    /// Finds every occurrence of every needle, including overlapping ones.
    fn find<'a>(&'a self, bytes: &'a [u8]) -> impl Iterator<Item = std::ops::Range<usize>> + 'a {
        self.finders.iter().flat_map(move |finder| {
            let next = move |&start: &usize| Some(start + 1 + finder.find(&bytes[start + 1..])?);
            std::iter::successors(finder.find(bytes), next).map(|at| at..at + finder.needle().len())
        })
    }

    /// How many trailing bytes could begin a needle, judging only by their character class.
    fn doubtful_tail(&self, bytes: &[u8]) -> usize {
        let could_be = |&&byte: &&u8| {
            if self.are_tokens { is_token_byte(byte) } else { !byte.is_ascii_control() }
        };
        bytes.iter().rev().take(self.longest - 1).take_while(could_be).count()
    }

    pub(crate) fn scrub(&self, bytes: &[u8]) -> Vec<u8> {
        let mut masked = bytes.to_vec();
        self.find(bytes).for_each(|found| masked[found].fill(MASK));
        masked
    }

    /// Masks values, and drops a header that has a secret in its name.
    pub(crate) fn scrub_headers(&self, headers: &mut HeaderMap) {
        let folded: Vec<_> =
            self.finders.iter().map(|it| it.needle().to_ascii_lowercase()).collect();
        let mut clean = HeaderMap::new();
        for (name, value) in headers.iter() {
            let is_in_name =
                |needle: &Vec<u8>| memchr::memmem::find(name.as_ref(), needle).is_some();
            if !folded.iter().any(is_in_name)
                && let Ok(value) = HeaderValue::from_bytes(&self.scrub(value.as_bytes()))
            {
                clean.append(name, value);
            }
        }
        *headers = clean;
    }
}

/// Scrubs one stream of bytes, holding back less than the longest needle.
pub(crate) struct Scrubber {
    needles: Arc<Needles>,
    /// The bytes held back, still unmasked, so that an overlapping occurrence is found.
    held: Vec<u8>,
    /// How much of `held` belongs to an occurrence whose start has been passed on.
    covered: usize,
}

impl Scrubber {
    pub(crate) fn new(needles: Arc<Needles>) -> Self {
        Self { needles, held: Vec::new(), covered: 0 }
    }

    /// Appends to `output` what is now safe to pass on.
    pub(crate) fn push(&mut self, input: &[u8], output: &mut Vec<u8>) {
        self.held.extend_from_slice(input);
        self.release(self.held.len() - self.needles.doubtful_tail(&self.held), output);
    }

    /// Releases everything, at the end of a body or of a message.
    pub(crate) fn flush(&mut self, output: &mut Vec<u8>) {
        self.release(self.held.len(), output);
    }

    fn release(&mut self, count: usize, output: &mut Vec<u8>) {
        let start = output.len();
        output.extend_from_slice(&self.held[..count]);
        let released = &mut output[start..];
        released[..self.covered.min(count)].fill(MASK);
        for found in self.needles.find(&self.held).filter(|found| found.start < count) {
            released[found.start..found.end.min(count)].fill(MASK);
            self.covered = self.covered.max(found.end);
        }
        self.covered = self.covered.saturating_sub(count);
        self.held.drain(..count);
    }
}
