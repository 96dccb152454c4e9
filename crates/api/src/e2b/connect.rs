//! The Connect protocol, with JSON for its codec. In a stream each message follows a flag byte and
//! its length, and the last says how the call ended.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use warren_model::{Code, Error, Subtype};

use super::wording;
use crate::base::extract::{parse_object, whole_body};
use crate::base::problem::{Refusal, Result, invalid};

pub(super) const STREAM_TYPE: &str = "application/connect+json";
const END: u8 = 2;
/// The SDKs ask for 50 s.
const KEEPALIVE: Duration = Duration::from_secs(30);

pub(super) fn is_stream(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"application/connect+"))
}

/// The one message of a call whose reply is a stream.
pub(super) struct Framed<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Framed<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        match &whole_body(request).await?.1[..] {
            [0, a, b, c, d, message @ ..]
                if u32::from_be_bytes([*a, *b, *c, *d]) as usize == message.len() =>
            {
                parse_object(message).map(Self)
            }
            _ => Err(invalid("the body must be one uncompressed message of Connect's, in JSON")),
        }
    }
}

/// Sends `messages` up to the first error, and `keepalive` whenever they are quiet for a while.
pub(super) fn reply(
    messages: impl Stream<Item = warren_model::Result<Value>> + Send + 'static,
    keepalive: Value,
) -> Response {
    let keepalive = frame(0, &keepalive);
    let frames = stream::unfold(Some((messages.boxed(), keepalive)), async |state| {
        let (mut messages, keepalive) = state?;
        Some(match tokio::time::timeout(KEEPALIVE, messages.next()).await {
            Err(_) => (keepalive.clone(), Some((messages, keepalive))),
            Ok(Some(Ok(message))) => (frame(0, &message), Some((messages, keepalive))),
            Ok(Some(Err(error))) => (end(Some(&error)), None),
            Ok(None) => (end(None), None),
        })
    });
    ([(CONTENT_TYPE, STREAM_TYPE)], Body::from_stream(frames.map(Ok::<_, Infallible>)))
        .into_response()
}

pub(super) fn end(error: Option<&Error>) -> Bytes {
    frame(END, &error.map_or(json!({}), |error| json!({"error": in_connect(error).1})))
}

fn frame(flags: u8, message: &Value) -> Bytes {
    let message = message.to_string();
    [&[flags], &(message.len() as u32).to_be_bytes()[..], message.as_bytes()].concat().into()
}

pub(super) fn in_connect(error: &Error) -> (StatusCode, Value) {
    let (status, code) = match error.code {
        _ if error.subtype == Some(Subtype::UnknownUser) => {
            (StatusCode::UNAUTHORIZED, "unauthenticated")
        }
        Code::Unauthenticated => (StatusCode::UNAUTHORIZED, "unauthenticated"),
        Code::InvalidRequest | Code::FileConflict => (StatusCode::BAD_REQUEST, "invalid_argument"),
        Code::CommandConflict => (StatusCode::BAD_REQUEST, "failed_precondition"),
        Code::Forbidden => (StatusCode::FORBIDDEN, "permission_denied"),
        Code::FileNotFound | Code::CommandNotFound => (StatusCode::NOT_FOUND, "not_found"),
        Code::NameTaken => (StatusCode::CONFLICT, "already_exists"),
        Code::TooManyRequests | Code::TooLarge | Code::GuestDiskFull => {
            (StatusCode::TOO_MANY_REQUESTS, "resource_exhausted")
        }
        Code::GuestUnresponsive => (StatusCode::GATEWAY_TIMEOUT, "deadline_exceeded"),
        Code::Interrupted | Code::NoCapacity | Code::NodeUnavailable | Code::StorageUnavailable => {
            (StatusCode::SERVICE_UNAVAILABLE, "unavailable")
        }
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
    };
    (status, json!({"code": code, "message": wording::of(error)}))
}
