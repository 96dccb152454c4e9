//! Files and archives. Contents are streamed both ways, at the pace of the slower side.

mod on_volumes;

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use hex::FromHex;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;
use warren_model::{FileInfo, MakeDirectory, MoveFile, Page, Paging, limits};
use warren_node_api::{Guest, Target};

use super::access::Subject;
use super::openapi::{Binary, GuestProblems};
use super::state::{Api, Shared, Table};
use crate::base::download;
use crate::base::extract::{Input, Query, upload};
use crate::base::problem::{Result, invalid};
use crate::base::range::Range;

pub(super) fn routes() -> Table {
    Table::default()
        .routes(routes!(read_file, write_file, delete_file))
        .routes(routes!(stat_file))
        .routes(routes!(list_files))
        .routes(routes!(make_directory))
        .routes(routes!(move_file))
        .routes(routes!(read_archive, write_archive))
        .merge(on_volumes::routes())
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct PathQuery {
    /// A relative path starts at the template's `WORKDIR`, or else at the user's home.
    #[param(min_length = 1)]
    path: String,
    /// Owns whatever is made. The template's user by default.
    user: Option<String>,
}

impl PathQuery {
    /// Checked here too, so that no VM is started for an invalid path.
    fn target(self) -> Result<Target> {
        limits::check_path("path", &self.path)?;
        Ok(Target { path: self.path, user: self.user })
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct When {
    /// Reads from this checkpoint in the sandbox's tree, and leaves the sandbox alone.
    checkpoint: Option<String>,
}

impl When {
    async fn guest(&self, api: &Api, subject: &Subject) -> Result<Guest> {
        match &self.checkpoint {
            Some(checkpoint) => {
                Ok(api.control.sandboxes.guest_at(&subject.selected, checkpoint).await?)
            }
            None => subject.guest().await,
        }
    }
}

/// Read a file
///
/// Links are followed. If the read fails midway, the reply is cut off and never looks complete.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/files", tag = "files",
    params(PathQuery, When, ("Range" = Option<String>, Header, nullable = false, description = "One range of bytes.", example = "bytes=0-99")),
    responses(
        (status = 200, body = Binary, content_type = "application/octet-stream"),
        (status = 206, body = Binary, content_type = "application/octet-stream", headers(("Content-Range" = String))),
        (status = 416, headers(("Content-Range" = String))),
        GuestProblems,
    )
)]
async fn read_file(
    api: Shared,
    subject: Subject,
    Query(place): Query<PathQuery>,
    Query(when): Query<When>,
    headers: HeaderMap,
) -> Result<Response> {
    let (file, range) = (place.target()?, Range::requested(&headers)?);
    let guest = when.guest(&api, &subject).await?;
    match range {
        Some(range) => download::part(&guest, file, range).await,
        None => download::whole(&guest, file).await,
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Permissions {
    /// In octal, like `755`.
    #[param(pattern = "^0?[0-7]{1,4}$")]
    mode: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Condition {
    /// Writes only over a file whose contents have this SHA-256, in hex.
    #[param(pattern = "^[0-9a-fA-F]{64}$")]
    if_sha256: Option<String>,
}

/// Write a file
///
/// Its parents are made. If the upload breaks off, an existing file is left as it was.
#[utoipa::path(
    put, path = "/v1/sandboxes/{sandbox}/files", tag = "files", params(PathQuery, Permissions, Condition),
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = 200, body = FileInfo), (status = 412), GuestProblems)
)]
async fn write_file(
    subject: Subject,
    Query(place): Query<PathQuery>,
    Query(Permissions { mode }): Query<Permissions>,
    Query(Condition { if_sha256 }): Query<Condition>,
    body: Body,
) -> Result<Json<FileInfo>> {
    let (file, mode) = (place.target()?, mode.as_deref().map(parse_mode).transpose()?);
    let expected = if_sha256.as_deref().map(parse_sha256).transpose()?;
    let guest = subject.guest().await?;
    Ok(Json(match expected {
        Some(sha256) => guest.replace(file, mode, sha256, upload(body)).await?,
        None => guest.write(file, mode, upload(body)).await?,
    }))
}

fn parse_sha256(digits: &str) -> Result<[u8; 32]> {
    FromHex::from_hex(digits).map_err(|_| invalid("`if_sha256` must be 64 hexadecimal digits"))
}

fn parse_mode(octal: &str) -> Result<u32> {
    let mode = u32::from_str_radix(octal, 8).ok().filter(|mode| *mode <= 0o7777);
    mode.ok_or_else(|| invalid(format!("`mode` is {octal:?}; give it in octal, like 644")))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Recursion {
    /// Deletes a directory with all that is in it.
    recursive: Option<bool>,
}

/// Delete a file or a directory
#[utoipa::path(delete, path = "/v1/sandboxes/{sandbox}/files", tag = "files", params(PathQuery, Recursion), responses((status = 204), GuestProblems))]
async fn delete_file(
    subject: Subject,
    Query(place): Query<PathQuery>,
    Query(Recursion { recursive }): Query<Recursion>,
) -> Result<StatusCode> {
    let file = place.target()?;
    let guest = subject.guest().await?;
    match recursive {
        Some(true) => guest.remove_all(file).await?,
        _ => guest.remove(file).await?,
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Describe a file
///
/// A link is described, not followed.
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/files/stat", tag = "files", params(PathQuery, When), responses((status = 200, body = FileInfo), GuestProblems))]
async fn stat_file(
    api: Shared,
    subject: Subject,
    Query(place): Query<PathQuery>,
    Query(when): Query<When>,
) -> Result<Json<FileInfo>> {
    let file = place.target()?;
    Ok(Json(when.guest(&api, &subject).await?.stat(file).await?))
}

/// List a directory, by name
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/files/list", tag = "files", params(PathQuery, When, Paging), responses((status = 200, body = Page<FileInfo>), GuestProblems))]
async fn list_files(
    api: Shared,
    subject: Subject,
    Query(place): Query<PathQuery>,
    Query(when): Query<When>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<FileInfo>>> {
    let directory = place.target()?;
    Ok(Json(when.guest(&api, &subject).await?.list(directory, paging).await?))
}

/// Make a directory
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/files/mkdir", tag = "files", request_body = MakeDirectory, responses((status = 200, body = FileInfo), GuestProblems))]
async fn make_directory(
    subject: Subject,
    Input(MakeDirectory { path, user }): Input<MakeDirectory>,
) -> Result<Json<FileInfo>> {
    Ok(Json(subject.guest().await?.make_directory(Target { path, user }).await?))
}

/// Move a file or a directory
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/files/move", tag = "files", request_body = MoveFile, responses((status = 200, body = FileInfo), GuestProblems))]
async fn move_file(
    subject: Subject,
    Input(MoveFile { from, to, user }): Input<MoveFile>,
) -> Result<Json<FileInfo>> {
    limits::check_path("from", &from)?;
    Ok(Json(subject.guest().await?.rename(Target { path: from, user }, to).await?))
}

/// Read a directory's contents as a tar archive
///
/// The sandbox makes the archive, so unpack it as you would a stranger's.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/files/archive", tag = "files", params(PathQuery, When),
    responses((status = 200, body = Binary, content_type = "application/x-tar"), GuestProblems)
)]
async fn read_archive(
    api: Shared,
    subject: Subject,
    Query(place): Query<PathQuery>,
    Query(when): Query<When>,
) -> Result<Response> {
    let directory = place.target()?;
    Ok(download::archive(when.guest(&api, &subject).await?.pack(directory).await?))
}

/// Unpack a tar archive, plain or gzipped, into a directory
#[utoipa::path(
    put, path = "/v1/sandboxes/{sandbox}/files/archive", tag = "files", params(PathQuery),
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = 200, body = FileInfo), GuestProblems)
)]
async fn write_archive(
    subject: Subject,
    Query(place): Query<PathQuery>,
    body: Body,
) -> Result<Json<FileInfo>> {
    let directory = place.target()?;
    Ok(Json(subject.guest().await?.unpack(directory, upload(body)).await?))
}
