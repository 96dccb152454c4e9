//! Requests to registries, and which of their failures are worth retrying.

use std::time::{Duration, SystemTime};

use reqwest::header::{LOCATION, RETRY_AFTER};
use reqwest::{RequestBuilder, Response, StatusCode, Url};
use warren_model::{Code, Error};

use super::manifest::MAX_DOCUMENT_BYTES;
use crate::streams::invalid;
use crate::{DialError, Dialler};

const MAX_REDIRECTS: usize = 5;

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

impl From<DialError> for Failure {
    fn from(error: DialError) -> Self {
        match error {
            DialError::Refused(error) => Self::Final(error),
            DialError::Unreachable(cause) => Self::Transient(cause),
        }
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        DialError::from(error).into()
    }
}

impl Dialler {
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
