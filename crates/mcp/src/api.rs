//! The API client as the tools use it: every error has a code, and replies are read up to a limit.

use std::sync::Arc;

use axum::http::{HeaderMap, Method};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use warren_client::{Client, Refused, Unreached};
use warren_model::limits::EXEC_OUTPUT_BYTES;
use warren_model::{Code, Error, Outcome, Result, STEP_HEADER, SandboxId};

/// Holds an exec's two streams, even if each of their bytes is escaped as six.
const JSON_REPLY_BYTES: usize = 13 * EXEC_OUTPUT_BYTES;

/// Sets up a new sandbox before its id is returned to the model.
pub type Prepare = Arc<dyn Fn(SandboxId) -> BoxFuture<'static, anyhow::Result<()>> + Send + Sync>;

pub(crate) struct Api {
    pub client: Client,
    pub prepare: Option<Prepare>,
}

/// An API request. Its path and query are not yet URL-escaped.
pub(crate) struct Request<'a> {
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
}

pub(crate) struct Reply {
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

impl Api {
    pub(crate) async fn send(&self, request: Request<'_>) -> Result<Reply> {
        let response =
            async { self.build(request).await?.send().await }.await.map_err(for_model)?;
        let headers = response.headers().clone();
        let body = response.bytes_stream().map_err(|error| Code::Interrupted.because(error));
        Ok(Reply { headers, body: body.boxed() })
    }

    pub(crate) async fn read<T: DeserializeOwned>(&self, request: Request<'_>) -> Result<T> {
        self.send(request).await?.json().await
    }

    /// For a request that is a step, with the step's number.
    pub(crate) async fn step<T: DeserializeOwned>(
        &self,
        request: Request<'_>,
    ) -> Result<(T, Option<u64>)> {
        let reply = self.send(request).await?;
        let step = reply.headers.get(STEP_HEADER).and_then(|n| n.to_str().ok()?.parse().ok());
        Ok((reply.json().await?, step))
    }

    pub(crate) async fn list<T: DeserializeOwned>(&self, path: &[&str]) -> Result<Vec<T>> {
        self.client.list(path, &[]).await.map_err(for_model)
    }

    /// Starts an operation, and waits for it to succeed.
    pub(crate) async fn operate(&self, request: Request<'_>) -> Result<Option<Outcome>> {
        let operating = async { self.client.operate(self.build(request).await?).await };
        Ok(operating.await.map_err(for_model)?.result)
    }

    pub(crate) async fn prepare(&self, sandbox: &SandboxId) -> Result<()> {
        let Some(prepare) = &self.prepare else { return Ok(()) };
        prepare(sandbox.clone()).await.map_err(for_model)
    }

    async fn build(&self, request: Request<'_>) -> anyhow::Result<warren_client::Request> {
        let Request { method, path, query, header, body } = request;
        let request = self.client.request(method, path).await?.query(&query).body(body.into());
        Ok(header.into_iter().fold(request, |request, (name, value)| request.header(name, &value)))
    }
}

fn for_model(error: anyhow::Error) -> Error {
    match error.downcast() {
        Ok(Refused(error)) => error,
        Err(error) if error.is::<Unreached>() => Code::Interrupted.because(error),
        Err(error) => Code::InvalidRequest.because(format!("{error:#}")),
    }
}
