//! Files' contents, streamed both ways, for the holder of a token or of a signed URL.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use async_compression::tokio::bufread::GzipDecoder;
use axum::Json;
use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method};
use axum::response::Response;
use axum::routing::get;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::io::{ReaderStream, StreamReader};
use warren_model::{Code, Error, FileInfo, limits};
use warren_node_api::{Attributes, ByteStream};

use super::access::{AuthorizedGuest, Signed};
use super::filesystem::METADATA_PREFIX;
use super::state::{E2b, Routes};
use super::wording;
use crate::base::download;
use crate::base::extract::{Query, header, upload};
use crate::base::problem::{Refusal, Result, invalid};
use crate::base::range::Range;

const FILES_PER_UPLOAD: usize = 10_000;
/// The multipart parser buffers everything between two chunks of file content, so that is limited.
const FORM_BUFFER_BYTES: usize = 4 << 20;
/// ext4 keeps a file's attributes in one block.
const METADATA_BYTES: usize = 4000;
const ATTRIBUTE_OVERHEAD: usize = 28;
const UNPACKED_PIECE_BYTES: usize = 256 << 10;

pub(super) fn routes() -> Routes {
    Routes::new().route("/files", get(read).post(write))
}

/// A request that has been authenticated, and the path in its query.
struct Transfer(AuthorizedGuest, Option<String>);

impl FromRequestParts<Arc<E2b>> for Transfer {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, e2b: &Arc<E2b>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Asked {
            path: Option<String>,
            username: Option<String>,
            signature: Option<String>,
            signature_expiration: Option<i64>,
        }
        let Query::<Asked>(asked) = Query::from_request_parts(parts, e2b).await?;
        let (path, user) = (asked.path.filter(|path| !path.is_empty()), asked.username);
        let Some(signature) = &asked.signature else {
            let inside = AuthorizedGuest::from_request_parts(parts, e2b).await?;
            return Ok(Self(AuthorizedGuest { user: user.or(inside.user), ..inside }, path));
        };
        let signed = Signed {
            path: path.as_deref().unwrap_or_default(),
            operation: if parts.method == Method::POST { "write" } else { "read" },
            user: user.as_deref().unwrap_or_default(),
            expiry: asked.signature_expiration,
            signature,
        };
        let grant = e2b.signer(parts, signed).await?;
        Ok(Self(
            AuthorizedGuest::of(e2b, parts, &grant.sandbox, &grant.principal, user).await?,
            path,
        ))
    }
}

fn no_path() -> Refusal {
    invalid("give the file's `path`")
}

async fn read(Transfer(inside, path): Transfer, headers: HeaderMap) -> Result<Response> {
    let path = path.ok_or_else(no_path)?;
    let (missing, file) = (format!("path '{path}' does not exist"), inside.target(path));
    // E2B's daemon takes several ranges too. The whole file is a valid answer to those.
    let read = match Range::requested(&headers).unwrap_or_default() {
        Some(range) => download::part(&inside.guest, file, range).await,
        None => download::whole(&inside.guest, file).await,
    };
    Ok(read.map_err(|Refusal(error)| wording::missing(&missing)(error))?)
}

async fn write(
    Transfer(inside, path): Transfer,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Value>> {
    let (content, metadata) = (decoded(&headers, body)?, metadata(&headers)?);
    let attributes = Attributes { prefix: METADATA_PREFIX.into(), values: metadata.clone() };
    let save = async |path, content: ByteStream| {
        let file = inside.guest.overwrite(inside.target(path), attributes.clone(), content).await?;
        let FileInfo { name, path, .. } = file;
        let metadata = Some(&metadata).filter(|metadata| !metadata.is_empty());
        let mut saved = json!({"name": name, "type": "file", "path": path});
        metadata.inspect(|metadata| saved["metadata"] = json!(metadata));
        Ok::<_, Error>(saved)
    };
    let media_type = header(&headers, "Content-Type")?.unwrap_or_default();
    if !media_type.starts_with("multipart/") {
        return Ok(Json(json!([save(path.ok_or_else(no_path)?, content).await?])));
    }

    let held = Arc::new(AtomicUsize::new(0));
    let boundary = multer::parse_boundary(media_type).map_err(malformed)?;
    let mut form = multer::Multipart::new(paced(content, held.clone()), boundary);
    let mut saved = Vec::new();
    while let Some(part) = form.next_field().await.map_err(malformed)? {
        if part.name() != Some("file") {
            continue;
        } else if saved.len() == FILES_PER_UPLOAD {
            return Err(invalid(format!(
                "an upload takes {FILES_PER_UPLOAD} files; those were saved"
            )));
        }
        let path = path.clone().or(part.file_name().map(unescaped)).ok_or_else(no_path)?;
        let held = held.clone();
        held.store(0, Relaxed);
        let content = part.inspect(move |_| held.store(0, Relaxed)).map_err(malformed);
        saved.push(save(path, content.boxed()).await?);
    }
    Ok(Json(saved.into()))
}

fn malformed(error: multer::Error) -> Error {
    match error {
        multer::Error::StreamReadFailed(cause) => Code::InvalidRequest.because(cause),
        error => Code::InvalidRequest.because(format!("the form is malformed: {error}")),
    }
}

/// Reverses the escaping that browsers and the SDKs apply to a part's file name.
fn unescaped(name: &str) -> String {
    let escaped = (1..b' ').chain([b'"']);
    escaped.fold(name.replace(r"\\", r"\"), |name, byte| {
        name.replace(&format!("%{byte:02X}"), &char::from(byte).to_string())
    })
}

/// The multipart parser buffers all ready input, so this yields before each chunk. `held` counts
/// the bytes that the parser has read since it last produced any.
fn paced(content: ByteStream, held: Arc<AtomicUsize>) -> ByteStream {
    let pace = move |piece: bytes::Bytes| {
        let before = held.fetch_add(piece.len(), Relaxed);
        async move {
            tokio::task::yield_now().await;
            let fits = (before < FORM_BUFFER_BYTES).then_some(piece);
            fits.ok_or_else(|| Code::TooLarge.because("the form has over 4 MiB that is in no file"))
        }
    };
    // Yield before EOF too: the parser reports a form as truncated if its start and EOF arrive
    // together.
    let end = stream::once(tokio::task::yield_now()).filter_map(async |()| None);
    content.and_then(pace).chain(end).boxed()
}

fn decoded(headers: &HeaderMap, body: Body) -> Result<ByteStream> {
    match header(headers, "Content-Encoding")? {
        None | Some("identity") => Ok(upload(body).boxed()),
        Some("gzip") => {
            let packed = StreamReader::new(upload(body).map_err(io::Error::other));
            let mut unpacked = GzipDecoder::new(packed);
            unpacked.multiple_members(true);
            let broken =
                |error| Code::InvalidRequest.because(format!("the gzip data is bad: {error}"));
            Ok(ReaderStream::with_capacity(unpacked, UNPACKED_PIECE_BYTES).map_err(broken).boxed())
        }
        Some(other) => Err(invalid(format!("the Content-Encoding {other:?} is not gzip"))),
    }
}

fn metadata(headers: &HeaderMap) -> Result<BTreeMap<String, String>> {
    let named = |name: &axum::http::HeaderName| {
        let key = name.as_str().strip_prefix("x-metadata-")?.to_owned();
        Some(header(headers, name.as_str()).map(|value| (key, value.unwrap_or_default().into())))
    };
    let metadata: BTreeMap<_, String> = headers.keys().filter_map(named).collect::<Result<_>>()?;
    // Checked before the file is touched.
    let bytes = metadata.iter().map(|(key, value)| key.len() + value.len() + ATTRIBUTE_OVERHEAD);
    limits::check_total("metadata", bytes.sum(), METADATA_BYTES, "bytes")?;
    Ok(metadata)
}
