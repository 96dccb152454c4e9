//! Requests to the API of the server that we are part of. They pass through its router like any
//! others, and through no socket.

use async_trait::async_trait;
use axum::Router;
use axum::body::Body;
use axum::http::HeaderValue;
use axum::http::header::AUTHORIZATION;
use futures_util::{StreamExt, TryStreamExt};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use warren_model::{Code, Problem, Result};

use crate::{Api, Reply, Request};

pub(super) struct InProcess {
    pub api: Router,
    /// As the client sent it.
    pub authorization: Option<HeaderValue>,
}

#[async_trait]
impl Api for InProcess {
    async fn send(&self, request: Request<'_>) -> Result<Reply> {
        let Request { method, path, query, header, body } = request;
        let escape = |segment| format!("/{}", utf8_percent_encode(segment, NON_ALPHANUMERIC));
        let path: String = path.iter().copied().map(escape).collect();
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        let mut request =
            hyper::Request::builder().method(method).uri(format!("/v1{path}?{query}"));
        if let Some(authorization) = &self.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        if let Some((name, value)) = header {
            request = request.header(name, value);
        }
        let request =
            request.body(Body::from(body)).map_err(|error| Code::InvalidRequest.because(error))?;

        let Ok(response) = TowerToHyperService::new(self.api.clone()).call(request).await;
        let (head, body) = response.into_parts();
        let body = body.into_data_stream().map_err(|error| Code::Interrupted.because(error));
        let reply = Reply { headers: head.headers, body: body.boxed() };
        match head.status.is_success() {
            true => Ok(reply),
            false => Err(reply.json::<Problem>().await?.into()),
        }
    }
}
