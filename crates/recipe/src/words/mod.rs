//! A Dockerfile's quoting and variable expansion. Pure.

mod trim;

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use warren_model::Result;

use crate::streams::invalid;

pub(crate) type Variables = BTreeMap<String, String>;

const MAX_DEPTH: usize = 32;
/// Bounds expansion, since a variable can double in size at each step.
pub(crate) const MAX_EXPANDED_BYTES: usize = 1 << 20;

/// The word that expands to exactly `text`.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

pub(crate) fn expand(word: &str, variables: &Variables) -> Result<String> {
    Expander { rest: word.chars().peekable(), variables }.until(None, Quoting::Bare, 0)
}

pub(crate) fn expand_optional(
    word: &Option<String>,
    variables: &Variables,
) -> Result<Option<String>> {
    word.as_ref().map(|word| expand(word, variables)).transpose()
}

/// Expands variables as in a here-document, where quotes are plain text.
pub(crate) fn expand_text(text: &str, variables: &Variables) -> Result<String> {
    Expander { rest: text.chars().peekable(), variables }.until(None, Quoting::Text, 0)
}

/// Splits at white space that is not quoted or escaped. The words keep their quotes.
pub(crate) fn split(text: &str) -> impl Iterator<Item = &str> {
    split_with(text, Escape::Backslash)
}

pub(crate) fn split_with(text: &str, escape: Escape) -> impl Iterator<Item = &str> {
    let (mut quote, mut escaped) = (None, false);
    let ends_word = move |character: char| {
        match (character, quote) {
            _ if escaped => escaped = false,
            (_, None | Some('"')) if character == escape.character() => escaped = true,
            ('"' | '\'', None) => quote = Some(character),
            (_, None) => return character.is_whitespace(),
            (_, Some(open)) if open == character => quote = None,
            _ => {}
        }
        false
    };
    text.split(ends_word).filter(|word| !word.is_empty())
}

/// A Dockerfile's escape character.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Escape {
    Backslash,
    Backtick,
}

impl Escape {
    pub(crate) fn character(self) -> char {
        if self == Self::Backtick { '`' } else { '\\' }
    }

    /// Rewrites words to mean the same with backslashes, the only escape in a recipe.
    pub(crate) fn to_backslashes(self, text: &str) -> String {
        if self == Self::Backslash {
            return text.into();
        }
        let (mut rest, mut quote, mut out) = (text.chars().peekable(), None, String::new());
        while let Some(character) = rest.next() {
            match (character, quote) {
                ('\\', None | Some('"')) => out += r"\\",
                ('`', None) => out.extend(rest.next().into_iter().flat_map(|next| ['\\', next])),
                ('`', Some('"')) => match rest.next_if(|next| "\"$`".contains(*next)) {
                    None | Some('`') => out.push('`'),
                    Some(special) => out.extend(['\\', special]),
                },
                _ => {
                    if quote == Some(character) {
                        quote = None;
                    } else if matches!(character, '"' | '\'') {
                        quote = quote.or(Some(character));
                    }
                    out.push(character);
                }
            }
        }
        out
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Quoting {
    Bare,
    Double,
    Text,
    /// Like `Bare`, but backslashes are kept for the matcher, and a slash may end the pattern.
    Pattern {
        ends_at_slash: bool,
    },
}

struct Expander<'a> {
    rest: Peekable<Chars<'a>>,
    variables: &'a Variables,
}

impl Expander<'_> {
    fn until(&mut self, end: Option<char>, quoting: Quoting, depth: usize) -> Result<String> {
        let mut out = String::new();
        while depth <= MAX_DEPTH && out.len() <= MAX_EXPANDED_BYTES {
            let is_bare = matches!(quoting, Quoting::Bare | Quoting::Pattern { .. });
            if let Quoting::Pattern { ends_at_slash } = quoting
                && self.rest.peek().is_some_and(|&next| next == '}' || ends_at_slash && next == '/')
            {
                return Ok(out);
            }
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
                Some('\\') if is_bare => out.extend(['\\'].into_iter().chain(self.rest.next())),
                Some('\\') => {
                    let special = |&next: &char| next == '$' || next == '\\' || Some(next) == end;
                    out.push(self.rest.next_if(special).unwrap_or('\\'));
                }
                Some('"') if is_bare => {
                    out += &self.until(Some('"'), Quoting::Double, depth + 1)?
                }
                Some('\'') if is_bare => {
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
        if let Some(operator) = self.rest.next_if(|next| "#%/".contains(*next)) {
            return self.trim(&value.unwrap_or_default(), operator, depth + 1);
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
                "${{{name}...}} takes only -, +, ?, :-, :+, :?, #, ##, %, %%, / and //, as in Docker"
            ))),
        }
    }

    fn trim(&mut self, value: &str, operator: char, depth: usize) -> Result<String> {
        let is_doubled = self.rest.next_if_eq(&operator).is_some();
        let quoting = Quoting::Pattern { ends_at_slash: operator == '/' };
        let pattern = self.until(Some('}'), quoting, depth)?;
        self.rest.next_if_eq(&'/');
        let replacement = self.until(Some('}'), Quoting::Bare, depth)?;
        match operator {
            '#' => trim::remove_prefix(value, &pattern, is_doubled),
            '%' => trim::remove_suffix(value, &pattern, is_doubled),
            _ => trim::replace(value, &pattern, &replacement, is_doubled),
        }
    }
}
