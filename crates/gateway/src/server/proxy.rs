//! The operator's HTTP proxy. Every connection that `NO_PROXY` does not exempt is tunnelled
//! through it with CONNECT.

use std::io;

use bytes::Bytes;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{Request, Uri};
use http_body_util::Empty;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::limits;
use crate::name::Target;

pub struct Proxy(Matcher);

impl Proxy {
    /// `no_proxy` is a comma-separated list of domains, addresses and ranges, as curl reads it.
    pub fn new(url: &str, no_proxy: &str) -> Result<Self, ConfigError> {
        // The matcher ignores a URL that it cannot parse, and traffic would bypass the proxy.
        let probe = Uri::from_static("https://example.com");
        let parsed = Matcher::builder().https(url).build().intercept(&probe);
        if parsed.is_none_or(|proxy| proxy.uri().scheme_str() != Some("http")) {
            return Err(ConfigError::Proxy);
        }
        Ok(Self(Matcher::builder().https(url).no(no_proxy).build()))
    }

    pub fn from_env() -> Result<Option<Self>, ConfigError> {
        let variable = |names: [&str; 2]| {
            names.iter().filter_map(|name| std::env::var(name).ok()).find(|value| !value.is_empty())
        };
        let no_proxy = variable(["NO_PROXY", "no_proxy"]).unwrap_or_default();
        variable(["HTTPS_PROXY", "https_proxy"]).map(|url| Self::new(&url, &no_proxy)).transpose()
    }

    /// `None` if the target is exempt.
    pub(crate) fn route(&self, target: &Target) -> io::Result<Option<Intercept>> {
        let uri = format!("https://{target}").parse().map_err(io::Error::other)?;
        Ok(self.0.intercept(&uri))
    }
}

/// Also returns what the upstream has sent so far.
pub(super) async fn tunnel(proxy: &Intercept, target: &Target) -> io::Result<(TcpStream, Vec<u8>)> {
    let host = proxy.uri().host().unwrap_or_default().trim_matches(['[', ']']);
    let socket = TcpStream::connect((host, proxy.uri().port_u16().unwrap_or(80))).await?;
    let (mut sender, driver) = hyper::client::conn::http1::Builder::new()
        .max_buf_size(limits::HEAD_BYTES)
        .handshake(TokioIo::new(socket))
        .await
        .map_err(io::Error::other)?;

    let mut request = Request::connect(target.to_string()).header(HOST, target.to_string());
    if let Some(credentials) = proxy.basic_auth() {
        request = request.header(PROXY_AUTHORIZATION, credentials);
    }
    let request = request.body(Empty::<Bytes>::new()).map_err(io::Error::other)?;
    let exchange = async move {
        let response = sender.send_request(request).await.map_err(io::Error::other)?;
        if !response.status().is_success() {
            return Err(io::Error::other(format!("it answered {}", response.status())));
        }
        hyper::upgrade::on(response).await.map_err(io::Error::other)
    };
    let drive = async { driver.with_upgrades().await.map_err(io::Error::other) };
    let (tunnel, ()) = tokio::try_join!(exchange, drive)?;
    let parts = tunnel.downcast::<TokioIo<TcpStream>>().map_err(|_| io::ErrorKind::InvalidData)?;
    Ok((parts.io.into_inner(), parts.read_buf.into()))
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    /// Does not quote the URL, which may hold a password.
    #[error("HTTPS_PROXY must have the form http://[USER:PASSWORD@]HOST[:PORT]")]
    Proxy,
    #[error("cannot read the host's trusted certificates: {0}")]
    Roots(rustls_native_certs::Error),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_that_cannot_be_used_is_an_error_rather_than_ignored() {
        for url in ["socks5://proxy.example.com", "https://proxy.example.com", "http://a b", ""] {
            assert!(Proxy::new(url, "").is_err(), "{url}");
        }
        assert!(Proxy::new("proxy.example.com:3128", "").is_ok());
    }
}
