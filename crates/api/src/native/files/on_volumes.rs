//! A volume's files, with no sandbox. Each route is like a sandbox's.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use axum::{Extension, Json};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;
use warren_control::Caller;
use warren_model::{Code, FileInfo, MakeDirectory, MoveFile, Page, Paging};
use warren_node_api::{Guest, Target};

use super::{Permissions, Recursion, parse_mode};
use crate::base::download;
use crate::base::extract::{Input, Path, Query, upload};
use crate::base::problem::{Refusal, Result, invalid};
use crate::base::range::Range;
use crate::native::openapi::{Binary, GuestProblems};
use crate::native::state::{Api, Table};

pub(super) fn routes() -> Table {
    Table::default()
        .routes(routes!(read_volume_file, write_volume_file, delete_volume_file))
        .routes(routes!(stat_volume_file))
        .routes(routes!(list_volume_files))
        .routes(routes!(make_volume_directory))
        .routes(routes!(move_volume_file))
        .routes(routes!(read_volume_archive, write_volume_archive))
}

/// Those of the volume that the path names.
struct Files(Guest);

impl FromRequestParts<Arc<Api>> for Files {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self> {
        let Path::<String>(volume) = Path::from_request_parts(parts, api).await?;
        let caller = Extension::<Caller>::from_request_parts(parts, api).await;
        let Extension(caller) = caller.map_err(|error| Code::Internal.because(error))?;
        Ok(Self(api.control.volumes.files(&caller, &volume).await?))
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Place {
    /// It starts at the volume's root.
    #[param(min_length = 1)]
    path: String,
}

impl From<Place> for Target {
    fn from(Place { path }: Place) -> Self {
        Self { path, user: None }
    }
}

fn ownerless(path: String, user: Option<String>) -> Result<Target> {
    match user {
        Some(_) => Err(invalid("a volume's files have no owners; leave out `user`")),
        None => Ok(Place { path }.into()),
    }
}

/// Read a volume's file
#[utoipa::path(
    get, path = "/v1/volumes/{volume}/files", tag = "volumes",
    params(Place, ("Range" = Option<String>, Header, nullable = false, description = "One range of bytes.", example = "bytes=0-99")),
    responses(
        (status = 200, body = Binary, content_type = "application/octet-stream"),
        (status = 206, body = Binary, content_type = "application/octet-stream", headers(("Content-Range" = String))),
        (status = 416, headers(("Content-Range" = String))),
        GuestProblems,
    )
)]
async fn read_volume_file(
    Files(files): Files,
    Query(place): Query<Place>,
    headers: HeaderMap,
) -> Result<Response> {
    match Range::requested(&headers)? {
        Some(range) => download::part(&files, place.into(), range).await,
        None => download::whole(&files, place.into()).await,
    }
}

/// Write a volume's file
#[utoipa::path(
    put, path = "/v1/volumes/{volume}/files", tag = "volumes", params(Place, Permissions),
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = 200, body = FileInfo), GuestProblems)
)]
async fn write_volume_file(
    Files(files): Files,
    Query(place): Query<Place>,
    Query(Permissions { mode }): Query<Permissions>,
    body: Body,
) -> Result<Json<FileInfo>> {
    let mode = mode.as_deref().map(parse_mode).transpose()?;
    Ok(Json(files.write(place.into(), mode, upload(body)).await?))
}

/// Delete a volume's file or directory
#[utoipa::path(delete, path = "/v1/volumes/{volume}/files", tag = "volumes", params(Place, Recursion), responses((status = 204), GuestProblems))]
async fn delete_volume_file(
    Files(files): Files,
    Query(place): Query<Place>,
    Query(Recursion { recursive }): Query<Recursion>,
) -> Result<StatusCode> {
    match recursive {
        Some(true) => files.remove_all(place.into()).await?,
        _ => files.remove(place.into()).await?,
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Describe a volume's file
#[utoipa::path(get, path = "/v1/volumes/{volume}/files/stat", tag = "volumes", params(Place), responses((status = 200, body = FileInfo), GuestProblems))]
async fn stat_volume_file(
    Files(files): Files,
    Query(place): Query<Place>,
) -> Result<Json<FileInfo>> {
    Ok(Json(files.stat(place.into()).await?))
}

/// List a volume's directory, by name
#[utoipa::path(get, path = "/v1/volumes/{volume}/files/list", tag = "volumes", params(Place, Paging), responses((status = 200, body = Page<FileInfo>), GuestProblems))]
async fn list_volume_files(
    Files(files): Files,
    Query(place): Query<Place>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<FileInfo>>> {
    Ok(Json(files.list(place.into(), paging).await?))
}

/// Make a directory in a volume
#[utoipa::path(post, path = "/v1/volumes/{volume}/files/mkdir", tag = "volumes", request_body = MakeDirectory, responses((status = 200, body = FileInfo), GuestProblems))]
async fn make_volume_directory(
    Files(files): Files,
    Input(MakeDirectory { path, user }): Input<MakeDirectory>,
) -> Result<Json<FileInfo>> {
    Ok(Json(files.make_directory(ownerless(path, user)?).await?))
}

/// Move a file or a directory within a volume
#[utoipa::path(post, path = "/v1/volumes/{volume}/files/move", tag = "volumes", request_body = MoveFile, responses((status = 200, body = FileInfo), GuestProblems))]
async fn move_volume_file(
    Files(files): Files,
    Input(MoveFile { from, to, user }): Input<MoveFile>,
) -> Result<Json<FileInfo>> {
    Ok(Json(files.rename(ownerless(from, user)?, to).await?))
}

/// Read a volume's directory as a tar archive
///
/// Sandboxes choose what is in it, so unpack it as you would a stranger's.
#[utoipa::path(
    get, path = "/v1/volumes/{volume}/files/archive", tag = "volumes", params(Place),
    responses((status = 200, body = Binary, content_type = "application/x-tar"), GuestProblems)
)]
async fn read_volume_archive(Files(files): Files, Query(place): Query<Place>) -> Result<Response> {
    Ok(download::archive(files.pack(place.into()).await?))
}

/// Unpack a tar archive, plain or gzipped, into a volume's directory
#[utoipa::path(
    put, path = "/v1/volumes/{volume}/files/archive", tag = "volumes", params(Place),
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = 200, body = FileInfo), GuestProblems)
)]
async fn write_volume_archive(
    Files(files): Files,
    Query(place): Query<Place>,
    body: Body,
) -> Result<Json<FileInfo>> {
    Ok(Json(files.unpack(place.into(), upload(body)).await?))
}
