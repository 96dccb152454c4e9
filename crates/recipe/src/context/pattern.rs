//! Docker's wildcards: `*`, `?`, `[...]`, and `**` for any number of directories.

use regex_lite::{Regex, escape};
use warren_model::Result;

use crate::streams::invalid;
use warren_protocol::archive::clean;

pub(crate) const WILDCARDS: [char; 3] = ['*', '?', '['];

pub(super) struct Pattern(Regex);

impl Pattern {
    pub(super) fn new(text: &str) -> Result<Self> {
        let cleaned = String::from_utf8_lossy(&clean(text.as_bytes())).into_owned();
        let (mut rest, mut regex, mut in_class) =
            (cleaned.chars().peekable(), String::new(), false);
        // Docker treats `**.env` as a suffix match, which may begin in the middle of a name.
        let is_ending = cleaned.strip_prefix("**").is_some_and(|ending| {
            !ending.starts_with('/') && !ending.contains(WILDCARDS) && !ending.contains('\\')
        });
        while let Some(character) = rest.next() {
            match character {
                '\\' => regex += &escape(&String::from_iter(rest.next())),
                '[' | ']' if in_class == (character == ']') => {
                    in_class = !in_class;
                    regex.push(character);
                }
                '^' | '-' if in_class => regex.push(character),
                '*' if !in_class && rest.next_if_eq(&'*').is_some() => {
                    rest.next_if_eq(&'/');
                    regex += if rest.peek().is_some() && !is_ending { "(?:.*/)?" } else { ".*" };
                }
                '*' if !in_class => regex += "[^/]*",
                '?' if !in_class => regex += "[^/]",
                _ => regex += &escape(&character.to_string()),
            }
        }
        let regex = Regex::new(&format!("(?s)^{regex}$"));
        regex.map(Self).map_err(|_| invalid(format!("{text:?} is not a valid pattern")))
    }

    pub(super) fn matches(&self, path: &[u8]) -> bool {
        self.0.is_match(&String::from_utf8_lossy(path))
    }
}
