//! One server's address and key, and single requests to it.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Body, Method, RequestBuilder, Response, StatusCode, Url, redirect};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::Role;
use warren_model::{Attach, Code, Problem, random_bytes};

use crate::host::record::Record;
use crate::local::Grant;
use crate::output::escape;

const CONNECT_LIMIT: Duration = Duration::from_secs(15);

/// The server said no. Its words may quote a guest.
#[derive(Debug, thiserror::Error)]
#[error("{}", indented(&.0.detail))]
pub(crate) struct Refused(pub warren_model::Error);

/// So that no quoted line can pass for one of ours.
fn indented(detail: &str) -> String {
    detail.split('\n').map(escape).collect::<Vec<_>>().join("\n    ")
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Unreached {
    #[error("{0}")]
    NotSent(String),
    /// The request may have taken effect.
    #[error("{0}")]
    NotAnswered(String),
}

impl From<reqwest::Error> for Unreached {
    fn from(error: reqwest::Error) -> Self {
        let server =
            error.url().map_or("the server".into(), |url| url.origin().ascii_serialization());
        let kind = if error.is_connect() { Self::NotSent } else { Self::NotAnswered };
        kind(format!("no answer from {server}: {}", anyhow!(error).root_cause()))
    }
}

pub(crate) fn code_of(error: &anyhow::Error) -> Option<Code> {
    error.downcast_ref::<Refused>().map(|refused| refused.0.code)
}

pub(crate) fn parse_url(text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.with_context(|| format!("{text:?} is not a URL like https://warren.example.com"))
}

#[derive(Clone)]
pub(crate) struct Endpoint {
    http: reqwest::Client,
    base: Url,
    authorization: HeaderValue,
    local: Option<Record>,
}

impl Endpoint {
    pub(crate) fn remote(base: Url, key: &str) -> Result<Self> {
        Ok(Self { http: http_for(&base)?, base, authorization: bearer(key)?, local: None })
    }

    pub(crate) fn local(Grant { server, key }: &Grant) -> Result<Self> {
        // It is known by its process, which holds the port. A certificate, if it has one, names
        // the host as others see it.
        let http = builder().no_proxy().tls_danger_accept_invalid_certs(true).build()?;
        Ok(Self {
            http,
            base: parse_url(&server.url)?,
            authorization: bearer(key)?,
            local: Some(server.clone()),
        })
    }

    pub(crate) fn url_and_key(&self) -> Result<(&Url, &str)> {
        Ok((&self.base, self.authorization.to_str()?.trim_start_matches("Bearer ")))
    }

    /// Whether this was a local server, whose port anyone may have by now.
    pub(super) fn has_gone(&self) -> bool {
        self.local.as_ref().is_some_and(|server| !server.is_live())
    }

    pub(crate) fn request(&self, method: Method, path: &[&str]) -> Result<Request> {
        for segment in path {
            // A URL cannot hold these, and would name something else without them.
            ensure!(!matches!(*segment, "" | "." | ".."), "{segment:?} is not a name or an id");
        }
        let mut url = self.base.clone();
        url.path_segments_mut()
            .map_err(|()| anyhow!("the server's URL has no path"))?
            .pop_if_empty()
            .push("v1")
            .extend(path);
        Ok(Request(self.http.request(method, url).header(AUTHORIZATION, &self.authorization)))
    }

    /// The URL may be another listener's, and gets only the command's token.
    pub(crate) fn attach(&self, attach: &Attach) -> Result<Request> {
        let url = parse_url(&attach.url)?;
        let is_ours =
            url.origin() == self.base.origin() || (self.local.is_some() && is_loopback(&url));
        let http = if is_ours { self.http.clone() } else { http_for(&url)? };
        Ok(Request(http.get(url).header(AUTHORIZATION, bearer(&attach.token)?)))
    }
}

fn bearer(secret: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("Bearer {secret}"))
        .context("the API key holds a control character")?;
    value.set_sensitive(true);
    Ok(value)
}

fn builder() -> reqwest::ClientBuilder {
    // Only HTTP/1 can turn into a WebSocket.
    let builder = reqwest::Client::builder().http1_only().redirect(redirect::Policy::none());
    builder.connect_timeout(CONNECT_LIMIT).user_agent(concat!("warren/", env!("CARGO_PKG_VERSION")))
}

fn http_for(url: &Url) -> Result<reqwest::Client> {
    let builder = match (is_loopback(url), url.scheme()) {
        // Loading the system's certificates would take longer than the request.
        (true, "http") => builder().no_proxy().tls_certs_only([]),
        (true, _) => builder().no_proxy(),
        (false, _) => builder(),
    };
    builder.build().context("cannot set up TLS")
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => host.trim_end_matches('.').rsplit('.').next() == Some("localhost"),
    }
}

pub(crate) struct Request(RequestBuilder);

impl Request {
    /// A value of `None` is left out.
    pub(crate) fn query(self, pairs: &(impl Serialize + ?Sized)) -> Self {
        Self(self.0.query(pairs))
    }

    pub(crate) fn header(self, name: &'static str, value: &str) -> Self {
        Self(self.0.header(name, value))
    }

    pub(crate) fn json(self, body: &impl Serialize) -> Self {
        Self(self.0.json(body))
    }

    pub(crate) fn body(self, body: Body) -> Self {
        Self(self.0.body(body))
    }

    pub(crate) async fn send(self) -> Result<Response> {
        let response = self.0.send().await.map_err(Unreached::from)?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let server = response.url().origin().ascii_serialization();
        Err(match response.json::<Problem>().await {
            Ok(problem) => Refused(problem.into()).into(),
            // A proxy whose server is away.
            Err(_) if status.is_server_error() => {
                Unreached::NotAnswered(format!("{server} answered {status}")).into()
            }
            Err(_) => anyhow!("{server} answered {status}; is that a Warren server?"),
        })
    }

    /// Upgraded by the HTTP client, so that proxies and TLS work as for every other request.
    pub(crate) async fn websocket(self) -> Result<WebSocketStream<reqwest::Upgraded>> {
        let response = self
            .header("connection", "upgrade")
            .header("upgrade", "websocket")
            .header("sec-websocket-version", "13")
            .header("sec-websocket-key", &STANDARD.encode(random_bytes::<16>()))
            .send()
            .await?;
        anyhow::ensure!(
            response.status() == StatusCode::SWITCHING_PROTOCOLS,
            "this needs a WebSocket, which a proxy on the way does not pass"
        );
        let socket = response.upgrade().await.map_err(Unreached::from)?;
        Ok(WebSocketStream::from_raw_socket(socket, Role::Client, None).await)
    }

    pub(crate) async fn read<T: DeserializeOwned>(self) -> Result<T> {
        let body = self.send().await?.bytes().await.map_err(Unreached::from)?;
        serde_json::from_slice(&body).context("cannot understand the server's answer")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_known_in_all_its_spellings() {
        let check = |host: &str| is_loopback(&parse_url(&format!("http://{host}:1")).unwrap());
        assert_eq!(
            ["127.0.0.1", "127.9.9.9", "[::1]", "[::ffff:127.0.0.1]", "LOCALHOST", "a.localhost."]
                .map(check),
            [true; 6]
        );
        assert_eq!(["192.0.2.1", "localhost.example.com", "notlocalhost"].map(check), [false; 3]);
    }

    #[test]
    fn a_name_stays_one_segment_of_the_path() {
        crate::choose_tls_provider();
        let endpoint =
            Endpoint::remote(parse_url("http://127.0.0.1:1/warren/").unwrap(), "key").unwrap();
        let path = |name| {
            let request = endpoint.request(Method::GET, &["sandboxes", name]).ok()?;
            Some(request.0.build().unwrap().url().path().to_owned())
        };
        assert_eq!(path("../keys?a#b").unwrap(), "/warren/v1/sandboxes/..%2Fkeys%3Fa%23b");
        assert_eq!([path(""), path("..")], [None, None]);
    }
}
