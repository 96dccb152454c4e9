//! The `--name=value` words that follow an instruction's keyword.

use warren_model::Result;

use crate::streams::invalid;
use crate::words::{self, Escape};

/// A flag without a `=` has no value. Values keep their quotes.
pub(super) struct Flags<'a>(Vec<(&'a str, Option<String>)>);

fn known(keyword: &str) -> &'static [&'static str] {
    match keyword {
        "FROM" => &["platform"],
        "RUN" => &["mount", "network", "security", "device"],
        "COPY" => &["from", "chown", "chmod", "link", "parents", "exclude"],
        "ADD" => &["chown", "chmod", "link", "exclude", "checksum", "unpack", "keep-git-dir"],
        "HEALTHCHECK" => &["interval", "timeout", "start-period", "start-interval", "retries"],
        _ => &[],
    }
}

impl<'a> Flags<'a> {
    /// Parses the leading flags, and returns them with the rest of the text.
    pub(super) fn read(
        keyword: &str,
        mut text: &'a str,
        escape: Escape,
    ) -> Result<(Self, &'a str)> {
        let (known, mut flags) = (known(keyword), Vec::new());
        while text.starts_with("--") {
            let word = words::split_with(text, escape).next().unwrap_or(text);
            text = text[word.len()..].trim_start();
            let (name, value) = match word[2..].split_once('=') {
                Some((name, value)) => (name, Some(escape.to_backslashes(value))),
                None if word == "--" => break,
                None => (&word[2..], None),
            };
            if !known.contains(&name) {
                let offer = if known.is_empty() {
                    "none".into()
                } else {
                    format!("--{}", known.join(", --"))
                };
                return Err(invalid(format!("{keyword} has no flag --{name}; it takes {offer}")));
            }
            flags.push((name, value));
        }
        Ok((Self(flags), text))
    }

    /// All the values of a flag that may be repeated.
    pub(super) fn all(&self, name: &str) -> Result<Vec<&str>> {
        let values = self.0.iter().filter(|flag| flag.0 == name).map(|flag| flag.1.as_deref());
        let values: Option<_> = values.map(|value| value.filter(|it| !it.is_empty())).collect();
        values.ok_or_else(|| invalid(format!("--{name} takes a value, after a =")))
    }

    pub(super) fn one(&self, name: &str) -> Result<Option<&str>> {
        match self.all(name)?[..] {
            [] => Ok(None),
            [value] => Ok(Some(value)),
            _ => Err(invalid(format!("--{name} is given twice"))),
        }
    }

    /// The unquoted value of a flag in which variables are not expanded.
    pub(super) fn plain(&self, name: &str) -> Result<Option<String>> {
        Ok(self.one(name)?.map(unquote))
    }

    pub(super) fn switch(&self, name: &str) -> Result<Option<bool>> {
        let flag = self.0.iter().rfind(|flag| flag.0 == name);
        flag.map(|(_, value)| boolean(name, value.as_deref().map(unquote).as_deref())).transpose()
    }
}

/// A name alone means true.
pub(super) fn boolean(name: &str, value: Option<&str>) -> Result<bool> {
    match value.map(str::to_ascii_lowercase).as_deref() {
        None | Some("true" | "t" | "1") => Ok(true),
        Some("false" | "f" | "0") => Ok(false),
        Some(other) => Err(invalid(format!("{name} is true or false, not {other:?}"))),
    }
}

/// Takes off one level of quotes and backslashes, and leaves variables as they are.
pub(super) fn unquote(word: &str) -> String {
    let (mut rest, mut quote, mut plain) = (word.chars(), None, String::new());
    while let Some(character) = rest.next() {
        match (character, quote) {
            ('\\', _) => plain.extend(rest.next()),
            ('"' | '\'', None) => quote = Some(character),
            (_, Some(open)) if open == character => quote = None,
            _ => plain.push(character),
        }
    }
    plain
}
