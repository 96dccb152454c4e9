//! A layer's index: which pages it lists, and where their bytes are.

use std::ops::Range;

use super::header::HEADER_BYTES;
use super::number_at;

const RUN_BYTES: usize = 13;

/// Where the first page of a run is. The others follow it there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Place {
    Zero,
    /// In the layer's records, after this many pages.
    Stored(u32),
    /// At this page of the same checkpoint's disk.
    OnDisk(u32),
}

#[derive(Clone, Debug)]
pub(crate) struct Run {
    pub pages: Range<u32>,
    pub place: Place,
}

#[derive(Default)]
pub(super) struct LayerIndex {
    /// Ascending once the layer is finished, and never overlapping.
    pub runs: Vec<Run>,
    /// The offset at which each record ends. The first begins after the header.
    pub record_ends: Vec<u64>,
}

impl Place {
    fn after(self, pages: u32) -> Self {
        match self {
            Self::Zero => Self::Zero,
            Self::Stored(first) => Self::Stored(first + pages),
            Self::OnDisk(first) => Self::OnDisk(first + pages),
        }
    }
}

impl Run {
    /// The part of the run that lies within `pages`, which it must overlap.
    pub(crate) fn within(&self, pages: &Range<u32>) -> Self {
        let pages = self.pages.start.max(pages.start)..self.pages.end.min(pages.end);
        Self { place: self.place.after(pages.start - self.pages.start), pages }
    }
}

impl LayerIndex {
    pub(super) fn add(&mut self, pages: Range<u32>, place: Place) {
        match self.runs.last_mut() {
            Some(last)
                if last.pages.end == pages.start
                    && last.place.after(last.pages.len() as u32) == place =>
            {
                last.pages.end = pages.end;
            }
            _ => self.runs.push(Run { pages, place }),
        }
    }

    pub(super) fn sort(&mut self) {
        self.runs.sort_unstable_by_key(|run| run.pages.start);
    }

    pub(super) fn record(&self, number: usize) -> Option<Range<u64>> {
        let end = *self.record_ends.get(number)?;
        let before = number.checked_sub(1).map(|before| self.record_ends[before]);
        Some(before.unwrap_or(HEADER_BYTES as u64)..end)
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = (self.record_ends.len() as u32).to_le_bytes().to_vec();
        for record in (0..).map_while(|number| self.record(number)) {
            bytes.extend(((record.end - record.start) as u16).to_le_bytes());
        }
        for Run { pages, place } in &self.runs {
            let (kind, at) = match *place {
                Place::Zero => (0, 0),
                Place::Stored(at) => (1, at),
                Place::OnDisk(at) => (2, at),
            };
            bytes.extend([pages.start, pages.end, at].map(u32::to_le_bytes).as_flattened());
            bytes.push(kind);
        }
        bytes
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let (count, rest) = bytes.split_first_chunk()?;
        let (lengths, runs) = rest.split_at_checked(2 * u32::from_le_bytes(*count) as usize)?;
        let mut end = HEADER_BYTES as u64;
        let record_ends = lengths.as_chunks().0.iter().map(|length| {
            end += u64::from(u16::from_le_bytes(*length));
            end
        });
        let runs = runs.as_chunks::<RUN_BYTES>().0.iter().map(|run| {
            let [start, end, at] = [0, 4, 8].map(|offset| number_at::<4>(run, offset) as u32);
            let places = [Place::Zero, Place::Stored(at), Place::OnDisk(at)];
            Some(Run { pages: start..end, place: *places.get(usize::from(run[12]))? })
        });
        Some(Self { record_ends: record_ends.collect(), runs: runs.collect::<Option<_>>()? })
    }
}
