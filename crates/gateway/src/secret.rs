//! Where secrets come from. The gateway asks for one each time it needs it, and keeps none.

use std::fmt;

use async_trait::async_trait;
use tokio::time::timeout;

use crate::limits;
use crate::name::Target;
use crate::policy::Entry;
use crate::verdict::{Reason, Verdict};

/// The secrets that one sandbox may use.
#[async_trait]
pub trait Secrets: Send + Sync {
    async fn get(&self, name: &str) -> Result<Secret, SecretError>;
}

#[derive(Clone, Debug)]
pub struct Secret {
    pub value: SecretValue,
    /// The only hosts that the secret may be sent to, or `None` for any that a policy names. An
    /// entry without a port covers every port.
    pub hosts: Option<Vec<Entry>>,
}

/// Carries no text, so that no value can reach a log or a guest through it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SecretError {
    #[error("does not exist")]
    NotFound,
    #[error("cannot be read now")]
    Unavailable,
}

/// A value that cannot be printed, serialised or read back from outside this crate.
#[derive(Clone)]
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

/// Whether `text` is a valid secret, which must fit in an HTTP header.
pub fn is_secret_value(text: &str) -> bool {
    !text.trim().is_empty() && text.len() <= limits::VALUE_BYTES && !text.contains(char::is_control)
}

fn refusal(reason: Reason, name: &str, why: impl fmt::Display) -> Verdict {
    Verdict::new(reason, format!("secret {name} {why}"))
}

pub(crate) async fn fetch(secrets: &dyn Secrets, name: &str) -> Result<Secret, Verdict> {
    let secret = timeout(limits::HANDSHAKE_TIME, secrets.get(name))
        .await
        .unwrap_or(Err(SecretError::Unavailable))
        .map_err(|error| refusal(Reason::SecretUnavailable, name, error))?;
    if !is_secret_value(secret.value.expose()) {
        let why = "is empty, is too long, or has a control character such as a newline";
        return Err(refusal(Reason::SecretUnavailable, name, why));
    }
    Ok(secret)
}

impl Secret {
    pub(crate) fn check_target(&self, name: &str, target: &Target) -> Result<(), Verdict> {
        match &self.hosts {
            Some(hosts) if !hosts.iter().any(|host| host.covers(target)) => {
                Err(refusal(Reason::SecretHostMismatch, name, "may not go to this host"))
            }
            _ => Ok(()),
        }
    }
}
