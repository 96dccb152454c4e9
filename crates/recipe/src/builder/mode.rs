//! File modes, as `chmod` takes them: `644`, or `u=rwX,go=rX`.

use std::str::FromStr;

use serde::Serialize;
use warren_model::{Error, Result};

use crate::streams::invalid;

/// Bounds the clauses of a symbolic mode, since each is applied to every file.
const MAX_CHANGES: usize = 32;

#[derive(Clone, Serialize)]
#[serde(untagged)]
pub(super) enum Mode {
    Octal(u32),
    Symbolic(Vec<Change>),
}

#[derive(Clone, Serialize)]
pub(super) struct Change {
    /// The mask of the classes (`u`, `g`, `o`) that the clause names.
    classes: u32,
    operator: char,
    letters: String,
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mode = octal(text).ok().map(Self::Octal).or_else(|| changes(text).map(Self::Symbolic));
        mode.ok_or_else(|| invalid(format!("{text:?} is not a mode, such as 755 or u=rwX,go=rX")))
    }
}

pub(super) fn octal(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o7777);
    mode.ok_or_else(|| invalid(format!("{text:?} is not an octal mode, such as 755")))
}

fn changes(text: &str) -> Option<Vec<Change>> {
    const OPERATORS: [char; 3] = ['+', '-', '='];
    let mut changes = Vec::new();
    for clause in text.split(',') {
        let (who, rest) = clause.split_at(clause.find(OPERATORS)?);
        let mut classes = if who.is_empty() { 0o7777 } else { 0 };
        for class in who.chars() {
            classes |= [0o4700, 0o2070, 0o1007, 0o7777]["ugoa".find(class)?];
        }
        let operators = rest.chars().filter(|it| OPERATORS.contains(it));
        for (operator, letters) in operators.zip(rest.split(OPERATORS).skip(1)) {
            let is_valid = matches!(letters, "u" | "g" | "o")
                || letters.len() <= 6 && letters.chars().all(|it| "rwxXst".contains(it));
            if !is_valid || changes.len() == MAX_CHANGES {
                return None;
            }
            changes.push(Change { classes, operator, letters: letters.into() });
        }
    }
    Some(changes)
}

impl Mode {
    pub(super) fn apply(&self, old: u32, is_directory: bool) -> u32 {
        match self {
            Self::Octal(mode) => *mode,
            Self::Symbolic(changes) => {
                changes.iter().fold(old, |mode, change| change.apply(mode, is_directory))
            }
        }
    }
}

impl Change {
    fn apply(&self, mode: u32, is_directory: bool) -> u32 {
        let bits_of = |letter| match letter {
            'r' => 0o444,
            'w' => 0o222,
            'x' => 0o111,
            'X' if is_directory || mode & 0o111 != 0 => 0o111,
            's' => 0o6000,
            't' => 0o1000,
            'u' => (mode >> 6 & 7) * 0o111,
            'g' => (mode >> 3 & 7) * 0o111,
            'o' => (mode & 7) * 0o111,
            _ => 0,
        };
        let bits =
            self.letters.chars().fold(0, |bits, letter| bits | bits_of(letter)) & self.classes;
        match self.operator {
            '+' => mode | bits,
            '-' => mode & !bits,
            _ => mode & !self.classes | bits,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn letters_change_a_mode_as_chmod_does() {
        for (text, old, is_directory, new) in [
            ("+x", 0o644, false, 0o755),
            ("u=rwX,go=rX", 0o600, false, 0o644),
            ("u=rwX,go=rX", 0o700, false, 0o755),
            ("u=rwX,go=rX", 0o600, true, 0o755),
            ("g=u", 0o640, false, 0o660),
            ("a-w+t,u+s", 0o666, false, 0o5444),
            ("o=", 0o777, false, 0o770),
            ("0440", 0o777, true, 0o440),
        ] {
            assert_eq!(text.parse::<Mode>().unwrap().apply(old, is_directory), new, "{text}");
        }
        for bad in ["", "u", "888", "17777", "z+x", "u+q", "u+x,", "g=ur", "é=r"] {
            assert!(bad.parse::<Mode>().is_err(), "{bad}");
        }
    }
}
