//! The operators that match a pattern against a value: `#`, `%` and `/`.

use regex_lite::{NoExpand, Regex, escape};
use warren_model::Result;

use super::MAX_EXPANDED_BYTES;
use crate::streams::invalid;

/// Both are bounded, since matching takes time proportional to pattern size times value size.
const MAX_PATTERN_BYTES: usize = 256;
const MAX_VALUE_BYTES: usize = 4 << 10;

pub(super) fn remove_prefix(value: &str, pattern: &str, longest: bool) -> Result<String> {
    let regex = compile(value, pattern, longest, |pattern| format!("^{pattern}"))?;
    Ok(regex.replace(value, "").into())
}

pub(super) fn remove_suffix(value: &str, pattern: &str, longest: bool) -> Result<String> {
    let kept = if longest { ".*?" } else { ".*" };
    let regex = compile(value, pattern, true, |pattern| format!("^({kept}){pattern}$"))?;
    Ok(regex.replace(value, "$1").into())
}

pub(super) fn replace(value: &str, pattern: &str, new: &str, all: bool) -> Result<String> {
    if pattern.is_empty() {
        return Ok(value.into());
    }
    let regex = compile(value, pattern, true, str::to_owned)?;
    let count = regex.find_iter(value).take(if all { usize::MAX } else { 1 }).count();
    if count * new.len() > MAX_EXPANDED_BYTES {
        return Err(invalid("a value is over 1 MiB"));
    }
    Ok(regex.replacen(value, count, NoExpand(new)).into())
}

/// `pattern` has `*` and `?`, and a backslash before a character that stands for itself.
fn compile(
    value: &str,
    pattern: &str,
    greedy: bool,
    frame: impl Fn(&str) -> String,
) -> Result<Regex> {
    if value.len() > MAX_VALUE_BYTES || pattern.len() > MAX_PATTERN_BYTES {
        return Err(invalid(format!(
            "#, % and / take a value of up to {MAX_VALUE_BYTES} bytes and a pattern of up to \
             {MAX_PATTERN_BYTES}; use the shell in a RUN"
        )));
    }
    let (mut rest, mut regex) = (pattern.chars(), String::new());
    while let Some(character) = rest.next() {
        match character {
            '*' => regex += if greedy { ".*" } else { ".*?" },
            '?' => regex.push('.'),
            '\\' => regex += &escape(&rest.next().unwrap_or('\\').to_string()),
            _ => regex += &escape(&character.to_string()),
        }
    }
    Regex::new(&format!("(?s){}", frame(&regex))).map_err(invalid)
}
