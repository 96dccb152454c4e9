//! Errors, as RFC 9457 problem documents.

use std::fmt::Display;

use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use warren_model::{Code, Error, Problem};

pub(crate) const MEDIA_TYPE: &str = "application/problem+json";
/// A detail may quote the request, which can be megabytes long.
const DETAIL_BYTES: usize = 8 << 10;

pub(crate) type Result<T, E = Refusal> = std::result::Result<T, E>;

/// An [`Error`] on its way to the client. Layers further out find it in the reply's extensions.
#[derive(Debug)]
pub(crate) struct Refusal(pub Error);

pub(crate) fn invalid(detail: impl Display) -> Refusal {
    Code::InvalidRequest.because(detail).into()
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self(mut error) = self;
        if error.detail.len() > DETAIL_BYTES {
            error.detail.truncate(error.detail.floor_char_boundary(DETAIL_BYTES));
            error.detail.push('…');
        }
        let status =
            StatusCode::from_u16(error.code.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let advice = match status {
            StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, r#"Bearer realm="warren""#)),
            StatusCode::TOO_MANY_REQUESTS => Some((RETRY_AFTER, "1")),
            StatusCode::SERVICE_UNAVAILABLE => Some((RETRY_AFTER, "5")),
            _ => None,
        };
        let advice = advice.map(|(name, value)| [(name, HeaderValue::from_static(value))]);
        let problem = Json(Problem::from(error.clone()));
        (status, [(CONTENT_TYPE, MEDIA_TYPE)], advice, Extension(error), problem).into_response()
    }
}
