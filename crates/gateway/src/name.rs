//! What a guest asks to reach. A name is parsed once, and that value is both matched and dialled.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

const LONGEST_NAME: usize = 253;
const LONGEST_LABEL: usize = 63;

/// A host name in canonical form: lower-case ASCII, with no trailing dot. No resolver can take
/// it for an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Name(Arc<str>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NameError {
    #[error("a name holds only letters, digits, '-', '_' and '.'")]
    Character,
    #[error("a name has at most 253 characters, and 1 to 63 between dots")]
    Length,
    #[error("a name cannot end in a number")]
    Numeric,
}

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether this is a subdomain of `parent`, at any depth.
    pub(crate) fn is_below(&self, parent: &Name) -> bool {
        self.0.strip_suffix(parent.as_str()).is_some_and(|rest| rest.ends_with('.'))
    }
}

impl FromStr for Name {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        // A character takes up to four bytes, and IDNA is quadratic in what it is given.
        if text.len() > 4 * LONGEST_NAME {
            return Err(NameError::Length);
        }
        let ascii = idna::domain_to_ascii(text).map_err(|_| NameError::Character)?;
        let name = ascii.strip_suffix('.').unwrap_or(&ascii);
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
            return Err(NameError::Character);
        }
        let fits = |label: &str| (1..=LONGEST_LABEL).contains(&label.len());
        if name.len() > LONGEST_NAME || !name.split('.').all(fits) {
            return Err(NameError::Length);
        }
        if name.rsplit('.').next().is_some_and(is_number) {
            return Err(NameError::Numeric);
        }
        Ok(Self(name.into()))
    }
}

/// The C library reads `2130706433` and `127.0x1` as addresses.
fn is_number(label: &str) -> bool {
    match label.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => label.bytes().all(|byte| byte.is_ascii_digit()),
    }
}

impl TryFrom<String> for Name {
    type Error = NameError;

    fn try_from(text: String) -> Result<Self, NameError> {
        text.parse()
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.as_str().to_owned()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Host {
    Name(Name),
    Address(Ipv4Addr),
}

impl FromStr for Host {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        text.parse().map(Self::Address).or_else(|_| text.parse().map(Self::Name))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Target {
    pub host: Host,
    pub port: u16,
}

impl Target {
    pub(crate) fn has_web_port(&self) -> bool {
        matches!(self.port, 80 | 443)
    }

    /// The narrowest usual `allow` entry that covers this target.
    pub(crate) fn entry(&self) -> String {
        match &self.host {
            Host::Name(name) if self.has_web_port() => name.to_string(),
            _ => self.to_string(),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// Splits `host` or `host:port`. The port is plain decimal, and not zero.
pub(crate) fn split_port(text: &str) -> Option<(&str, Option<u16>)> {
    let Some((host, port)) = text.split_once(':') else { return Some((text, None)) };
    let number = port.parse().ok().filter(|&number| number != 0 && !port.starts_with('+'))?;
    Some((host, Some(number)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn international_names_become_ascii() {
        assert_eq!("Bücher。Example.".parse::<Name>().unwrap().as_str(), "xn--bcher-kva.example");
    }

    #[test]
    fn what_a_resolver_could_misread_is_not_a_name() {
        let long = "a".repeat(64);
        let texts = ["", ".", "a..b", "a.b..", "a b", "a\0.b", "a/b", "a@b", "a%2eb", "*.a", &long];
        for text in texts.into_iter().chain(["2130706433", "127.1", "0x7f.0X1", "１.２"]) {
            assert!(text.parse::<Name>().is_err(), "{text:?}");
        }
    }

    proptest! {
        #[test]
        fn case_and_a_trailing_dot_make_no_difference(text in "([a-w0-9_-]{1,9}\\.){0,4}[a-w]{1,9}") {
            let name: Name = format!("{}.", text.to_uppercase()).parse().unwrap();
            prop_assert_eq!(name.as_str(), text);
        }

        #[test]
        fn a_parsed_name_is_canonical(text in "[a-zA-Z0-9.ßüİ。\u{ad}\0 :-]{0,12}|\\PC{0,8}") {
            crate::fuzzing::name(&text);
        }
    }
}
