//! The one place that connects to registries, their token servers and wherever they redirect.
//! It resolves each name itself, and connects only to addresses that the caller's rule passed.

use std::collections::HashMap;
use std::error::Error as _;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use reqwest::header::LOCATION;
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
    /// Worth another try.
    Passing(String),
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
        Self::Passing(cause.map_or_else(|| error.to_string(), ToString::to_string))
    }
}

pub(super) struct Http {
    rule: AddressRule,
    /// By origin. Each is tied to the addresses that were judged for it.
    clients: HashMap<String, Client>,
}

impl Http {
    pub(super) fn new(rule: AddressRule) -> Self {
        Self { rule, clients: HashMap::new() }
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
        let found = tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await;
        let found = found.map_err(|error| Failure::Passing(format!("{host}: {error}")))?;
        let addresses: Vec<_> = found.filter(|it| (self.rule)(it.ip()) >= needed).collect();
        if addresses.is_empty() {
            let detail =
                format!("the server may not connect to {origin}; see its --allow-internal");
            return Err(Code::Forbidden.because(detail).into());
        }
        #[allow(deprecated, reason = "ring is the provider that the workspace builds")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let builder = Client::builder()
            .no_proxy()
            .resolve_to_addrs(host, &addresses)
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_LIMIT)
            .read_timeout(SILENCE_LIMIT)
            .user_agent(concat!("warren/", env!("CARGO_PKG_VERSION")));
        let client =
            if needed == Access::Https { builder } else { builder.tls_certs_only([]) }.build()?;
        if self.clients.len() == MAX_CLIENTS {
            self.clients.clear();
        }
        self.clients.insert(origin, client.clone());
        Ok(client)
    }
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
        StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => {
            Err(Failure::Passing(answer))
        }
        _ if status.is_server_error() => Err(Failure::Passing(answer)),
        _ => Err(invalid(answer).into()),
    }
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
