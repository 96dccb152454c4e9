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
    /// Hosts for which each request, or else each connection, waits for a person. An entry without
    /// a port means every port. It wins over `allow`, unless that entry is more specific.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ask: Vec<String>,
    /// How long a person has to decide. 300 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1, maximum = 86400)]
    pub ask_timeout_s: Option<u32>,
    /// Wins over `allow` and `ask`. An entry without a port means every port.
    pub deny: Vec<String>,
    /// Allowed names whose TLS is not terminated. Weaker: only the handshake's name is checked.
    pub passthrough: Vec<String>,
    /// Credentials that are added outside the guest. A rule does not itself allow its host.
    pub inject: Vec<Inject>,
    /// The first rule that matches decides. A host that has rules is refused whatever matches none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub requests: Vec<RequestRule>,
    /// A host that has grants serves only those repositories.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub git: Vec<GitGrant>,
}

/// What may be asked of an allowed host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RequestRule {
    /// A name or `*.domain`, with an optional `:port`.
    pub host: String,
    /// All by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub methods: Option<Vec<String>>,
    /// Matches this path and those below it. All by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_prefix: Option<String>,
    pub action: RequestAction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RequestAction {
    Allow,
    Ask,
    Deny,
}

/// A repository on an allowed host, over HTTPS and SSH.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct GitGrant {
    /// A name or `*.domain`, with an optional `:port`.
    pub host: String,
    /// Its path, as in `team/app`. The last part may be `*`.
    pub repository: String,
    /// The refs that may be pushed to, as in `refs/heads/agent/*`. With none it is read-only.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub push: Vec<String>,
    /// Whether those refs may also be deleted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub delete: bool,
}

impl Policy {
    /// Whether anything can be held for approval.
    pub fn may_ask(&self) -> bool {
        !self.ask.is_empty() || self.requests.iter().any(|rule| rule.action == RequestAction::Ask)
    }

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

/// A credential for a host. Give exactly one of `value`, `basic`, `postgres`, `aws` and `ssh`.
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub aws: Option<Aws>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ssh: Option<Ssh>,
    /// An environment variable that gets a placeholder in the guest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub env: Option<String>,
    /// Only requests with one of these methods get the header or the signature.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub methods: Option<Vec<String>>,
    /// Only requests at or below this path get the header or the signature.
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

/// An AWS key, with which the gateway signs what the guest signed with its placeholders.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Aws {
    /// The id itself, or `${secret:NAME}` for one that changes.
    pub access_key_id: String,
    /// The name of the secret that holds the secret access key.
    pub secret: String,
    /// The name of the secret that holds the session token of a temporary key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session_token: Option<String>,
    /// The only services to sign for, by their signing names, such as `s3`.
    pub services: Vec<String>,
}

/// An SSH login, which the gateway performs for the guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Ssh {
    pub user: String,
    /// The name of the secret that holds the private key.
    pub secret: String,
    /// The host's public key, as in `ssh-ed25519 AAAA...`.
    pub host_key: String,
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

/// The stable reason of a decision. All but the first four are refusals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = NetworkReason)]
pub enum Reason {
    Allowed,
    Injected,
    NotInjected,
    Approved,
    NotAllowed,
    Denied,
    Revoked,
    ApprovalDenied,
    ApprovalExpired,
    ApprovalLimit,
    GitRefused,
    AwsRefused,
    SshRefused,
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
    UpstreamHostKey,
    UpstreamFailed,
    InternalError,
}

impl Reason {
    pub fn is_allowed(self) -> bool {
        matches!(self, Self::Allowed | Self::Injected | Self::NotInjected | Self::Approved)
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
