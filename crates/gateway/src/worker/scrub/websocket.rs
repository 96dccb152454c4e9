//! Scrubs the messages that a WebSocket server sends, without buffering them (RFC 6455, 5.2).
//!
//! A message in one frame keeps its frame. A fragmented one is fragmented anew, since bytes that
//! are held back move from one fragment to the next.

use std::sync::Arc;

use super::{Needles, Scrubber, unscrubbable};
use crate::verdict::Verdict;

const FINAL: u8 = 0x80;
const EXTENSIONS: u8 = 0x70;
const OPCODE: u8 = 0x0f;
const CONTINUATION: u8 = 0;
const MASKED: u8 = 0x80;

pub(crate) struct FrameScrubber {
    head: Vec<u8>,
    frame: Option<Frame>,
    /// Scrubs unfragmented frames. It is separate because control frames can interleave fragments.
    whole: Scrubber,
    fragments: Scrubber,
    /// The opcode of the next fragment to be written.
    opcode: u8,
}

#[derive(Clone, Copy)]
struct Frame {
    is_final: bool,
    is_fragment: bool,
    remaining: u64,
}

impl FrameScrubber {
    pub(crate) fn new(needles: Arc<Needles>) -> Self {
        let (whole, fragments) = (Scrubber::new(needles.clone()), Scrubber::new(needles));
        Self { head: Vec::new(), frame: None, whole, fragments, opcode: CONTINUATION }
    }

    pub(crate) fn push(&mut self, mut input: &[u8]) -> Result<Vec<u8>, Verdict> {
        let mut output = Vec::new();
        while let Some((&byte, rest)) = input.split_first() {
            if self.frame.is_none() {
                self.head.push(byte);
                input = rest;
                self.frame = self.read_head(&mut output)?;
            }
            if let Some(mut frame) = self.frame {
                let (payload, rest) =
                    input.split_at(frame.remaining.min(input.len() as u64) as usize);
                input = rest;
                frame.remaining -= payload.len() as u64;
                self.pass_on(frame, payload, &mut output);
                self.frame = (frame.remaining > 0).then_some(frame);
            }
        }
        Ok(output)
    }

    /// Parses the frame header. `None` until the header is complete.
    fn read_head(&mut self, output: &mut Vec<u8>) -> Result<Option<Frame>, Verdict> {
        let [first, second, ref extended @ ..] = self.head[..] else { return Ok(None) };
        if first & EXTENSIONS != 0 || second & MASKED != 0 {
            return Err(unscrubbable("a WebSocket frame is compressed or masked"));
        }
        let remaining = match (second, extended.len()) {
            (..126, _) => second.into(),
            (126, 2) | (127, 8) => extended.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte)),
            _ => return Ok(None),
        };
        let (is_final, opcode) = (first & FINAL != 0, first & OPCODE);
        let is_fragment = !is_final || opcode == CONTINUATION;
        if !is_fragment {
            output.extend_from_slice(&self.head);
        } else if opcode != CONTINUATION {
            self.opcode = opcode;
        }
        self.head.clear();
        Ok(Some(Frame { is_final, is_fragment, remaining }))
    }

    fn pass_on(&mut self, frame: Frame, payload: &[u8], output: &mut Vec<u8>) {
        let ends_message = frame.is_final && frame.remaining == 0;
        let scrubber = if frame.is_fragment { &mut self.fragments } else { &mut self.whole };
        let mut clean = Vec::new();
        scrubber.push(payload, &mut clean);
        if ends_message {
            scrubber.flush(&mut clean);
        }
        if frame.is_fragment && (ends_message || !clean.is_empty()) {
            let opcode = std::mem::replace(&mut self.opcode, CONTINUATION);
            write_head(if ends_message { FINAL | opcode } else { opcode }, clean.len(), output);
        }
        output.append(&mut clean);
    }
}

pub(super) fn write_head(first: u8, length: usize, output: &mut Vec<u8>) {
    output.push(first);
    match length {
        ..126 => output.push(length as u8),
        126..=0xffff => output.extend([126].into_iter().chain((length as u16).to_be_bytes())),
        _ => output.extend([127].into_iter().chain((length as u64).to_be_bytes())),
    }
}
