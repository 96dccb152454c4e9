//! Connects to hosts that users name: registries, wherever they redirect, and webhooks. It
//! resolves each name itself, and connects only to addresses that the caller's rule passed.
//!
//! Behind `HTTPS_PROXY`, the proxy resolves the name. As in the gateway, our own resolver's answer,
//! if it has one, must then be acceptable in full. Addresses that the rule opens for plain HTTP are
//! internal, and bypass the proxy.

use std::collections::HashMap;
use std::error::Error as _;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hyper_util::client::proxy::matcher::Matcher;
use reqwest::{Client, Url, redirect};
use warren_model::{Code, Error};

use crate::streams::invalid;

const MAX_CLIENTS: usize = 16;
const CONNECT_LIMIT: Duration = Duration::from_secs(15);
const SILENCE_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Refused,
    Https,
    HttpsOrHttp,
}

pub type AddressRule = Arc<dyn Fn(IpAddr) -> Access + Send + Sync>;

pub enum DialError {
    Refused(Error),
    /// A transient failure, worth retrying.
    Unreachable(String),
}

impl From<reqwest::Error> for DialError {
    fn from(error: reqwest::Error) -> Self {
        // A URL often holds a signature.
        let error = error.without_url();
        let cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
        Self::Unreachable(cause.map_or_else(|| error.to_string(), ToString::to_string))
    }
}

pub struct Dialler {
    rule: AddressRule,
    proxy: Matcher,
    /// One client per origin, pinned to the addresses that passed the rule.
    clients: HashMap<String, Client>,
}

impl Dialler {
    pub fn new(rule: AddressRule) -> Self {
        Self { rule, proxy: Matcher::from_env(), clients: HashMap::new() }
    }

    /// A client for the URL's origin, which follows no redirect.
    pub async fn client(&mut self, url: &Url) -> Result<Client, DialError> {
        let origin = url.origin().ascii_serialization();
        if let Some(client) = self.clients.get(&origin) {
            return Ok(client.clone());
        }
        let (needed, host, port) = match (url.scheme(), url.host_str(), url.port_or_known_default())
        {
            ("https", Some(host), Some(port)) => (Access::Https, host, port),
            ("http", Some(host), Some(port)) => (Access::HttpsOrHttp, host, port),
            _ => return Err(DialError::Refused(invalid("a URL is neither HTTP nor HTTPS"))),
        };
        let proxied = needed == Access::Https
            && origin.parse().is_ok_and(|uri| self.proxy.intercept(&uri).is_some());
        let found = match tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await {
            Ok(found) => found.map(|address| (address, (self.rule)(address.ip()))).collect(),
            Err(_) if proxied => Vec::new(),
            Err(error) => return Err(DialError::Unreachable(format!("{host}: {error}"))),
        };
        let route = route(found, needed, proxied).ok_or_else(|| {
            DialError::Refused(Code::Forbidden.because(format!(
                "the server may not connect to {origin}, which is internal or not HTTPS; see its --allow-internal"
            )))
        })?;
        #[allow(deprecated, reason = "ring is the provider that the workspace builds")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let builder = Client::builder()
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_LIMIT)
            .read_timeout(SILENCE_LIMIT)
            .user_agent(concat!("warren/", env!("CARGO_PKG_VERSION")));
        let builder = match route {
            Route::Direct(addresses) => builder.no_proxy().resolve_to_addrs(host, &addresses),
            // reqwest reads the proxy variables itself.
            Route::Proxy => builder,
        };
        let client =
            if needed == Access::Https { builder } else { builder.tls_certs_only([]) }.build()?;
        if self.clients.len() == MAX_CLIENTS {
            self.clients.clear();
        }
        self.clients.insert(origin, client.clone());
        Ok(client)
    }
}

#[derive(Debug, PartialEq)]
enum Route {
    Direct(Vec<SocketAddr>),
    Proxy,
}

/// Chooses how to reach a host with the addresses `found`. `None` if the rule forbids every route.
fn route(found: Vec<(SocketAddr, Access)>, needed: Access, proxied: bool) -> Option<Route> {
    if proxied && found.iter().all(|&(_, access)| access == Access::Https) {
        return Some(Route::Proxy);
    }
    let needed = if proxied { Access::HttpsOrHttp } else { needed };
    let passed = found.into_iter().filter(|&(_, access)| access >= needed).map(|it| it.0);
    Some(passed.collect::<Vec<_>>()).filter(|passed| !passed.is_empty()).map(Route::Direct)
}

#[cfg(test)]
mod tests {
    use super::Access::*;
    use super::*;

    #[test]
    fn a_proxy_is_given_no_name_with_an_internal_address() {
        let address = SocketAddr::from(([192, 0, 2, 1], 443));
        let proxied = |found: &[Access]| {
            route(found.iter().map(|&access| (address, access)).collect(), Https, true)
        };
        assert_eq!([proxied(&[]), proxied(&[Https])], [Some(Route::Proxy), Some(Route::Proxy)]);
        assert_eq!([proxied(&[Refused]), proxied(&[Https, Refused])], [None, None]);
        assert_eq!(proxied(&[HttpsOrHttp, Refused]), Some(Route::Direct(vec![address])));
    }
}
