//! One entry of a list of hosts.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::address;
use crate::name::{Host, Name, NameError, Target, split_port};

/// `*`, a name, `*.domain`, an address or a range, with an optional `:port`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Entry {
    pub(super) hosts: Hosts,
    pub(super) port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Hosts {
    Any,
    Exact(Name),
    Below(Name),
    Range(IpNet),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EntryError {
    #[error("give a host, not a URL")]
    Url,
    #[error("a port is a number from 1 to 65535")]
    Port,
    #[error("a range is an address and a prefix length, as in 203.0.113.0/24")]
    Range,
    #[error("a wildcard is \"*\" alone, or a leading \"*.\"")]
    Wildcard,
    #[error(transparent)]
    Name(#[from] NameError),
}

impl Entry {
    /// Whether the host matches, and the port too if the entry has one.
    pub(crate) fn covers(&self, target: &Target) -> bool {
        self.covers_host(&target.host) && self.covers_port(target.port)
    }

    pub(super) fn covers_port(&self, port: u16) -> bool {
        self.port.is_none_or(|own| own == port)
    }

    pub(super) fn covers_host(&self, host: &Host) -> bool {
        match (&self.hosts, host) {
            (Hosts::Any, _) => true,
            (Hosts::Exact(own), Host::Name(name)) => own == name,
            (Hosts::Below(parent), Host::Name(name)) => name.is_below(parent),
            (_, Host::Address(address)) => self.covers_address((*address).into()),
            (Hosts::Range(_), Host::Name(_)) => false,
        }
    }

    pub(super) fn covers_address(&self, address: IpAddr) -> bool {
        matches!(&self.hosts, Hosts::Range(range) if address::within(range, address))
    }

    /// Like [`Entry::covers`], but a name without a port stands only for the web's ports.
    pub(super) fn opens(&self, target: &Target) -> bool {
        self.covers(target) && (self.port.is_some() || !self.is_named() || target.has_web_port())
    }

    pub(super) fn is_named(&self) -> bool {
        matches!(self.hosts, Hosts::Exact(_) | Hosts::Below(_))
    }

    /// The name, unless this is a wildcard or a range.
    pub(crate) fn exact_name(&self) -> Option<&Name> {
        match &self.hosts {
            Hosts::Exact(name) => Some(name),
            _ => None,
        }
    }

    /// The same hosts, on every port.
    pub(super) fn without_port(&self) -> Self {
        Self { port: None, ..self.clone() }
    }

    /// Whether two named entries cover a target in common.
    pub(super) fn overlaps(&self, other: &Entry) -> bool {
        let names = match (&self.hosts, &other.hosts) {
            (Hosts::Exact(name), _) => other.covers_host(&Host::Name(name.clone())),
            (_, Hosts::Exact(name)) => self.covers_host(&Host::Name(name.clone())),
            (Hosts::Below(a), Hosts::Below(b)) => a == b || a.is_below(b) || b.is_below(a),
            _ => false,
        };
        names && other.port.is_none_or(|port| self.covers_port(port))
    }

    fn hosts_within(&self, wider: &Entry) -> bool {
        match (&self.hosts, &wider.hosts) {
            (_, Hosts::Any) => true,
            (Hosts::Exact(name), _) => wider.covers_host(&Host::Name(name.clone())),
            (Hosts::Below(own), Hosts::Below(parent)) => own == parent || own.is_below(parent),
            (Hosts::Range(own), Hosts::Range(range)) => range.contains(own),
            _ => false,
        }
    }

    /// Whether `wider` covers every target that this does.
    pub fn covers_within(&self, wider: &Entry) -> bool {
        self.hosts_within(wider) && wider.port.is_none_or(|port| self.port == Some(port))
    }

    /// Like [`Entry::covers_within`], for `allow`, where a name without a port means 80 and 443.
    pub(super) fn opens_within(&self, wider: &Entry) -> bool {
        let only_web = wider.is_named() && wider.port.is_none();
        self.covers_within(wider) && (!only_web || matches!(self.port, None | Some(80 | 443)))
    }

    /// Among entries that cover a host, an exact name ranks above every wildcard, a longer
    /// wildcard above a shorter, and a narrower range above a wider.
    pub(super) fn specificity(&self) -> usize {
        match &self.hosts {
            Hosts::Exact(_) => usize::MAX,
            Hosts::Below(parent) => parent.as_str().len(),
            Hosts::Range(range) => usize::from(range.prefix_len()) + 1,
            Hosts::Any => 0,
        }
    }

    /// Between `allow` and `ask`, the entry of higher rank decides.
    pub(super) fn rank(&self) -> (usize, bool) {
        (self.specificity(), self.port.is_some())
    }
}

impl TryFrom<String> for Entry {
    type Error = EntryError;

    fn try_from(text: String) -> Result<Self, EntryError> {
        text.parse()
    }
}

impl From<Entry> for String {
    fn from(entry: Entry) -> Self {
        entry.to_string()
    }
}

fn range(text: &str) -> Option<Hosts> {
    let range = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))?;
    Some(Hosts::Range(IpNet::trunc(&range)))
}

impl FromStr for Entry {
    type Err = EntryError;

    fn from_str(text: &str) -> Result<Self, EntryError> {
        // Try a range first, because the colons of an IPv6 range do not introduce a port.
        if let Some(hosts) = range(text) {
            return Ok(Self { hosts, port: None });
        }
        if text.contains("://") {
            return Err(EntryError::Url);
        }
        let (host, port) = split_port(text).ok_or(EntryError::Port)?;
        let hosts = match (range(host), host.strip_prefix("*.")) {
            (Some(range), _) => range,
            _ if host == "*" => Hosts::Any,
            _ if host.contains('/') => return Err(EntryError::Range),
            (_, parent) if parent.unwrap_or(host).contains('*') => {
                return Err(EntryError::Wildcard);
            }
            (_, Some(parent)) => Hosts::Below(parent.parse()?),
            (_, None) => Hosts::Exact(host.parse()?),
        };
        Ok(Self { hosts, port })
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Any => f.write_str("*"),
            Hosts::Exact(name) => name.fmt(f),
            Hosts::Below(parent) => write!(f, "*.{parent}"),
            Hosts::Range(range) if range.prefix_len() == range.max_prefix_len() => {
                range.addr().fmt(f)
            }
            Hosts::Range(range) => range.fmt(f),
        }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}
