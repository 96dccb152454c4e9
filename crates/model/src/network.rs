//! What a sandbox may reach, and what its gateway decided. The gateway checks a policy's entries.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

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

impl Policy {
    /// What `NAME@HOST` stands for: the host is allowed and is sent the secret as a bearer token,
    /// and the guest has a placeholder in the variable `NAME`, in capitals.
    pub fn send_secret(&mut self, name: &str, host: &str) {
        if !self.allow.iter().any(|entry| entry == host) {
            self.allow.push(host.into());
        }
        let variable = name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let lead = if name.starts_with(|c: char| c.is_ascii_digit()) { "_" } else { "" };
        self.inject.push(Inject {
            host: host.into(),
            value: Some(format!("Bearer ${{secret:{name}}}")),
            env: Some(format!("{lead}{variable}")),
            ..Inject::default()
        });
    }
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

/// What a decision was about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = NetworkDecisionKind)]
pub enum DecisionKind {
    Dns,
    Connection,
    Request,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = NetworkDecision)]
pub struct Decision {
    pub seq: u64,
    #[schema(value_type = String, format = DateTime)]
    pub time: Timestamp,
    pub kind: DecisionKind,
    pub host: String,
    /// Absent for DNS.
    pub port: Option<u16>,
    pub allowed: bool,
    pub reason: Reason,
    /// The entry of the policy that decided.
    pub rule: Option<String>,
    /// The `allow` entry that would permit what was refused.
    pub allow: Option<String>,
    /// For people. It may quote the guest, and has no control characters.
    pub detail: String,
}

/// The stable reason of a decision. All but the first two are refusals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = NetworkReason)]
pub enum Reason {
    Allowed,
    Injected,
    NotAllowed,
    Denied,
    Revoked,
    InternalAddress,
    UnknownAddress,
    InvalidName,
    SniMismatch,
    HostMismatch,
    UnsupportedProtocol,
    UnsupportedRequest,
    SecretUnavailable,
    SecretHostMismatch,
    Unscrubbable,
    ConnectionLimit,
    GuestHandshake,
    UpstreamUnreachable,
    UpstreamTls,
    UpstreamFailed,
    InternalError,
}

impl Reason {
    pub fn is_allowed(self) -> bool {
        matches!(self, Self::Allowed | Self::Injected)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// A stretch of a sandbox's decisions, oldest first.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NetworkLog {
    pub items: Vec<Decision>,
    /// Pass it as `cursor` for what comes next. Always set, since the log may grow.
    pub next_cursor: String,
    /// How many decisions after the given cursor had already been dropped.
    pub missed: u64,
}
