//! The newest part of a command's output, both streams in one sequence.
//!
//! It is kept in blocks of a fixed size, and dropped a block at a time. The bookkeeping grows with
//! changes of stream, not with writes, and counts as memory used.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use warren_protocol::{KEPT_OUTPUT_BYTES, Stream};

const BLOCK_BYTES: usize = 32 << 10;

pub(super) struct Output {
    /// Every block but the last is full.
    blocks: VecDeque<Block>,
    start: u64,
    end: u64,
    memory: usize,
    /// The sum of `memory` over all commands.
    total: Arc<AtomicUsize>,
}

#[derive(Default)]
struct Block {
    bytes: Vec<u8>,
    /// The positions at which the stream changes. A block begins on stdout.
    switches: Vec<u16>,
}

impl Block {
    fn memory(&self) -> usize {
        self.bytes.len() + size_of_val(&self.switches[..])
    }
}

fn stream_after(switches: usize) -> Stream {
    if switches.is_multiple_of(2) { Stream::Stdout } else { Stream::Stderr }
}

impl Output {
    pub(super) fn new(total: Arc<AtomicUsize>) -> Self {
        Self { blocks: VecDeque::new(), start: 0, end: 0, memory: 0, total }
    }

    pub(super) fn start(&self) -> u64 {
        self.start
    }

    pub(super) fn end(&self) -> u64 {
        self.end
    }

    pub(super) fn memory(&self) -> usize {
        self.memory
    }

    pub(super) fn push(&mut self, stream: Stream, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let mut block =
                self.blocks.pop_back_if(|last| last.bytes.len() < BLOCK_BYTES).unwrap_or_default();
            let before = block.memory();
            if stream_after(block.switches.len()) != stream {
                block.switches.push(block.bytes.len() as u16);
            }
            let (now, later) = bytes.split_at(bytes.len().min(BLOCK_BYTES - block.bytes.len()));
            block.bytes.extend_from_slice(now);
            block.bytes.shrink_to(BLOCK_BYTES);
            self.end += now.len() as u64;
            self.memory += block.memory() - before;
            self.total.fetch_add(block.memory() - before, Relaxed);
            self.blocks.push_back(block);
            bytes = later;
        }
    }

    /// Drops the oldest output until the rest is within `memory` and [`KEPT_OUTPUT_BYTES`], but
    /// none from `keep_from` on.
    pub(super) fn trim(&mut self, memory: usize, keep_from: u64) {
        while (self.memory > memory || self.end - self.start > KEPT_OUTPUT_BYTES as u64)
            && let Some(block) =
                self.blocks.pop_front_if(|first| self.start + first.bytes.len() as u64 <= keep_from)
        {
            self.start += block.bytes.len() as u64;
            self.memory -= block.memory();
            self.total.fetch_sub(block.memory(), Relaxed);
        }
    }

    /// Up to this many of the last bytes, of both streams.
    pub(super) fn tail(&self, bytes: usize) -> Vec<u8> {
        let (from, mut tail) = (self.start.max(self.end.saturating_sub(bytes as u64)), Vec::new());
        while let Some((_, next)) = self.at(from + tail.len() as u64) {
            tail.extend_from_slice(next);
        }
        tail
    }

    /// The next contiguous bytes of one stream at `offset`, or `None` if that is not in the buffer.
    pub(super) fn at(&self, offset: u64) -> Option<(Stream, &[u8])> {
        let distance = usize::try_from(offset.checked_sub(self.start)?).ok()?;
        let block = self.blocks.get(distance / BLOCK_BYTES)?;
        let from = distance % BLOCK_BYTES;
        let switches = block.switches.partition_point(|&at| usize::from(at) <= from);
        let to = block.switches.get(switches).map_or(block.bytes.len(), |&at| at.into());
        (from < to).then(|| (stream_after(switches), &block.bytes[from..to]))
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.total.fetch_sub(self.memory, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replay(output: &Output, offset: u64) -> Vec<(Stream, u8)> {
        let mut all = Vec::new();
        while let Some((stream, bytes)) = output.at(offset + all.len() as u64) {
            all.extend(bytes.iter().map(|&byte| (stream, byte)));
        }
        all
    }

    #[test]
    fn every_byte_comes_back_in_order_on_its_stream_from_any_offset() {
        let mut output = Output::new(Arc::default());
        let mut written = Vec::new();
        for (turn, length) in [1, 0, 5, BLOCK_BYTES - 6, 1, 3 * BLOCK_BYTES, 7].iter().enumerate() {
            let stream = stream_after(turn + 1);
            let bytes: Vec<u8> = (0..*length).map(|n| (n % 251) as u8).collect();
            output.push(stream, &bytes);
            written.extend(bytes.iter().map(|&byte| (stream, byte)));
        }
        for offset in [0, 1, 3, BLOCK_BYTES - 1, BLOCK_BYTES, written.len()] {
            assert!(replay(&output, offset as u64) == written[offset..], "from {offset}");
        }
    }

    #[test]
    fn the_oldest_output_goes_first_unless_it_is_owed() {
        let mut output = Output::new(Arc::default());
        output.push(Stream::Stdout, &vec![0; KEPT_OUTPUT_BYTES + 2 * BLOCK_BYTES]);
        output.trim(0, BLOCK_BYTES as u64 - 1);
        assert_eq!(output.start(), 0);
        output.trim(usize::MAX, u64::MAX);
        assert_eq!(output.start(), 2 * BLOCK_BYTES as u64);
        assert_eq!(output.at(output.start() - 1), None);
    }

    #[test]
    fn offsets_go_on_after_everything_was_dropped() {
        let mut output = Output::new(Arc::default());
        output.push(Stream::Stdout, b"old");
        output.trim(0, u64::MAX);
        output.push(Stream::Stderr, b"new");
        assert_eq!(output.at(3), Some((Stream::Stderr, &b"new"[..])));
    }

    #[test]
    fn single_bytes_cost_only_their_changes_of_stream_and_all_is_given_back() {
        let total = Arc::new(AtomicUsize::new(0));
        let mut output = Output::new(total.clone());
        (0..10_000).for_each(|_| output.push(Stream::Stdout, b"x"));
        assert_eq!(total.load(Relaxed), 10_000);
        (1..=10_000).for_each(|turn| output.push(stream_after(turn), b"x"));
        assert_eq!(total.load(Relaxed), 40_000);
        drop(output);
        assert_eq!(total.load(Relaxed), 0);
    }
}
