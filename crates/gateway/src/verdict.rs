//! The outcome of a gateway decision, with a stable reason that programs may rely on.

use std::fmt;

use http::StatusCode;
use serde::{Deserialize, Serialize};
pub(crate) use warren_model::{DecisionKind as Kind, Reason};

use crate::limits;

/// What is logged of a decision, and told to the guest if it is a refusal. Never holds a secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Verdict {
    pub reason: Reason,
    /// The entry of the policy that decided.
    pub rule: Option<String>,
    /// The `allow` entry that would permit what was refused.
    pub allow: Option<String>,
    pub detail: String,
}

impl Verdict {
    pub(crate) fn new(reason: Reason, detail: impl fmt::Display) -> Self {
        let printable = |c: char| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c };
        let detail = detail.to_string().chars().take(limits::DETAIL_CHARS).map(printable).collect();
        Self { reason, rule: None, allow: None, detail }
    }

    pub(crate) fn not_allowed(entry: String) -> Self {
        let verdict = Self::new(Reason::NotAllowed, "the network policy does not allow it");
        Self { allow: Some(entry), ..verdict }
    }

    /// 502 where the policy permits a request that could not be carried out, and otherwise 403.
    pub(crate) fn status(&self) -> StatusCode {
        match self.reason {
            Reason::SecretUnavailable
            | Reason::Unscrubbable
            | Reason::UpstreamUnreachable
            | Reason::UpstreamTls
            | Reason::UpstreamHostKey
            | Reason::UpstreamFailed
            | Reason::InternalError => StatusCode::BAD_GATEWAY,
            _ => StatusCode::FORBIDDEN,
        }
    }

    pub(crate) fn by(self, rule: impl fmt::Display) -> Self {
        Self { rule: Some(rule.to_string()), ..self }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.reason, self.detail)?;
        if let Some(rule) = &self.rule {
            write!(f, " (rule {rule})")?;
        }
        if let Some(entry) = &self.allow {
            write!(f, "; it needs --allow {entry}")?;
        }
        Ok(())
    }
}
