//! Replies that carry a guest's bytes.
//!
//! A browser must not run them, and a reply that breaks off must not look complete: an error in
//! the body makes the server drop the connection short of its length, or of its last chunk.

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::{
    ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::{IntoResponse, Response};
use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, TryStreamExt, stream};
use warren_model::Code;
use warren_node_api::{ByteStream, Guest, Target};

use super::problem::{Refusal, Result};
use super::range::Range;

/// A size up to this may be wrong: files in `/proc` claim 0 bytes, and those in `/sys` a page.
const DOUBTFUL_SIZE: u64 = 4096;

pub(crate) async fn whole(guest: &Guest, file: Target) -> Result<Response> {
    let (info, mut content) = guest.read(file, 0, None).await?;
    if info.size > DOUBTFUL_SIZE {
        return Ok(sized(content, info.size));
    }
    let mut start = BytesMut::new();
    while start.len() as u64 <= DOUBTFUL_SIZE {
        match content.try_next().await? {
            Some(data) => start.extend_from_slice(&data),
            None => return Ok(file_reply(start.freeze().into())),
        }
    }
    Ok(file_reply(streamed(stream::iter([Ok(start.freeze())]).chain(content).boxed())))
}

pub(crate) async fn part(guest: &Guest, file: Target, range: Range) -> Result<Response> {
    // Unlike a stat, a read of nothing follows links.
    let size = guest.read(file.clone(), 0, Some(0)).await?.0.size;
    if size == 0 {
        return whole(guest, file).await;
    }
    let wanted = range.within(size);
    if wanted.is_empty() {
        let refusal = Refusal(
            Code::RangeNotSatisfiable
                .because(format!("the range holds none of the file's {size} bytes")),
        );
        return Ok(([(CONTENT_RANGE, format!("bytes */{size}"))], refusal).into_response());
    }
    let length = wanted.end - wanted.start;
    let (_, content) = guest.read(file, wanted.start, Some(length)).await?;
    let covered = [(CONTENT_RANGE, format!("bytes {}-{}/{size}", wanted.start, wanted.end - 1))];
    Ok((StatusCode::PARTIAL_CONTENT, covered, sized(content, length)).into_response())
}

pub(crate) fn archive(content: ByteStream) -> Response {
    ([(CONTENT_TYPE, "application/x-tar"), (X_CONTENT_TYPE_OPTIONS, "nosniff")], streamed(content))
        .into_response()
}

pub(crate) fn opaque(content: ByteStream) -> Response {
    let headers = [(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    (headers, streamed(content)).into_response()
}

pub(crate) fn file_reply(body: Body) -> Response {
    let headers = [
        (CONTENT_TYPE, "application/octet-stream"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (ACCEPT_RANGES, "bytes"),
    ];
    (headers, body).into_response()
}

fn sized(content: ByteStream, length: u64) -> Response {
    // The guest chose this number, and the two largest are special to hyper.
    let length = length.min(i64::MAX.cast_unsigned());
    ([(CONTENT_LENGTH, length)], file_reply(streamed(exactly(content, length)))).into_response()
}

fn streamed(content: ByteStream) -> Body {
    Body::from_stream(content.inspect_err(|error| tracing::info!(%error, "a download broke off")))
}

/// Fails unless `content` has exactly `length` bytes. The last chunk is held back until the stream
/// ends, since a client takes it as proof of success.
fn exactly(content: ByteStream, length: u64) -> ByteStream {
    let wrong = move || {
        Code::GuestError
            .because(format!("the file did not have the {length} bytes that the sandbox announced"))
    };
    let checked = stream::try_unfold((content, length), move |(mut content, left)| async move {
        if left == 0 {
            return Ok(None);
        }
        let data: Bytes = content.try_next().await?.ok_or_else(wrong)?;
        let left = left.checked_sub(data.len() as u64).ok_or_else(wrong)?;
        if left == 0 && content.try_next().await?.is_some() {
            return Err(wrong());
        }
        Ok(Some((data, (content, left))))
    });
    checked.boxed()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a client would get of a file said to have four bytes, and whether it ends well.
    async fn received(pieces: &[Option<&'static str>]) -> (usize, bool) {
        let piece = |piece: &Option<&'static str>| {
            piece.map(Bytes::from).ok_or(Code::Interrupted.because("paused"))
        };
        let content = stream::iter(pieces.iter().map(piece).collect::<Vec<_>>()).boxed();
        let items: Vec<_> = exactly(content, 4).collect().await;
        (items.iter().flatten().map(Bytes::len).sum(), items.iter().all(|item| item.is_ok()))
    }

    #[tokio::test]
    async fn only_a_file_of_the_announced_size_arrives_whole() {
        assert_eq!(received(&[Some("ab"), Some("cd")]).await, (4, true));
        assert_eq!(received(&[Some("ab")]).await, (2, false));
        assert_eq!(received(&[Some("ab"), Some("cde")]).await, (2, false));
        assert_eq!(received(&[Some("ab"), Some("cd"), Some("e")]).await, (2, false));
        assert_eq!(received(&[Some("ab"), Some("cd"), None]).await, (2, false));
    }
}
