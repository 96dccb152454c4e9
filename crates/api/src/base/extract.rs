//! Axum extractors whose errors name what is wrong with the request.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::fmt::Display;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::HeaderMap;
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::Response;
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http_body_util::LengthLimitError;
use serde::de::DeserializeOwned;
use utoipa::openapi::path::{Parameter, ParameterBuilder, ParameterIn};
use utoipa::{IntoParams, PartialSchema};
use warren_model::Code;
use warren_model::limits::JSON_BODY_BYTES;

use super::problem::{Refusal, Result, invalid};
use super::request_guard::RequestGuard;

/// The time limit for reading a body, including the wait for the project's memory budget.
const BODY_TIME: Duration = Duration::from_secs(60);
/// Bodies this small bypass the budget, so a project's stalled uploads do not block its other
/// calls.
const SMALL_BODY_BYTES: u64 = 16 << 10;

/// A JSON object, whatever its `Content-Type`. An empty body counts as `{}`.
pub(crate) struct Input<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Input<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        parse_object(&whole_body(request).await?.1).map(Self)
    }
}

pub(crate) async fn whole_body(request: Request) -> Result<(Parts, Bytes)> {
    let (head, body) = request.into_parts();
    let too_large = || {
        Code::TooLarge
            .because(format!(
                "the body is over the limit of {JSON_BODY_BYTES} bytes; upload large data as a file"
            ))
            .into()
    };
    if body.size_hint().lower() > JSON_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let request_guard = RequestGuard::of(&head.extensions);
    let reading = async {
        let bytes = body.size_hint().upper().unwrap_or(JSON_BODY_BYTES as u64);
        let _room =
            if bytes > SMALL_BODY_BYTES { request_guard.room_for(bytes).await } else { None };
        axum::body::to_bytes(body, JSON_BODY_BYTES).await
    };
    let late = |_| invalid(format!("the body did not arrive in {} s", BODY_TIME.as_secs()));
    let body = tokio::time::timeout(BODY_TIME, reading).await.map_err(late)?;
    body.map(|body| (head, body)).map_err(|error| match error.source() {
        Some(cause) if cause.is::<LengthLimitError>() => too_large(),
        _ => invalid(format!("the body broke off: {error}")),
    })
}

/// Buffers the body within these limits, for a route whose handler applies none of its own.
pub(crate) async fn read_ahead(request: Request, next: Next) -> Result<Response> {
    let (head, body) = whole_body(request).await?;
    Ok(next.run(Request::from_parts(head, body.into())).await)
}

pub(crate) fn upload(body: Body) -> impl Stream<Item = warren_model::Result<Bytes>> {
    body.into_data_stream()
        .map_err(|error| Code::InvalidRequest.because(format!("the upload broke off: {error}")))
}

pub(crate) fn parse_object<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let body = match body.trim_ascii_start().first() {
        None => b"{}",
        Some(b'{') => body,
        // Serde would fill a struct from an array, by position.
        Some(_) => return Err(invalid("the body must be a JSON object")),
    };
    let mut json = serde_json::Deserializer::from_slice(body);
    let parsed = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        match error.inner().is_data() {
            true => misfit("the body", &error),
            false => invalid(format!("the body is not valid JSON: {error}")),
        }
    })?;
    json.end().map_err(|error| invalid(format!("the body is not valid JSON: {error}")))?;
    Ok(parsed)
}

fn misfit(whole: &str, error: &serde_path_to_error::Error<impl Display>) -> Refusal {
    match error.path().iter().len() {
        0 => invalid(format!("in {whole}: {}", error.inner())),
        _ => invalid(format!("at `{}` in {whole}: {}", error.path(), error.inner())),
    }
}

/// Some of the query's parameters. Unknown ones were refused by `native::parameters`, on native
/// routes.
pub(crate) struct Query<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let pairs = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
        let parsed = serde_path_to_error::deserialize(serde_urlencoded::Deserializer::new(pairs));
        parsed.map(Self).map_err(|error| misfit("the query", &error))
    }
}

/// The query's `metadata.KEY=VALUE` pairs.
pub(crate) struct MetadataFilter(pub BTreeMap<String, String>);

impl MetadataFilter {
    pub(crate) const PREFIX: &str = "metadata.";
    /// Stands for all such parameters in the OpenAPI document.
    pub(crate) const NAME: &str = "metadata.KEY";
}

impl<S: Sync> FromRequestParts<S> for MetadataFilter {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Query::<Vec<(String, String)>>(pairs) = Query::from_request_parts(parts, state).await?;
        let label = |(name, value): (String, String)| {
            Some((name.strip_prefix(Self::PREFIX)?.to_owned(), value))
        };
        Ok(Self(pairs.into_iter().filter_map(label).collect()))
    }
}

impl IntoParams for MetadataFilter {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        let description = "Only sandboxes whose metadata has this value. Put a key in place of `KEY`; several may be given.";
        let parameter = ParameterBuilder::new().name(Self::NAME).parameter_in(ParameterIn::Query);
        vec![parameter.description(Some(description)).schema(Some(String::schema())).build()]
    }
}

/// The variable parts of the path.
pub(crate) struct Path<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Path<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        if parts.uri.path().contains("%00") {
            return Err(invalid("the URL's path holds a NUL character; no id or name does"));
        }
        let parsed = axum::extract::Path::from_request_parts(parts, state).await;
        parsed.map(|path| Self(path.0)).map_err(|rejection| invalid(rejection.body_text()))
    }
}

/// A header that may come once at most.
pub(crate) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Result<Option<&'a str>> {
    let mut values = headers.get_all(name).into_iter();
    match (values.next(), values.next()) {
        (None, _) => Ok(None),
        (Some(value), None) => value
            .to_str()
            .map(Some)
            .map_err(|_| invalid(format!("the {name} header must be ASCII"))),
        _ => Err(invalid(format!("the {name} header is given twice; give it once"))),
    }
}

pub(crate) fn number_header<T: std::str::FromStr>(
    headers: &HeaderMap,
    name: &str,
) -> Result<Option<T>> {
    let parse = |text: &str| {
        text.parse().map_err(|_| {
            invalid(format!("the {name} header is {text:?}; it must be a whole number"))
        })
    };
    header(headers, name)?.map(parse).transpose()
}

#[cfg(test)]
mod tests {
    use warren_model::{CreateSandbox, StartCommand};

    use super::*;

    #[test]
    fn a_bad_body_is_refused_with_the_path_of_its_fault() {
        for (body, named) in [
            (r#"{"cmd": ["ls", 1]}"#, "`cmd[1]`"),
            (r#"{"cmd": [], "pty": {"cols": -1}}"#, "`pty.cols`"),
            (r#"{"cmd": [], "tty": true}"#, "`tty`"),
            (r#"{"cmd": [], "env": {"A": tru}}"#, "env.A"),
            (r#"{"cmd": []} {}"#, "trailing"),
            (r#"[["ls"]]"#, "object"),
            ("", "`cmd`"),
        ] {
            let Refusal(error) = parse_object::<StartCommand>(body.as_bytes()).unwrap_err();
            assert!(error.detail.contains(named), "{body} gave: {error}");
        }
    }

    #[test]
    fn no_body_is_an_empty_object() {
        assert_eq!(parse_object::<CreateSandbox>(b" \n").unwrap().name, None);
    }
}
