//! Describing, arranging and watching files. Their contents go through [`super::files`].

use std::collections::BTreeMap;

use axum::Json;
use axum::response::Response;
use axum::routing::post;
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use warren_model::Code;
use warren_node_api::{Change, ChangeKind, Details, EntryKind};

use super::access::{AuthorizedGuest, from_home};
use super::connect::{self, Framed};
use super::state::Routes;
use super::wording::missing;
use crate::base::extract::Input;
use crate::base::problem::Result;

/// A file's metadata is in the extended attributes whose names start with this.
pub(super) const METADATA_PREFIX: &str = "user.e2b.";

pub(super) fn routes() -> Routes {
    Routes::new()
        .route("/filesystem.Filesystem/Stat", post(stat))
        .route("/filesystem.Filesystem/MakeDir", post(make_directory))
        .route("/filesystem.Filesystem/Move", post(rename))
        .route("/filesystem.Filesystem/Remove", post(remove))
        .route("/filesystem.Filesystem/ListDir", post(list))
        .route("/filesystem.Filesystem/WatchDir", post(watch))
        .route("/filesystem.Filesystem/CreateWatcher", post(add_watcher))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(changes))
        .route("/filesystem.Filesystem/RemoveWatcher", post(remove_watcher))
}

/// Each call reads the fields that it needs. Protobuf leaves out those that are empty.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Call {
    path: String,
    source: String,
    destination: String,
    depth: u32,
    recursive: bool,
    include_entry: bool,
    watcher_id: String,
}

async fn described(inside: &AuthorizedGuest, path: String) -> Result<Json<Value>> {
    let details = inside.guest.describe(inside.target(path)).await;
    Ok(Json(json!({"entry": entry(details.map_err(missing("file not found"))?)})))
}

async fn stat(inside: AuthorizedGuest, Input(call): Input<Call>) -> Result<Json<Value>> {
    described(&inside, call.path).await
}

async fn make_directory(inside: AuthorizedGuest, Input(call): Input<Call>) -> Result<Json<Value>> {
    let target = inside.target(call.path);
    if let Ok(Details { entry, target: end, .. }) = inside.guest.describe(target.clone()).await {
        // Adapters match on these words, which are those of E2B's guest daemon.
        let (code, words) = match end.as_ref().unwrap_or(&entry).kind {
            EntryKind::Directory => (Code::NameTaken, "directory already exists"),
            _ => (Code::FileConflict, "path already exists but it is not a directory"),
        };
        return Err(code.because(format!("{words}: {}", target.path)).into());
    }
    described(&inside, inside.guest.make_directory(target).await?.path).await
}

async fn rename(inside: AuthorizedGuest, Input(call): Input<Call>) -> Result<Json<Value>> {
    let from = warren_node_api::Target { path: from_home(call.source), user: inside.user.clone() };
    let moved = inside.guest.rename(from, from_home(call.destination)).await;
    described(&inside, moved.map_err(missing("source file not found"))?.path).await
}

async fn remove(inside: AuthorizedGuest, Input(call): Input<Call>) -> Result<Json<Value>> {
    // An empty path must not mean the working directory here.
    let file = warren_node_api::Target { path: from_home(call.path), user: inside.user };
    match inside.guest.remove_all(file).await {
        Err(error) if error.code != Code::FileNotFound => Err(error.into()),
        _ => Ok(Json(json!({}))),
    }
}

async fn list(inside: AuthorizedGuest, Input(call): Input<Call>) -> Result<Json<Value>> {
    let found = inside.guest.describe_beneath(inside.target(call.path), call.depth.max(1)).await;
    let found = found.map_err(missing("path not found"))?;
    Ok(Json(json!({"entries": Vec::from_iter(found.into_iter().map(entry))})))
}

async fn watch(inside: AuthorizedGuest, Framed(call): Framed<Call>) -> Result<Response> {
    let directory = inside.target(call.path);
    let changes = inside.guest.watch(directory, call.recursive, call.include_entry).await;
    let changes = changes
        .map_err(missing("path not found"))?
        .map_ok(|change| json!({"filesystem": event(change)}));
    let messages = stream::iter([Ok(json!({"start": {}}))]).chain(changes);
    Ok(connect::reply(messages, json!({"keepalive": {}})))
}

async fn add_watcher(inside: AuthorizedGuest, Input(call): Input<Call>) -> Result<Json<Value>> {
    let directory = inside.target(call.path);
    let id = inside.guest.add_watcher(directory, call.recursive, call.include_entry).await;
    Ok(Json(json!({"watcherId": id.map_err(missing("path not found"))?})))
}

async fn changes(inside: AuthorizedGuest, Input(call): Input<Call>) -> Result<Json<Value>> {
    let changes = inside.guest.changes(call.watcher_id).await?;
    Ok(Json(json!({"events": Vec::from_iter(changes.into_iter().map(event))})))
}

async fn remove_watcher(inside: AuthorizedGuest, Input(call): Input<Call>) -> Result<Json<Value>> {
    inside.guest.remove_watcher(call.watcher_id).await?;
    Ok(Json(json!({})))
}

fn event(Change { path, kind, details }: Change) -> Value {
    let kind = match kind {
        ChangeKind::Created => "EVENT_TYPE_CREATE",
        ChangeKind::Written => "EVENT_TYPE_WRITE",
        ChangeKind::Removed => "EVENT_TYPE_REMOVE",
        ChangeKind::MovedAway => "EVENT_TYPE_RENAME",
        ChangeKind::MetadataChanged => "EVENT_TYPE_CHMOD",
    };
    json!({"name": path, "type": kind, "entry": details.map(entry)})
}

/// A link has the type and mode of what it leads to.
fn entry(Details { entry, owner, group, target, attributes }: Details) -> Value {
    let end = target.as_ref().unwrap_or(&entry);
    let kind = match end.kind {
        EntryKind::Directory => "FILE_TYPE_DIRECTORY",
        EntryKind::Symlink => "FILE_TYPE_SYMLINK",
        EntryKind::File | EntryKind::Other => "FILE_TYPE_FILE",
    };
    let metadata: BTreeMap<_, _> = (attributes.iter())
        .filter_map(|(name, value)| Some((name.strip_prefix(METADATA_PREFIX)?, value)))
        .collect();
    json!({
        "name": entry.path.rsplit('/').next(),
        "path": entry.path,
        "type": kind,
        "size": entry.size.to_string(),
        "mode": end.mode & 0o777,
        "permissions": permissions(entry.kind, entry.mode),
        "owner": owner,
        "group": group,
        "modifiedTime": Timestamp::from_nanosecond(entry.modified_unix_nanos.into()).ok(),
        "symlinkTarget": target.as_ref().map(|target| &target.path).or(entry.link_target.as_ref()),
        "isSymlink": entry.kind == EntryKind::Symlink,
        "metadata": metadata,
    })
}

/// As Go writes a mode: letters for the kind and the special bits, or else a dash.
fn permissions(kind: EntryKind, mode: u32) -> String {
    let marks = [
        (kind == EntryKind::Directory, 'd'),
        (kind == EntryKind::Symlink, 'L'),
        (mode & 0o4000 != 0, 'u'),
        (mode & 0o2000 != 0, 'g'),
        (mode & 0o1000 != 0, 't'),
    ];
    let marks = String::from_iter(marks.into_iter().filter_map(|(is, mark)| is.then_some(mark)));
    let marks = if marks.is_empty() { "-" } else { &marks };
    let letters = "rwxrwxrwx".chars().zip((0..9).rev());
    let letters = letters.map(|(letter, bit)| if mode >> bit & 1 == 1 { letter } else { '-' });
    marks.chars().chain(letters).collect()
}
