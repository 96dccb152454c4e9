//! The names of exposed ports: `PORT-ID.DOMAIN`.

use anyhow::ensure;
use axum::http::Uri;
use warren_control::{Exposed, PortSettings};
use warren_model::{Port, SandboxId};

use super::settings::{Listeners, Settings};
use super::tokens::LINK_PARAMETER;

/// In a request's extensions, the sandbox that its host name refers to.
#[derive(Clone)]
pub(crate) struct Addressed(pub SandboxId);

#[derive(Clone)]
pub(crate) struct Domain {
    name: String,
    pub(crate) scheme: String,
    /// `:PORT`, or empty for the scheme's default port.
    port: String,
}

impl Domain {
    /// URLs point at the data listener if there is one, as clients reach it.
    pub(crate) fn new(settings: &Settings, listeners: &Listeners) -> anyhow::Result<Self> {
        let name = settings
            .domain
            .as_deref()
            .unwrap_or("localhost")
            .trim_end_matches('.')
            .to_ascii_lowercase();
        let is_label = |label: &str| {
            !label.is_empty()
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        ensure!(
            name.split('.').all(is_label),
            "{name:?} cannot be the domain of ports; give one like ports.example.com"
        );
        let (listener, url) = match &listeners.data {
            Some(data) => (data, settings.data_url.as_ref()),
            None => (&listeners.api, settings.data_url.as_ref().or(settings.public_url.as_ref())),
        };
        let (scheme, port) = match url.map(|url| url.parse::<Uri>()).transpose()? {
            Some(url) => (url.scheme_str().unwrap_or("http").to_owned(), url.port_u16()),
            None => {
                let scheme = if settings.tls.is_some() { "https" } else { "http" };
                (scheme.to_owned(), Some(listener.local_addr()?.port()))
            }
        };
        Ok(Self { name, scheme, port: port.map(|port| format!(":{port}")).unwrap_or_default() })
    }

    /// What follows `PORT-ID.` in a URL.
    pub(crate) fn suffix(&self) -> String {
        format!("{}{}", self.name, self.port)
    }

    pub(crate) fn describe(
        &self,
        Exposed { sandbox, port, settings, .. }: Exposed,
        token: String,
    ) -> Port {
        let PortSettings { public, host_header } = settings;
        let url = format!("{}://{port}-{sandbox}.{}", self.scheme, self.suffix());
        Port {
            link: format!("{url}/?{LINK_PARAMETER}={token}"),
            port,
            public,
            host_header,
            url,
            token,
        }
    }

    /// The `PORT` and `ID` of a host that looks like a port's, whether or not there is such a port.
    pub(crate) fn split(&self, authority: &str) -> Option<(String, SandboxId)> {
        let host = authority.split(':').next()?.trim_end_matches('.').to_ascii_lowercase();
        let (port, sandbox) = host.strip_suffix(&self.name)?.strip_suffix('.')?.split_once('-')?;
        let is_number = !port.is_empty() && port.bytes().all(|byte| byte.is_ascii_digit());
        is_number.then(|| (port.into(), sandbox.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_known_in_every_spelling_of_its_host_and_only_under_the_domain() {
        let domain =
            Domain { name: "example.com".into(), scheme: "http".into(), port: String::new() };
        for host in ["80-sb1.example.com", "80-SB1.Example.COM.:7420"] {
            assert_eq!(domain.split(host), Some(("80".into(), "sb1".into())), "{host}");
        }
        for host in ["example.com", "my-api.example.com", "80-sb1.notexample.com", "[::1]:80"] {
            assert_eq!(domain.split(host), None, "{host}");
        }
    }
}
