//! The two ways in which a request fails.

use anyhow::anyhow;
use warren_model::Code;

use crate::escape;

/// An error reply from the server. Its text may quote a guest.
#[derive(Debug, thiserror::Error)]
#[error("{}", indented(&.0.detail))]
pub struct Refused(pub warren_model::Error);

/// Indents later lines, so that text from a guest cannot pass for a message of ours.
fn indented(detail: &str) -> String {
    detail.split('\n').map(escape).collect::<Vec<_>>().join("\n    ")
}

#[derive(Debug, thiserror::Error)]
pub enum Unreached {
    #[error("{0}")]
    NotSent(String),
    /// The request may have taken effect.
    #[error("{0}")]
    NotAnswered(String),
}

impl From<reqwest::Error> for Unreached {
    fn from(error: reqwest::Error) -> Self {
        let server =
            error.url().map_or("the server".into(), |url| url.origin().ascii_serialization());
        let kind = if error.is_connect() { Self::NotSent } else { Self::NotAnswered };
        kind(format!("no answer from {server}: {}", anyhow!(error).root_cause()))
    }
}

pub fn code_of(error: &anyhow::Error) -> Option<Code> {
    error.downcast_ref::<Refused>().map(|refused| refused.0.code)
}
