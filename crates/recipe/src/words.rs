//! A Dockerfile's quoting and variable expansion. Pure.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use warren_model::Result;

use crate::streams::invalid;

pub(crate) type Variables = BTreeMap<String, String>;

const MAX_DEPTH: usize = 32;
/// A variable can double at each step.
pub(crate) const MAX_EXPANDED_BYTES: usize = 1 << 20;

/// The word that expands to exactly `text`.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

pub(crate) fn expand(word: &str, variables: &Variables) -> Result<String> {
    Expander { rest: word.chars().peekable(), variables }.until(None, Quoting::Bare, 0)
}

/// As in a here-document, where quotes are plain text.
pub(crate) fn expand_text(text: &str, variables: &Variables) -> Result<String> {
    Expander { rest: text.chars().peekable(), variables }.until(None, Quoting::Text, 0)
}

/// Splits at white space that is not quoted or escaped. The words keep their quotes.
pub(crate) fn split(text: &str) -> Vec<&str> {
    let (mut quote, mut escaped) = (None, false);
    let ends_word = |character: char| {
        match (character, quote) {
            _ if escaped => escaped = false,
            ('\\', None | Some('"')) => escaped = true,
            ('"' | '\'', None) => quote = Some(character),
            (_, None) => return character.is_whitespace(),
            (_, Some(open)) if open == character => quote = None,
            _ => {}
        }
        false
    };
    text.split(ends_word).filter(|word| !word.is_empty()).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Quoting {
    Bare,
    Double,
    Text,
}

struct Expander<'a> {
    rest: Peekable<Chars<'a>>,
    variables: &'a Variables,
}

impl Expander<'_> {
    fn until(&mut self, end: Option<char>, quoting: Quoting, depth: usize) -> Result<String> {
        let mut out = String::new();
        while depth <= MAX_DEPTH && out.len() <= MAX_EXPANDED_BYTES {
            match self.rest.next() {
                next if next == end => return Ok(out),
                None => {
                    return Err(invalid(format!(
                        "a closing {} is missing",
                        String::from_iter(end)
                    )));
                }
                Some('$') => out += &self.variable(depth)?,
                Some('\\') if quoting == Quoting::Bare => out.extend(self.rest.next()),
                Some('\\') => {
                    let special = |&next: &char| next == '$' || next == '\\' || Some(next) == end;
                    out.push(self.rest.next_if(special).unwrap_or('\\'));
                }
                Some('"') if quoting == Quoting::Bare => {
                    out += &self.until(Some('"'), Quoting::Double, depth + 1)?
                }
                Some('\'') if quoting == Quoting::Bare => {
                    out += &self.take(|character| character != '\'');
                    self.rest.next().ok_or_else(|| invalid("a closing ' is missing"))?;
                }
                Some(character) => out.push(character),
            }
        }
        Err(invalid("a value is over 1 MiB, or nested too deeply"))
    }

    fn take(&mut self, wanted: impl Fn(char) -> bool) -> String {
        std::iter::from_fn(|| self.rest.next_if(|&next| wanted(next))).collect()
    }

    fn variable(&mut self, depth: usize) -> Result<String> {
        let braced = self.rest.next_if_eq(&'{').is_some();
        let name = self.take(|character| character.is_alphanumeric() || character == '_');
        let value = self.variables.get(&name).cloned();
        if name.is_empty() {
            return if braced {
                Err(invalid("${ is not followed by a name"))
            } else {
                Ok("$".into())
            };
        }
        if !braced || self.rest.next_if_eq(&'}').is_some() {
            return Ok(value.unwrap_or_default());
        }
        let empty_is_unset = self.rest.next_if_eq(&':').is_some();
        let value = value.filter(|value| !(empty_is_unset && value.is_empty()));
        let operator = self.rest.next();
        let word = self.until(Some('}'), Quoting::Bare, depth + 1)?;
        match operator {
            Some('-') => Ok(value.unwrap_or(word)),
            Some('+') => Ok(value.map(|_| word).unwrap_or_default()),
            Some('?') => value.ok_or_else(|| invalid(format!("{name} is not set: {word}"))),
            _ => Err(invalid(format!(
                "${{{name}...}} supports only -, + and ?, each with or without a colon"
            ))),
        }
    }
}
