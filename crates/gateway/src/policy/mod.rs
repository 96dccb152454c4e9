//! The network policy: the document that users write, and [`Rules`], its checked form.
//! Nothing here does I/O.

mod entry;
mod injection;
mod rules;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use entry::{Entry, EntryError};
pub(crate) use injection::{Credential, Injection};
pub use rules::Rules;
pub(crate) use rules::{Grant, Handling};

/// What a sandbox may reach. The empty policy refuses everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = NetworkPolicy)]
pub struct Policy {
    /// Names, `*.domain`, addresses, ranges or `*`, each with an optional `:port`. A name
    /// without a port means 80 and 443.
    pub allow: Vec<String>,
    /// Wins over `allow`. An entry without a port means every port.
    pub deny: Vec<String>,
    /// Allowed names whose TLS is not terminated. Weaker: only the handshake's name is checked.
    pub passthrough: Vec<String>,
    /// Credentials that are added outside the guest. A rule does not itself allow its host.
    pub inject: Vec<Inject>,
}

/// A credential for a host. Give exactly one of `value`, `basic` and `postgres`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Inject {
    /// A name or `*.domain`, with an optional `:port`.
    pub host: String,
    /// The header to set, `Authorization` by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub header: Option<String>,
    /// The header's value, in which `${secret:NAME}` stands for a secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub basic: Option<Basic>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub postgres: Option<Postgres>,
    /// An environment variable that gets a placeholder in the guest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub env: Option<String>,
    /// Only requests with one of these methods get the header.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub methods: Option<Vec<String>>,
    /// Only requests at or below this path get the header.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_prefix: Option<String>,
}

/// HTTP Basic authentication, as git uses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Basic {
    pub user: String,
    /// The name of the secret that holds the password.
    pub secret: String,
}

/// A PostgreSQL login, which the gateway performs for the guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Postgres {
    pub user: String,
    /// The name of the secret that holds the password.
    pub secret: String,
    pub database: String,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{list}[{index}] ({entry:?}): {problem}")]
pub struct PolicyError {
    /// `allow`, `deny`, `passthrough` or `inject`.
    pub list: &'static str,
    pub index: usize,
    /// The entry as written, or an `inject` rule's host.
    pub entry: String,
    pub problem: String,
}
