//! One request, and its reply.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::future::BoxFuture;
use reqwest::{Body, RequestBuilder, Response, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::Role;
use warren_model::{Problem, random_bytes};

use crate::{Refused, Unreached};

/// Answers requests with no socket, as a server's router does for a client in the same process.
pub type InProcess =
    Arc<dyn Fn(http::Request<Body>) -> BoxFuture<'static, http::Response<Body>> + Send + Sync>;

pub struct Request {
    pub(crate) builder: RequestBuilder,
    pub(crate) in_process: Option<InProcess>,
}

impl Request {
    /// A value of `None` is left out.
    pub fn query(self, pairs: &(impl Serialize + ?Sized)) -> Self {
        Self { builder: self.builder.query(pairs), ..self }
    }

    pub fn header(self, name: &'static str, value: &str) -> Self {
        Self { builder: self.builder.header(name, value), ..self }
    }

    pub fn json(self, body: &impl Serialize) -> Self {
        Self { builder: self.builder.json(body), ..self }
    }

    pub fn body(self, body: Body) -> Self {
        Self { builder: self.builder.body(body), ..self }
    }

    pub async fn send(self) -> Result<Response> {
        let response = match self.in_process {
            Some(answer) => answer(self.builder.build()?.try_into()?).await.into(),
            None => self.builder.send().await.map_err(Unreached::from)?,
        };
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let server = response.url().origin().ascii_serialization();
        Err(match response.json::<Problem>().await {
            Ok(problem) => Refused(problem.into()).into(),
            // A 5xx with no problem document comes from a proxy whose server is down.
            Err(_) if status.is_server_error() => {
                Unreached::NotAnswered(format!("{server} answered {status}")).into()
            }
            Err(_) => anyhow!("{server} answered {status}; is that a Warren server?"),
        })
    }

    /// Upgraded by the HTTP client, so that proxies and TLS work as for every other request.
    pub async fn websocket(self) -> Result<WebSocketStream<reqwest::Upgraded>> {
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

    pub async fn read<T: DeserializeOwned>(self) -> Result<T> {
        let body = self.send().await?.bytes().await.map_err(Unreached::from)?;
        serde_json::from_slice(&body).context("cannot understand the server's answer")
    }
}
