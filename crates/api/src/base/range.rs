//! The `Range` header, for one range of bytes.

use axum::http::HeaderMap;
use axum::http::header::IF_RANGE;

use super::extract::header;
use super::problem::{Result, invalid};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Range {
    /// Inclusive at both ends.
    Between(u64, u64),
    Last(u64),
}

impl Range {
    /// As RFC 9110 asks, another unit is ignored, and so is a range that depends on `If-Range`:
    /// files have no validator for it to match.
    pub(crate) fn requested(headers: &HeaderMap) -> Result<Option<Self>> {
        let Some(text) = header(headers, "Range")? else { return Ok(None) };
        let malformed =
            || invalid(format!("the Range header is {text:?}; give one range, like `bytes=0-99`"));
        let (unit, range) = text.split_once('=').ok_or_else(malformed)?;
        if !unit.eq_ignore_ascii_case("bytes") || headers.contains_key(IF_RANGE) {
            return Ok(None);
        }
        Self::parse(range.trim()).map(Some).ok_or_else(malformed)
    }

    fn parse(range: &str) -> Option<Self> {
        match range.split_once('-')? {
            ("", count) => Some(Self::Last(count.parse().ok()?)),
            (first, "") => Some(Self::Between(first.parse().ok()?, u64::MAX)),
            (first, last) => {
                let (first, last) = (first.parse().ok()?, last.parse().ok()?);
                (first <= last).then_some(Self::Between(first, last))
            }
        }
    }

    /// The offsets that it covers in a file of `size` bytes, which may be none.
    pub(crate) fn within(self, size: u64) -> std::ops::Range<u64> {
        match self {
            Self::Between(first, last) => first..last.saturating_add(1).min(size),
            Self::Last(count) => size.saturating_sub(count)..size,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_cut_to_the_file() {
        let within_ten = |text| Range::parse(text).unwrap().within(10);
        assert_eq!(
            ["2-4", "2-", "-3", "-99", "9-18446744073709551615"].map(within_ten),
            [2..5, 2..10, 7..10, 0..10, 9..10]
        );
        assert!(["10-", "11-12", "-0"].map(within_ten).iter().all(std::ops::Range::is_empty));
    }

    #[test]
    fn only_one_forward_range_is_understood() {
        assert_eq!(["", "-", "4-2", "0-1,3-4", "a-b", "1--2"].map(Range::parse), [None; 6]);
    }
}
