//! The public HTTP API, as the tools see it.

use async_trait::async_trait;
use axum::http::{HeaderMap, Method};
use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use serde::Serialize;
use serde::de::DeserializeOwned;
use warren_model::limits::EXEC_OUTPUT_BYTES;
use warren_model::{Code, Operation, Outcome, Result};

/// Holds an exec's two streams, even if each of their bytes is escaped as six.
const JSON_REPLY_BYTES: usize = 13 * EXEC_OUTPUT_BYTES;
/// Of one request for an operation: less than proxies allow a silent connection.
const WAIT: &str = "wait=25";

/// Carries requests to a server, with the operator's key.
#[async_trait]
pub trait Api: Send + Sync + 'static {
    /// A refusal is an error.
    async fn send(&self, request: Request<'_>) -> Result<Reply>;

    /// Sets up a new sandbox, before a model hears of it.
    async fn prepare(&self, _sandbox: &str) -> Result<()> {
        Ok(())
    }
}

/// Nothing in it is escaped yet.
pub struct Request<'a> {
    pub method: Method,
    /// What follows `/v1`, a segment at a time.
    pub path: &'a [&'a str],
    pub query: Vec<(&'static str, String)>,
    pub header: Option<(&'static str, String)>,
    pub body: Bytes,
}

impl<'a> Request<'a> {
    pub(crate) fn new(method: Method, path: &'a [&'a str]) -> Self {
        Self { method, path, query: Vec::new(), header: None, body: Bytes::new() }
    }

    pub(crate) fn get(path: &'a [&'a str]) -> Self {
        Self::new(Method::GET, path)
    }

    pub(crate) fn post(path: &'a [&'a str], body: &impl Serialize) -> Result<Self> {
        let body = serde_json::to_vec(body).map_err(|error| Code::Internal.because(error))?;
        Ok(Self { body: body.into(), ..Self::new(Method::POST, path) })
    }

    pub(crate) fn with(mut self, parameter: &'static str, value: impl ToString) -> Self {
        self.query.push((parameter, value.to_string()));
        self
    }

    /// Asks for one page of a list.
    pub(crate) fn page(mut self, limit: u32, cursor: Option<String>) -> Self {
        self.query.extend(cursor.map(|cursor| ("cursor", cursor)));
        self.with("limit", limit)
    }

    fn waiting(self) -> Self {
        Self { header: Some(("prefer", WAIT.into())), ..self }
    }
}

pub struct Reply {
    pub headers: HeaderMap,
    pub body: BoxStream<'static, Result<Bytes>>,
}

impl Reply {
    /// Reads until `buffer` holds more than `limit` bytes, or the body ends.
    pub(crate) async fn read_past(&mut self, limit: usize, buffer: &mut Vec<u8>) -> Result<()> {
        while buffer.len() <= limit
            && let Some(data) = self.body.try_next().await?
        {
            buffer.extend_from_slice(&data);
        }
        Ok(())
    }

    pub(crate) async fn json<T: DeserializeOwned>(mut self) -> Result<T> {
        let mut body = Vec::new();
        self.read_past(JSON_REPLY_BYTES, &mut body).await?;
        serde_json::from_slice(&body).map_err(|error| {
            Code::Internal.because(format!("cannot understand the server's answer: {error}"))
        })
    }
}

impl dyn Api {
    pub(crate) async fn read<T: DeserializeOwned>(&self, request: Request<'_>) -> Result<T> {
        self.send(request).await?.json().await
    }

    /// Asks for an operation, and sees it succeed.
    pub(crate) async fn operate(&self, request: Request<'_>) -> Result<Option<Outcome>> {
        let mut operation: Operation = self.read(request.waiting()).await?;
        while !operation.state.has_ended() {
            operation = self.read(Request::get(&["operations", &operation.id]).waiting()).await?;
        }
        operation.error.map_or(Ok(operation.result), |problem| Err(problem.into()))
    }
}
