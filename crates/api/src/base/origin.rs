//! Where attach URLs point.

use std::net::Ipv6Addr;

use anyhow::ensure;
use axum::http::Uri;
use axum::http::request::Parts;
use axum::http::uri::Authority;

use super::extract::header;
use super::problem::{Result, invalid};
use super::settings::{Listeners, Settings};

#[derive(Clone)]
pub(crate) enum Origin {
    Fixed(String),
    /// The host that each request named, and its port too unless one is given here.
    AsAsked {
        scheme: &'static str,
        port: Option<u16>,
    },
}

impl Origin {
    pub(crate) fn new(settings: &Settings, listeners: &Listeners) -> anyhow::Result<Self> {
        let public = settings.public_url.as_deref().map(parse_base).transpose()?;
        let data = settings.data_url.as_deref().map(parse_base).transpose()?;
        let scheme = if settings.tls.is_some() { "https" } else { "http" };
        let api_address = listeners.api.local_addr()?;
        let data_address =
            listeners.data.as_ref().map(|listener| listener.local_addr()).transpose()?;

        Ok(match (data, data_address, public) {
            (Some(url), _, _) | (None, None, Some(url)) => {
                Self::Fixed(url.to_string().trim_end_matches('/').into())
            }
            // The data listener has another IP address, so the API's host name would not reach it.
            (None, Some(address), _)
                if !address.ip().is_unspecified() && address.ip() != api_address.ip() =>
            {
                Self::Fixed(format!("{scheme}://{address}"))
            }
            (None, Some(address), Some(url)) => Self::Fixed(format!(
                "{scheme}://{}:{}",
                url.host().unwrap_or_default(),
                address.port()
            )),
            (None, address, None) => {
                Self::AsAsked { scheme, port: address.map(|address| address.port()) }
            }
        })
    }

    /// With no final slash.
    pub(crate) fn base_url(&self, request: &Parts) -> Result<String> {
        let (scheme, port) = match self {
            Self::Fixed(url) => return Ok(url.clone()),
            Self::AsAsked { scheme, port } => (scheme, *port),
        };
        let asked =
            request.uri.authority().map(Authority::as_str).or(header(&request.headers, "Host")?);
        let (host, asked_port) = asked.and_then(split_host).ok_or_else(|| {
            invalid("the Host header must be a host name or an address, with an optional port")
        })?;
        Ok(match port.or(asked_port) {
            Some(port) => format!("{scheme}://{host}:{port}"),
            None => format!("{scheme}://{host}"),
        })
    }
}

fn parse_base(url: &str) -> anyhow::Result<Uri> {
    let parsed = url.parse().unwrap_or_else(|_| Uri::default());
    let host = parsed.authority().and_then(|authority| split_host(authority.as_str()));
    ensure!(
        matches!(parsed.scheme_str(), Some("http" | "https"))
            && host.is_some()
            && parsed.query().is_none(),
        "{url:?} cannot be the base of a URL; give one like https://sandboxes.example.com"
    );
    Ok(parsed)
}

/// `None` for anything that would mean more in a URL than a host and a port.
fn split_host(authority: &str) -> Option<(&str, Option<u16>)> {
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => (host, Some(port.parse().ok()?)),
        _ => (authority, None),
    };
    let plain = match host.strip_prefix('[') {
        Some(address) => address.strip_suffix(']')?.parse::<Ipv6Addr>().is_ok(),
        None => {
            (1..=253).contains(&host.len())
                && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
        }
    };
    plain.then_some((host, port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_and_a_port_go_into_a_url() {
        assert_eq!(split_host("example.com"), Some(("example.com", None)));
        assert_eq!(split_host("[::1]"), Some(("[::1]", None)));
        assert_eq!(split_host("[::1]:7420"), Some(("[::1]", Some(7420))));
        for bad in [
            "",
            ":80",
            "a@example.com",
            "example.com/x",
            "example.com?",
            "example.com:x",
            "a b",
            "\"><",
            "[x]",
            "::1",
        ] {
            assert_eq!(split_host(bad), None, "{bad:?} passed");
        }
    }

    #[test]
    fn a_configured_url_must_be_absolute() {
        assert!(parse_base("https://example.com/warren/").is_ok());
        for bad in
            ["example.com", "/warren", "ftp://example.com", "https://example.com/?a", "https://a b"]
        {
            assert!(parse_base(bad).is_err(), "{bad:?} passed");
        }
    }
}
