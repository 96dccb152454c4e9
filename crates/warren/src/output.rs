//! What we print: results on stdout, all else on stderr.
//!
//! Names, paths and messages may come from a guest, so tables, notes and JSON show control
//! characters as escapes, and a terminal never acts on them.

use std::fmt::{Display, Write as _};
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::Serialize;
use warren_client::{escape, misleads};
use warren_model::Page;

use crate::signals::Caught;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Format {
    Text,
    Json,
}

impl Format {
    /// Prints the object, or else its text, which must be escaped already.
    pub(crate) fn show<T: Serialize>(
        self,
        object: &T,
        text: impl FnOnce(&T) -> String,
    ) -> Result<()> {
        match self {
            Self::Json => print(&json(object)?),
            Self::Text => print(&text(object)),
        }
    }

    /// For a command that has nothing to tell a person when it succeeds.
    pub(crate) fn show_only_json(self, object: &impl Serialize) -> Result<()> {
        self.show(object, |_| String::new())
    }

    /// Prints a whole list as one page, or else as a table.
    pub(crate) fn list<T: Serialize, const N: usize>(
        self,
        items: Vec<T>,
        headings: [&str; N],
        row: impl Fn(&T) -> [String; N],
    ) -> Result<()> {
        self.show(&Page { items, next_cursor: None }, |page| {
            table([headings.map(str::to_owned)].into_iter().chain(page.items.iter().map(row)))
        })
    }
}

/// Adds a newline, unless there is no text.
pub(crate) fn print(text: &str) -> Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    write(format!("{text}\n").as_bytes())
}

pub(crate) fn write(bytes: &[u8]) -> Result<()> {
    match io::stdout().write_all(bytes) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(Caught::CLOSED_PIPE.into()),
        written => written.context("cannot write to standard output"),
    }
}

pub(crate) fn note(message: impl Display) {
    let lines: Vec<_> = message.to_string().split('\n').map(escape).collect();
    let _ = io::stderr().write_all(format!("warren: {}\n", lines.join("\n")).as_bytes());
}

fn json(object: &impl Serialize) -> Result<String> {
    escape_json(&serde_json::to_string_pretty(object)?)
}

pub(crate) fn json_line(object: &impl Serialize) -> Result<String> {
    escape_json(&serde_json::to_string(object)?)
}

fn escape_json(json: &str) -> Result<String> {
    let mut escaped = String::new();
    for character in json.chars() {
        // A newline here is layout: those in strings are escaped already.
        if misleads(character) && character != '\n' {
            write!(escaped, "\\u{:04x}", u32::from(character))?;
        } else {
            escaped.push(character);
        }
    }
    Ok(escaped)
}

/// Escapes the cells, and lines them up.
pub(crate) fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    /// The cap on a column's width. A longer cell shifts only the rest of its own row.
    const WIDEST: usize = 64;
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| escape(&cell))).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count().min(WIDEST)).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// An object's fields, one to a line.
pub(crate) fn fields(object: &impl Serialize) -> String {
    use serde_json::Value;
    let Ok(Value::Object(fields)) = serde_json::to_value(object) else { return String::new() };
    table(fields.into_iter().map(|(name, value)| match value {
        Value::Null => [name, or_dash(None::<String>)],
        Value::String(text) => [name, text],
        other => [name, other.to_string()],
    }))
}

pub(crate) fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

pub(crate) fn time(time: Timestamp) -> String {
    format!("{time:.0}")
}

pub(crate) fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

pub(crate) fn yes_or_no(value: bool) -> String {
    if value { "yes" } else { "no" }.to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "é\x1b[2J\n\u{9b}\u{202e}";

    #[test]
    fn a_table_shows_control_characters_and_stays_lined_up() {
        let rows = [["a", "b"], [HOSTILE, "c"]].map(|row| row.map(str::to_owned));
        assert_eq!(table(rows), format!("{:26}  b\n{}  c", "a", r"é\u{1b}[2J\n\u{9b}\u{202e}"));
    }

    #[test]
    fn json_holds_no_control_characters_yet_means_the_same() {
        let text = json(&HOSTILE).unwrap();
        assert!(!text.chars().any(misleads), "{text:?}");
        assert_eq!(serde_json::from_str::<String>(&text).unwrap(), HOSTILE);
    }
}
