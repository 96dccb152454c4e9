//! Secrets, and what makes one usable.

use std::fmt;

use russh::keys::{self, PrivateKey};
use serde::{Deserialize, Serialize};

use crate::limits;
use crate::name::Target;
use crate::policy::Entry;
use crate::verdict::{Reason, Verdict};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Secret {
    pub value: SecretValue,
    /// The only hosts that the secret may be sent to, or `None` for any that a policy names. An
    /// entry without a port covers every port.
    pub hosts: Option<Vec<Entry>>,
}

/// Carries no text, so that no value can reach a log or a guest through it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum SecretError {
    #[error("does not exist")]
    NotFound,
    #[error("cannot be read now")]
    Unavailable,
}

/// A value that cannot be printed.
#[derive(Clone, Serialize, Deserialize)]
pub struct SecretValue(String);

impl SecretValue {
    pub fn new(value: impl Into<String>) -> Self {
        Self(value.into())
    }

    pub(crate) fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for SecretValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SecretValue(..)")
    }
}

/// Whether a policy can refer to a secret by this name.
pub fn is_secret_name(name: &str) -> bool {
    (1..=128).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

/// A secret is one line, which fits in an HTTP header, or else an SSH private key.
pub fn check_secret_value(text: &str) -> Result<(), &'static str> {
    match check_line(text) {
        Err(HAS_LINE_BREAK) if text.contains("PRIVATE KEY-----") => private_key(text).map(drop),
        checked => checked,
    }
}

const HAS_LINE_BREAK: &str = "has a line break, which only an SSH private key may";

fn check_line(text: &str) -> Result<(), &'static str> {
    match text {
        _ if text.trim().is_empty() => Err("is blank"),
        _ if text.len() > limits::VALUE_BYTES => Err("is over 16 KiB"),
        _ if text.contains(['\r', '\n']) => Err(HAS_LINE_BREAK),
        _ if text.contains(char::is_control) => Err("has a control character, such as a tab"),
        _ => Ok(()),
    }
}

fn private_key(text: &str) -> Result<PrivateKey, &'static str> {
    // A key that was pasted is often indented.
    let lines = Vec::from_iter(text.lines().map(str::trim)).join("\n");
    keys::decode_secret_key(&lines, None).map_err(|error| {
        if matches!(error, keys::Error::KeyIsEncrypted) || text.contains("ENCRYPTED") {
            "is a private key with a passphrase; remove that with `ssh-keygen -p`"
        } else {
            "is not a whole Ed25519, ECDSA or RSA private key"
        }
    })
}

pub(crate) fn refusal(reason: Reason, name: &str, why: impl fmt::Display) -> Verdict {
    Verdict::new(reason, format!("secret {name} {why}"))
}

impl Secret {
    /// The secret, if it can be a token or a password.
    pub(crate) fn single_line(self, name: &str) -> Result<Self, Verdict> {
        let checked = check_line(self.value.expose());
        checked.map(|()| self).map_err(|why| refusal(Reason::SecretUnavailable, name, why))
    }

    pub(crate) fn private_key(&self, name: &str) -> Result<PrivateKey, Verdict> {
        private_key(self.value.expose())
            .map_err(|why| refusal(Reason::SecretUnavailable, name, why))
    }

    pub(crate) fn check_target(&self, name: &str, target: &Target) -> Result<(), Verdict> {
        match &self.hosts {
            Some(hosts) if !hosts.iter().any(|host| host.covers(target)) => {
                Err(refusal(Reason::SecretHostMismatch, name, "may not go to this host"))
            }
            _ => Ok(()),
        }
    }
}
