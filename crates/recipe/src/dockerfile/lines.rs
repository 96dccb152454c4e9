//! Cuts a Dockerfile into instructions: comments, continuations and here-documents.

use warren_model::{Error, Result};

use crate::streams::invalid;
use crate::words::{self, Escape, Variables};

pub(super) struct Instruction {
    pub line: u32,
    /// In upper case.
    pub keyword: String,
    pub arguments: String,
    pub documents: Vec<Document>,
}

pub(super) struct Document {
    pub name: String,
    pub content: String,
    /// Whether variables are expanded in the content: true if the delimiter was unquoted.
    pub expand: bool,
}

/// Reads the directives, which are the comments of the form `# name=value` at the very top.
pub(super) fn escape(text: &str) -> Result<Escape> {
    let directives = text.lines().map_while(|line| {
        let (name, value) = line.trim().strip_prefix('#')?.split_once('=')?;
        let name = name.trim().to_ascii_lowercase();
        matches!(&name[..], "syntax" | "escape" | "check").then(|| (name, value.trim()))
    });
    match (1..).zip(directives).find(|(_, (name, _))| name == "escape") {
        None | Some((_, (_, "\\"))) => Ok(Escape::Backslash),
        Some((_, (_, "`"))) => Ok(Escape::Backtick),
        Some((line, _)) => Err(at_line(line)(invalid("the escape character is \\ or `"))),
    }
}

pub(super) fn instructions(text: &str, escape: Escape) -> Result<Vec<Instruction>> {
    let is_code =
        |(_, text): &(u32, &str)| !matches!(text.trim_start().chars().next(), None | Some('#'));
    let (mut lines, mut instructions) = ((1..).zip(text.lines()), Vec::new());
    while let Some((line, mut part)) = lines.find(is_code) {
        let mut whole = String::new();
        while let Some(start) = continued(part, escape.character()) {
            whole += start;
            part = lines.find(is_code).map_or("", |(_, text)| text);
        }
        whole += part;
        let (keyword, arguments) = first_word(&whole);
        let (keyword, mut documents) = (keyword.to_ascii_uppercase(), Vec::new());
        let inner = if keyword == "ONBUILD" { first_word(arguments).0 } else { &keyword };
        if ["RUN", "COPY", "ADD"].iter().any(|name| name.eq_ignore_ascii_case(inner)) {
            for marker in shell_words(arguments).iter().filter_map(|word| marker(word)) {
                documents.push(document(marker, &mut lines).map_err(at_line(line))?);
            }
        }
        instructions.push(Instruction { line, keyword, arguments: arguments.into(), documents });
    }
    Ok(instructions)
}

/// The line without its final escape character, if it has one that is not itself escaped.
fn continued(line: &str, escape: char) -> Option<&str> {
    line.trim_end().strip_suffix(escape).filter(|start| !start.ends_with(escape))
}

pub(super) fn first_word(text: &str) -> (&str, &str) {
    let text = text.trim();
    text.split_once(char::is_whitespace)
        .map_or((text, ""), |(first, rest)| (first, rest.trim_start()))
}

/// As [`words::split`], but `<< END` is one word, and so is `$((1 << 2))`.
pub(super) fn shell_words(text: &str) -> Vec<String> {
    let (mut words, mut in_arithmetic) = (Vec::<String>::new(), false);
    for word in words::split(text) {
        match words.last_mut() {
            Some(last) if in_arithmetic => last.extend([" ", word]),
            Some(last) if matches!(after_arrows(last), Some("" | "-")) => *last += word,
            _ => words.push(word.into()),
        }
        in_arithmetic = (in_arithmetic || word.contains("$((")) && !word.contains("))");
    }
    words
}

fn after_arrows(word: &str) -> Option<&str> {
    word.trim_start_matches(|it: char| it.is_ascii_digit()).strip_prefix("<<")
}

/// What follows `<<`, if `word` opens a here-document.
pub(super) fn marker(word: &str) -> Option<&str> {
    let marker = after_arrows(word)?.split(['>', '|', ';', '&']).next()?;
    (!matches!(marker, "" | "-") && !marker.contains('<')).then_some(marker)
}

fn document<'a>(marker: &str, lines: impl Iterator<Item = (u32, &'a str)>) -> Result<Document> {
    let word = marker.strip_prefix('-').unwrap_or(marker);
    let (name, mut content) = (words::expand(word, &Variables::new())?, String::new());
    for (_, line) in lines {
        let line = if word == marker { line } else { line.trim_start_matches('\t') };
        if line == name {
            return Ok(Document { expand: name == word, name, content });
        }
        content.extend([line, "\n"]);
    }
    Err(invalid(format!("the here-document needs a last line of exactly {name:?}, with no spaces")))
}

pub(super) fn at_line(line: u32) -> impl Fn(Error) -> Error {
    move |error| error.code.because(format!("line {line}: {error}"))
}
