//! Ports of a sandbox that can be reached over HTTP.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Code, Error, Result};

/// Among a sandbox's exposed ports, this stands for all that are not listed.
pub const EVERY_PORT: u16 = 0;
/// Where E2B's SDKs expect its agent and its code interpreter. The server answers for both.
pub const E2B_PORTS: [u16; 2] = [49983, INTERPRETER_PORT];
pub const INTERPRETER_PORT: u16 = 49999;
/// In a [`HostHeader::Named`], stands for the port's number.
pub const PORT_PLACEHOLDER: &str = "${PORT}";
const HOST_BYTES: usize = 255;

/// The `Host` that the server behind a port is sent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum HostHeader {
    /// `localhost:PORT`, and the rest of the request as if the browser ran in the sandbox.
    #[default]
    Local,
    /// The host of the port's URL.
    Keep,
    /// A custom host, which [`HostHeader::named`] has validated.
    Named(String),
}

impl HostHeader {
    /// Accepts a host with an optional port, but not the keywords `local` and `keep`.
    pub fn named(text: &str) -> Result<Self> {
        let example = text.replace(PORT_PLACEHOLDER, "1");
        let (host, port) = match example.rsplit_once(':') {
            Some((host, port)) if !example.ends_with(']') => (host, port),
            _ => (example.as_str(), "80"),
        };
        let is_host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
            None => {
                let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
                !host.is_empty() && host.bytes().all(is_plain)
            }
        };
        let is_port = !port.starts_with('+') && port.parse::<u16>().is_ok();
        if is_host && is_port && text.len() <= HOST_BYTES && !["local", "keep"].contains(&text) {
            return Ok(Self::Named(text.into()));
        }
        Err(Code::InvalidRequest.because(format!(
            "a `Host` is a name of up to {HOST_BYTES} bytes with an optional port, like example.com:{PORT_PLACEHOLDER}"
        )))
    }
}

impl FromStr for HostHeader {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "local" => Ok(Self::Local),
            "keep" => Ok(Self::Keep),
            _ => Self::named(text),
        }
    }
}

impl fmt::Display for HostHeader {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Local => "local",
            Self::Keep => "keep",
            Self::Named(name) => name,
        })
    }
}

impl TryFrom<String> for HostHeader {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<HostHeader> for String {
    fn from(header: HostHeader) -> Self {
        header.to_string()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ExposePort {
    #[schema(minimum = 1, maximum = 65535)]
    pub port: u16,
    /// Lets in anyone who has the URL; false by default.
    pub public: Option<bool>,
    /// The `Host` that the sandbox's server is sent. `local`, the default, is `localhost:PORT`, which
    /// dev servers accept. `keep` is the URL's own. Any other text is a name, in which `${PORT}`
    /// stands for the port. If absent, a port that is exposed already keeps its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, min_length = 1, max_length = 255)]
    pub host_header: Option<HostHeader>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Port {
    /// 0 stands for every other port, as E2B's SDKs ask.
    pub port: u16,
    pub public: bool,
    /// `local`, `keep` or a name.
    #[schema(value_type = String)]
    pub host_header: HostHeader,
    pub url: String,
    /// Opens a private port, as `Warren-Port-Token` or a bearer token, until it is un-exposed.
    pub token: String,
    /// Signs a browser in, and takes it to `url`.
    pub link: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_header_is_a_word_or_a_host_and_nothing_else() {
        for text in
            ["local", "keep", "localhost", "${PORT}.example.com:${PORT}", "[::1]", "[::1]:8"]
        {
            assert_eq!(text.parse::<HostHeader>().unwrap().to_string(), text);
        }
        let long = "a".repeat(HOST_BYTES + 1);
        for text in
            ["", ":80", "a:", "a:+1", "a:65536", "a:1:2", "a\r\nb", "a/b", "u@a", "é", "[a]", &long]
        {
            assert_eq!(
                text.parse::<HostHeader>().unwrap_err().code,
                Code::InvalidRequest,
                "{text}"
            );
        }
        assert!(HostHeader::named("keep").is_err());
    }
}
