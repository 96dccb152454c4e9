//! Keeps the values of variables out of what a sandbox's history stores.

use std::collections::BTreeMap;
use std::ops::Range;

/// How much of the end of its output a step keeps.
pub const STEP_OUTPUT_BYTES: usize = 4 << 10;
/// A shorter value, such as `1` or `debug`, is too common in other text to be replaced.
const SHORTEST_VALUE: usize = 8;
const LONGEST_NAME: usize = 64;

type Variables = BTreeMap<String, String>;

/// How many of the last bytes of an output [`redacted_end`] must see.
pub fn bytes_to_redact(env: &Variables) -> usize {
    STEP_OUTPUT_BYTES + env.values().map(String::len).max().unwrap_or(0)
}

pub fn redacted_end(output: &[u8], env: &Variables) -> String {
    let text = String::from_utf8_lossy(output);
    let start = |text: &str| text.ceil_char_boundary(text.len().saturating_sub(STEP_OUTPUT_BYTES));
    let mut redacted = redact(&text, start(&text)..text.len(), env);
    redacted.split_off(start(&redacted))
}

pub fn redacted_start(text: &str, bytes: usize, env: &Variables) -> String {
    let mut redacted = redact(text, 0..text.floor_char_boundary(bytes), env);
    redacted.truncate(redacted.floor_char_boundary(bytes));
    redacted
}

/// The `kept` part of the text, with `$NAME` for each value, even one that is only partly in it.
fn redact(text: &str, kept: Range<usize>, env: &Variables) -> String {
    let mut found = BTreeMap::<usize, (usize, &str)>::new();
    for (name, value) in env.iter().filter(|(_, value)| value.len() >= SHORTEST_VALUE) {
        let from = text.floor_char_boundary(kept.start.saturating_sub(value.len()));
        let near = &text[from..text.ceil_char_boundary(kept.end + value.len())];
        for (at, _) in near.match_indices(value.as_str()) {
            let longest = found.entry(from + at).or_default();
            *longest = (*longest).max((from + at + value.len(), name));
        }
    }
    let (mut redacted, mut at) = (String::new(), kept.start);
    for (&start, &(end, name)) in found.range(..kept.end) {
        if end > at {
            let name = &name[..name.floor_char_boundary(LONGEST_NAME)];
            redacted.extend([&text[at..start.max(at)], "$", name]);
            at = end;
        }
    }
    redacted + &text[at.min(kept.end)..kept.end]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn env() -> Variables {
        let pairs = [("TOKEN", "s3cret-välue"), ("PART", "s3cret-v"), ("MODE", "test")];
        pairs.map(|(name, value)| (name.into(), value.into())).into()
    }

    #[test]
    fn long_values_are_named_and_short_ones_stay() {
        assert_eq!(
            redacted_end("test s3cret-välue s3cret-v".as_bytes(), &env()),
            "test $TOKEN $PART"
        );
    }

    #[test]
    fn a_value_that_is_cut_in_two_leaves_neither_half() {
        for inside in 1..12 {
            let output = format!("s3cret-välue{}", ".".repeat(STEP_OUTPUT_BYTES - inside));
            let end = redacted_end(output.as_bytes(), &env());
            assert!("$TOKEN".ends_with(end.trim_end_matches('.')), "{}", &end[..16]);
            let start = redacted_start("..s3cret-välue..", 2 + inside, &env());
            assert!("..$TOKEN".starts_with(&start), "{start}");
        }
    }
}
