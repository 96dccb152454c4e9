//! A validated `inject` rule, and which requests it applies to.

use http::header::AUTHORIZATION;
use http::{HeaderName, HeaderValue, Method};

use super::{Basic, Entry, Inject, Postgres};
use crate::limits;
use crate::name::Target;
use crate::secret::is_secret_name;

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
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct HeaderRule {
    pub name: HeaderName,
    pub credential: Credential,
    methods: Option<Vec<Method>>,
    path_prefix: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Credential {
    /// Pairs of text and the name of the secret that follows it, and then the closing text.
    Template(Vec<(String, String)>, String),
    Basic(Basic),
}

impl Injection {
    pub(super) fn check(rule: &Inject) -> Result<Self, String> {
        let mut host = rule.host.parse::<Entry>().map_err(|error| error.to_string())?;
        require(host.is_named(), "the host must be a name or *.domain")?;
        let action = match (&rule.value, &rule.basic, &rule.postgres) {
            (Some(value), None, None) => Action::Header(HeaderRule::check(rule, template(value)?)?),
            (None, Some(basic), None) => {
                let user = &basic.user;
                let is_valid = is_short_text(user) && !user.contains(':');
                require(is_valid, "basic.user must be short text without ':'")?;
                Action::Header(HeaderRule::check(rule, Credential::Basic(basic.clone()))?)
            }
            (None, None, Some(login)) => {
                let for_http =
                    rule.header.is_some() || rule.methods.is_some() || rule.path_prefix.is_some();
                require(!for_http, "postgres takes no header, methods or path_prefix")?;
                let is_valid = |text: &str| !text.is_empty() && is_short_text(text);
                let are_valid = is_valid(&login.user) && is_valid(&login.database);
                require(are_valid, "postgres.user and postgres.database must be short text")?;
                host.port.get_or_insert(POSTGRES_PORT);
                Action::Postgres(login.clone())
            }
            _ => return Err("give exactly one of value, basic and postgres".into()),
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
        match &self.action {
            Action::Header(rule) => Some(rule),
            Action::Postgres(_) => None,
        }
    }

    pub(crate) fn postgres(&self) -> Option<&Postgres> {
        match &self.action {
            Action::Header(_) => None,
            Action::Postgres(login) => Some(login),
        }
    }

    pub(crate) fn secrets(&self) -> Vec<&str> {
        match &self.action {
            Action::Postgres(login) => vec![&login.secret],
            Action::Header(rule) => match &rule.credential {
                Credential::Basic(basic) => vec![&basic.secret],
                Credential::Template(parts, _) => parts.iter().map(|(_, name)| &**name).collect(),
            },
        }
    }
}

impl HeaderRule {
    fn check(rule: &Inject, credential: Credential) -> Result<Self, String> {
        let name = match &rule.header {
            Some(text) => text.parse().map_err(|_| format!("{text:?} is not a header's name"))?,
            None => AUTHORIZATION,
        };
        require(!RESERVED_HEADERS.contains(&name.as_str()), &format!("{name} cannot be injected"))?;
        let method = |text: &String| {
            let is_word = text.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-');
            let parsed = text.to_ascii_uppercase().parse().ok().filter(|_| is_word);
            parsed.ok_or_else(|| format!("{text:?} is not a method"))
        };
        let methods: Option<Vec<Method>> =
            rule.methods.as_ref().map(|list| list.iter().map(method).collect()).transpose()?;
        require(!methods.as_ref().is_some_and(Vec::is_empty), "leave methods out to mean all")?;
        let is_prefix = |path: &str| {
            path.starts_with('/')
                && path.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#".contains(&byte))
                && is_plain_path(path)
        };
        require(
            rule.path_prefix.as_deref().is_none_or(is_prefix),
            "path_prefix must start with '/', and have no query, dot segment or encoded separator",
        )?;
        Ok(Self { name, credential, methods, path_prefix: rule.path_prefix.clone() })
    }

    /// `path` is as it will be forwarded, without its query.
    pub(crate) fn matches(&self, method: &Method, path: &str) -> bool {
        let is_within = |prefix: &str| {
            let ends_segment =
                |rest: &str| prefix.ends_with('/') || rest.is_empty() || rest.starts_with('/');
            path.strip_prefix(prefix).is_some_and(ends_segment) && is_plain_path(path)
        };
        self.methods.as_ref().is_none_or(|methods| methods.contains(method))
            && self.path_prefix.as_deref().is_none_or(is_within)
    }
}

/// Whether servers agree on this path's segments, however they decode and normalise it.
fn is_plain_path(path: &str) -> bool {
    path.split('/').all(|segment| {
        // Fails on overlong encodings. A '%' that is left may be decoded a second time.
        let Ok(decoded) = percent_encoding::percent_decode_str(segment).decode_utf8() else {
            return false;
        };
        // Some servers drop `;parameters` and trailing spaces before they normalise.
        let stem = decoded.split(';').next().unwrap_or_default().trim();
        !matches!(stem, "." | "..")
            && !decoded.contains(|c: char| c.is_control() || "/\\%".contains(c))
    })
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

fn is_short_text(text: &str) -> bool {
    text.len() <= 256 && !text.contains(char::is_control)
}

fn require(holds: bool, problem: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem.to_owned()) }
}
