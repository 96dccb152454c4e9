//! A validated `inject` rule, and which requests it applies to.

use http::header::AUTHORIZATION;
use http::{HeaderName, HeaderValue};
use russh::keys::PublicKey;
use warren_model::{Aws, Basic, Inject, Postgres, Ssh};

use super::check::{is_short_text, named_host, require};
use super::entry::Entry;
use super::filter::Filter;
use crate::limits;
use crate::name::Target;
use crate::secret::is_secret_name;

const SSH_PORT: u16 = 22;
const POSTGRES_PORT: u16 = 5432;

/// Headers that frame or route a request, or that scrubbing depends on.
const RESERVED_HEADERS: [&str; 13] = [
    "accept-encoding",
    "connection",
    "content-length",
    "expect",
    "grpc-accept-encoding",
    "host",
    "keep-alive",
    "range",
    "sec-websocket-extensions",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Injection {
    pub host: Entry,
    action: Action,
}

#[derive(Debug, PartialEq, Eq)]
enum Action {
    Header(HeaderRule),
    Postgres(Postgres),
    Aws(AwsRule),
    Ssh(SshRule),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct AwsRule {
    pub settings: Aws,
    pub access_key_id: Credential,
    pub filter: Filter,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct SshRule {
    pub user: String,
    pub secret: String,
    pub host_key: PublicKey,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct HeaderRule {
    pub name: HeaderName,
    pub credential: Credential,
    pub filter: Filter,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Credential {
    /// Pairs of text and the name of the secret that follows it, and then the closing text.
    Template(Vec<(String, String)>, String),
    Basic(Basic),
}

impl Injection {
    pub(super) fn check(rule: &Inject) -> Result<Self, String> {
        let mut host = named_host(&rule.host)?;
        let action = match (&rule.value, &rule.basic, &rule.postgres, &rule.aws, &rule.ssh) {
            (Some(value), None, None, None, None) => {
                Action::Header(HeaderRule::check(rule, template(value)?)?)
            }
            (None, Some(basic), None, None, None) => {
                let user = &basic.user;
                let is_valid = is_short_text(user) && !user.contains(':');
                require(is_valid, "basic.user must be short text without ':'")?;
                Action::Header(HeaderRule::check(rule, Credential::Basic(basic.clone()))?)
            }
            (None, None, Some(login), None, None) => {
                require(!is_for_http(rule), "postgres takes no header, methods or path_prefix")?;
                let are_valid = is_word(&login.user) && is_word(&login.database);
                require(are_valid, "postgres.user and postgres.database must be short text")?;
                host.port.get_or_insert(POSTGRES_PORT);
                Action::Postgres(login.clone())
            }
            (None, None, None, Some(aws), None) => Action::Aws(AwsRule::check(rule, aws)?),
            (None, None, None, None, Some(ssh)) => {
                require(!is_for_http(rule), "ssh takes no header, methods or path_prefix")?;
                host.port.get_or_insert(SSH_PORT);
                Action::Ssh(SshRule::check(ssh)?)
            }
            _ => return Err("give exactly one of value, basic, postgres, aws and ssh".into()),
        };
        let is_variable = |name: &str| {
            is_short_text(name)
                && name.starts_with(|c: char| !c.is_ascii_digit())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        require(rule.env.as_deref().is_none_or(is_variable), "env is not a variable's name")?;
        let injection = Self { host, action };
        match injection.secrets().into_iter().find(|name| !is_secret_name(name)) {
            Some(name) => Err(format!("{name:?} is not a secret's name")),
            None => Ok(injection),
        }
    }

    /// Whether this is a rule for the target's port as well as its host.
    pub(crate) fn is_for(&self, target: &Target) -> bool {
        self.host.opens(target)
    }

    pub(crate) fn header(&self) -> Option<&HeaderRule> {
        if let Action::Header(rule) = &self.action { Some(rule) } else { None }
    }

    pub(crate) fn postgres(&self) -> Option<&Postgres> {
        if let Action::Postgres(login) = &self.action { Some(login) } else { None }
    }

    pub(crate) fn aws(&self) -> Option<&AwsRule> {
        if let Action::Aws(rule) = &self.action { Some(rule) } else { None }
    }

    pub(crate) fn ssh(&self) -> Option<&SshRule> {
        if let Action::Ssh(rule) = &self.action { Some(rule) } else { None }
    }

    pub(crate) fn secrets(&self) -> Vec<&str> {
        match &self.action {
            Action::Header(rule) => rule.credential.secrets(),
            Action::Postgres(Postgres { secret, .. }) | Action::Ssh(SshRule { secret, .. }) => {
                vec![secret]
            }
            Action::Aws(AwsRule { settings, access_key_id, .. }) => {
                let named = [&settings.secret].into_iter().chain(&settings.session_token);
                named.map(String::as_str).chain(access_key_id.secrets()).collect()
            }
        }
    }
}

impl Credential {
    fn secrets(&self) -> Vec<&str> {
        match self {
            Self::Basic(basic) => vec![&basic.secret],
            Self::Template(parts, _) => parts.iter().map(|(_, name)| &**name).collect(),
        }
    }
}

fn is_for_http(rule: &Inject) -> bool {
    rule.header.is_some() || rule.methods.is_some() || rule.path_prefix.is_some()
}

fn is_word(text: &str) -> bool {
    !text.is_empty() && is_short_text(text)
}

impl AwsRule {
    fn check(rule: &Inject, aws: &Aws) -> Result<Self, String> {
        require(rule.header.is_none(), "aws takes no header")?;
        require(is_word(&aws.access_key_id), "aws.access_key_id must be short text")?;
        let is_letter = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        let is_service = |name: &String| is_word(name) && name.chars().all(is_letter);
        require(
            !aws.services.is_empty() && aws.services.iter().all(is_service),
            "aws.services must name each service to sign for, in lower case, as in [\"s3\"]",
        )?;
        let filter = Filter::check(&rule.methods, &rule.path_prefix)?;
        Ok(Self { access_key_id: template(&aws.access_key_id)?, settings: aws.clone(), filter })
    }
}

impl SshRule {
    fn check(Ssh { user, secret, host_key }: &Ssh) -> Result<Self, String> {
        require(is_word(user), "ssh.user must be short text")?;
        // ssh-keyscan and known_hosts put the host's name first.
        let without_name = host_key.trim().split_once(' ').unwrap_or_default().1;
        let parsed = host_key.trim().parse().or_else(|_| without_name.parse());
        let host_key = parsed.map_err(|_| {
            "ssh.host_key must be one public key, as in \"ssh-ed25519 AAAA...\", not a fingerprint"
        })?;
        Ok(Self { user: user.clone(), secret: secret.clone(), host_key })
    }
}

impl HeaderRule {
    fn check(rule: &Inject, credential: Credential) -> Result<Self, String> {
        let name = match &rule.header {
            Some(text) => text.parse().map_err(|_| format!("{text:?} is not a header's name"))?,
            None => AUTHORIZATION,
        };
        require(!RESERVED_HEADERS.contains(&name.as_str()), &format!("{name} cannot be injected"))?;
        Ok(Self { name, credential, filter: Filter::check(&rule.methods, &rule.path_prefix)? })
    }
}

fn template(value: &str) -> Result<Credential, String> {
    let is_header = value.len() <= limits::VALUE_BYTES && HeaderValue::from_str(value).is_ok();
    require(is_header, "value is too long, or has a character that is not printable ASCII")?;
    let (mut parts, mut rest) = (Vec::new(), value);
    while let Some((text, reference)) = rest.split_once("${") {
        let (name, after) = reference
            .strip_prefix("secret:")
            .and_then(|reference| reference.split_once('}'))
            .ok_or("in value, write a secret as ${secret:NAME}")?;
        parts.push((text.to_owned(), name.to_owned()));
        rest = after;
    }
    Ok(Credential::Template(parts, rest.to_owned()))
}
