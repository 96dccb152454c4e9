//! The one place that connects to registries, their token servers and wherever they redirect.
//! It resolves each name itself, and connects only to addresses that the caller's rule passed.
//!
//! Behind `HTTPS_PROXY`, the proxy resolves the name. As in the gateway, our own resolver's answer,
//! if it has one, must then be acceptable in full. Addresses that the rule opens for plain HTTP are
//! internal, and bypass the proxy.

use std::collections::HashMap;
use std::error::Error as _;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hyper_util::client::proxy::matcher::Matcher;
use reqwest::header::{LOCATION, RETRY_AFTER};
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url, redirect};
use warren_model::{Code, Error};

use super::manifest::MAX_DOCUMENT_BYTES;
use crate::streams::invalid;

const MAX_REDIRECTS: usize = 5;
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

pub(super) enum Failure {
    /// A transient failure, worth retrying.
    Transient(String),
    /// The registry limits the rate of pulls, and may have said how long to wait.
    RateLimited(Option<Duration>),
    Final(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        // A redirect's URL often holds a signature.
        let error = error.without_url();
        let cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
        Self::Transient(cause.map_or_else(|| error.to_string(), ToString::to_string))
    }
}

pub(super) struct Http {
    rule: AddressRule,
    proxy: Matcher,
    /// One client per origin, pinned to the addresses that passed the rule.
    clients: HashMap<String, Client>,
}

impl Http {
    pub(super) fn new(rule: AddressRule) -> Self {
        Self { rule, proxy: Matcher::from_env(), clients: HashMap::new() }
    }

    /// Follows redirects. Credentials go only to the origin of `url`.
    pub(super) async fn get(
        &mut self,
        url: &Url,
        authorize: impl Fn(RequestBuilder) -> RequestBuilder,
        headers: reqwest::header::HeaderMap,
    ) -> Result<Response, Failure> {
        let mut next = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let request = self.client(&next).await?.get(next.clone()).headers(headers.clone());
            let request = if next.origin() == url.origin() { authorize(request) } else { request };
            let response = request.send().await?;
            if !response.status().is_redirection() {
                return Ok(response);
            }
            let location =
                response.headers().get(LOCATION).and_then(|it| next.join(it.to_str().ok()?).ok());
            next = location.ok_or_else(|| invalid("the registry redirects to nowhere"))?;
        }
        Err(invalid("the registry redirects too many times").into())
    }

    pub(super) async fn client(&mut self, url: &Url) -> Result<Client, Failure> {
        let origin = url.origin().ascii_serialization();
        if let Some(client) = self.clients.get(&origin) {
            return Ok(client.clone());
        }
        let (needed, host, port) = match (url.scheme(), url.host_str(), url.port_or_known_default())
        {
            ("https", Some(host), Some(port)) => (Access::Https, host, port),
            ("http", Some(host), Some(port)) => (Access::HttpsOrHttp, host, port),
            _ => return Err(invalid("the registry refers to a URL that is not HTTP").into()),
        };
        let proxied = needed == Access::Https
            && origin.parse().is_ok_and(|uri| self.proxy.intercept(&uri).is_some());
        let found = match tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await {
            Ok(found) => found.map(|address| (address, (self.rule)(address.ip()))).collect(),
            Err(_) if proxied => Vec::new(),
            Err(error) => return Err(Failure::Transient(format!("{host}: {error}"))),
        };
        let route = route(found, needed, proxied).ok_or_else(|| {
            Code::Forbidden.because(format!(
                "the server may not connect to {origin}; see its --allow-internal"
            ))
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

/// Turns any status but success into a failure.
pub(super) fn successful(response: Response) -> Result<Response, Failure> {
    let status = response.status();
    let answer = format!("the registry answered {status}");
    match status {
        _ if status.is_success() => Ok(response),
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            Err(invalid(format!("{answer}; check the image's name, and your `docker login`"))
                .into())
        }
        StatusCode::NOT_FOUND => {
            Err(Code::NotFound.because(format!("{answer}; check the name and tag")).into())
        }
        StatusCode::TOO_MANY_REQUESTS => Err(Failure::RateLimited(retry_after(&response))),
        StatusCode::REQUEST_TIMEOUT => Err(Failure::Transient(answer)),
        _ if status.is_server_error() => Err(Failure::Transient(answer)),
        _ => Err(invalid(answer).into()),
    }
}

/// The header holds seconds, or a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    text.parse().map(Duration::from_secs).ok().or_else(|| {
        let date = httpdate::parse_http_date(text).ok()?;
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    })
}

pub(super) async fn small_body(mut response: Response) -> Result<Vec<u8>, Failure> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        if body.len() as u64 > MAX_DOCUMENT_BYTES {
            return Err(invalid(format!(
                "the registry's answer is over {} MiB",
                MAX_DOCUMENT_BYTES >> 20
            ))
            .into());
        }
    }
    Ok(body)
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
