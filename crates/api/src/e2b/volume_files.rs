//! A volume's files, for the holder of its token.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use axum::routing::get;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use warren_model::Code;
use warren_node_api::{Details, EntryKind, Guest, Target};

use super::state::{E2b, Routes};
use super::unsupported;
use crate::base::download;
use crate::base::extract::{Input, Path, Query, upload};
use crate::base::problem::{Refusal, Result};
use crate::base::request_guard::RequestGuard;
use crate::base::tokens::bearer;

/// The ids that a volume shows for every file.
const OWNER: u32 = 1000;

pub(super) fn routes() -> Routes {
    Routes::new()
        .route("/volumecontent/{id}/file", get(read).put(write))
        .route("/volumecontent/{id}/dir", get(list).post(make_directory))
        .route("/volumecontent/{id}/path", get(stat).patch(update).delete(remove))
}

/// The file that the request names, on the volume whose token it holds.
struct File {
    volume: Guest,
    target: Target,
}

impl FromRequestParts<Arc<E2b>> for File {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, e2b: &Arc<E2b>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Named {
            path: String,
        }
        let Path::<String>(id) = Path::from_request_parts(parts, e2b).await?;
        let refused = || {
            Code::Unauthenticated.because("send the volume's token, from a key that still exists")
        };
        let token = bearer(&parts.headers).unwrap_or_default();
        let (key, created_ms) = e2b.tokens.key_behind(&id, token).ok_or_else(refused)?;
        let principal =
            e2b.control.access.key_in_force(key, created_ms).await?.ok_or_else(refused)?;
        RequestGuard::of(&parts.extensions).bind_to(&e2b.control, &principal)?;
        let Query(Named { path }) = Query::from_request_parts(parts, e2b).await?;
        let target = Target { path: format!("/{path}"), user: None };
        Ok(Self { volume: e2b.control.volumes.files_by_id(&id).await?, target })
    }
}

impl File {
    async fn described(self) -> Result<Json<Value>> {
        Ok(Json(show(self.volume.describe(self.target).await?)))
    }
}

fn show(Details { entry, .. }: Details) -> Value {
    let time = |nanos: i64| Timestamp::from_nanosecond(nanos.into()).unwrap_or_default();
    let mut shown = json!({
        "name": entry.path.rsplit('/').next(),
        "path": entry.path,
        "type": match entry.kind {
            EntryKind::File => "file",
            EntryKind::Directory => "directory",
            EntryKind::Symlink => "symlink",
            EntryKind::Other => "unknown",
        },
        "size": entry.size,
        "mode": entry.mode,
        "uid": entry.uid,
        "gid": entry.gid,
        // Reads are not recorded.
        "atime": time(entry.modified_unix_nanos),
        "mtime": time(entry.modified_unix_nanos),
        "ctime": time(entry.changed_unix_nanos),
    });
    if let Some(target) = entry.link_target {
        shown["target"] = target.into();
    }
    shown
}

#[derive(Deserialize)]
struct Options {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    force: Option<bool>,
    depth: Option<u32>,
}

impl Options {
    fn checked_mode(&self) -> Result<Option<u32>> {
        if [self.uid, self.gid].into_iter().flatten().any(|id| id != OWNER) {
            return Err(unsupported(
                "owners on a volume, whose files belong to the user of each sandbox",
            ));
        }
        Ok(self.mode)
    }

    /// `force: false` forbids replacing a file, and making its parents.
    async fn check_force(&self, File { volume, target }: &File) -> Result<()> {
        if self.force == Some(false) {
            let parent = std::path::Path::new(&target.path).parent().and_then(|it| it.to_str());
            volume.stat(Target { path: parent.unwrap_or("/").into(), user: None }).await?;
            if let Ok(found) = volume.stat(target.clone()).await {
                return Err(Code::FileConflict
                    .because(format!("{} exists already", found.path))
                    .into());
            }
        }
        Ok(())
    }
}

async fn read(file: File) -> Result<Response> {
    download::whole(&file.volume, file.target).await
}

async fn write(
    file: File,
    Query(options): Query<Options>,
    body: Body,
) -> Result<(StatusCode, Json<Value>)> {
    options.check_force(&file).await?;
    file.volume.write(file.target.clone(), options.checked_mode()?, upload(body)).await?;
    Ok((StatusCode::CREATED, file.described().await?))
}

async fn list(file: File, Query(options): Query<Options>) -> Result<Json<Value>> {
    let entries = file.volume.describe_beneath(file.target, options.depth.unwrap_or(1).max(1));
    Ok(Json(entries.await?.into_iter().map(show).collect()))
}

async fn make_directory(
    file: File,
    Query(options): Query<Options>,
) -> Result<(StatusCode, Json<Value>)> {
    let mode = options.checked_mode()?;
    options.check_force(&file).await?;
    file.volume.make_directory(file.target.clone()).await?;
    if let Some(mode) = mode {
        file.volume.set_mode(file.target.clone(), mode).await?;
    }
    Ok((StatusCode::CREATED, file.described().await?))
}

async fn stat(file: File) -> Result<Json<Value>> {
    file.described().await
}

async fn update(file: File, Input(options): Input<Options>) -> Result<Json<Value>> {
    if let Some(mode) = options.checked_mode()? {
        file.volume.set_mode(file.target.clone(), mode).await?;
    }
    file.described().await
}

async fn remove(file: File) -> Result<StatusCode> {
    file.volume.remove_all(file.target).await?;
    Ok(StatusCode::NO_CONTENT)
}
