//! Templates and their tags. A template's id is its name, and the tag `default` is no tag.

use std::collections::BTreeSet;

use axum::http::StatusCode;
use axum::routing::{any, delete, get, post};
use axum::{Extension, Json};
use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::{Value, json};
use warren_control::{BASE, Caller, E2B_BASE, is_built_in};
use warren_model::{Code, Paging, Template};

use super::state::{E2b, Routes, Shared};
use super::{ENVD_VERSION, unsupported};
use crate::base::extract::{Input, Path};
use crate::base::problem::Result;

const DEFAULT_TAG: &str = "default";

pub(super) fn routes() -> Routes {
    let no_listing = any(async || unsupported("listing a template's builds"));
    Routes::new()
        .route("/templates", get(list))
        .route("/templates/aliases/{name}", get(exists))
        .route("/templates/tags", post(tag).delete(untag))
        .route("/templates/{id}/tags", get(tags))
        .route("/templates/{id}", delete(remove))
        .route("/templates/{id}/builds", no_listing.clone())
        .route("/v2/templates", get(list))
        .route("/v2/templates/{id}", no_listing)
}

pub(super) fn native_name(name: &str) -> &str {
    name.strip_suffix(DEFAULT_TAG).and_then(|name| name.strip_suffix(':')).unwrap_or(name)
}

fn split(name: &str) -> (&str, &str) {
    name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, DEFAULT_TAG))
}

/// `name`, with `tag` in place of its own. `tag` may be written `NAME:TAG` too.
pub(super) fn with_tag(name: &str, tag: &str) -> String {
    let tag = tag.rsplit(':').next().unwrap_or(tag);
    native_name(&format!("{}:{tag}", split(name).0)).into()
}

/// The SDKs parse the id of a build as a UUID.
pub(super) fn uuid_of(text: &[u8]) -> String {
    let digits = hex::encode(digest(&SHA256, text));
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-")
}

impl E2b {
    /// The SDKs' default is `base`. Its stand-in with E2B's tools takes minutes to build, which no
    /// first create should wait for, so it is used once it is there.
    pub(super) async fn template_for<'a>(&self, caller: &Caller, id: &'a str) -> Result<&'a str> {
        let name = native_name(id);
        if name != BASE {
            return Ok(name);
        }
        match self.control.templates.get(caller, E2B_BASE).await {
            Err(error) if error.code == Code::TemplateNotFound => Ok(BASE),
            found => Ok(found.map(|_| E2B_BASE)?),
        }
    }

    async fn all_templates(&self, caller: &Caller) -> Result<Vec<Template>> {
        let (mut found, mut cursor) = (Vec::new(), None);
        loop {
            let page =
                self.control.templates.list(caller, &Paging { limit: Some(1000), cursor }).await?;
            found.extend(page.items);
            cursor = page.next_cursor;
            if cursor.is_none() {
                return Ok(found);
            }
        }
    }

    /// The templates that differ from `name` only in their tag.
    pub(super) async fn relatives(&self, caller: &Caller, name: &str) -> Result<Vec<Template>> {
        let mut found = self.all_templates(caller).await?;
        found.retain(|it| split(&it.name).0 == split(name).0);
        Ok(found)
    }

    async fn family(&self, caller: &Caller, name: &str) -> Result<Vec<Template>> {
        let found = self.relatives(caller, name).await?;
        let missing = || Code::TemplateNotFound.because(format!("there is no template {name:?}"));
        Ok(Some(found).filter(|found| !found.is_empty()).ok_or_else(missing)?)
    }
}

async fn list(e2b: Shared, Extension(caller): Extension<Caller>) -> Result<Json<Vec<Value>>> {
    let describe = |it: Template| {
        json!({
            "templateID": it.name,
            "aliases": [it.name],
            "names": [it.name],
            "buildID": uuid_of(it.id.as_bytes()),
            "buildStatus": "ready",
            "public": it.shared,
            "cpuCount": it.vcpus,
            "memoryMB": it.memory_mib,
            "diskSizeMB": it.disk_mib,
            "envdVersion": ENVD_VERSION,
            "createdAt": it.created_at,
            "updatedAt": it.created_at,
            "createdBy": null,
            "lastSpawnedAt": null,
        })
    };
    Ok(Json(e2b.all_templates(&caller).await?.into_iter().map(describe).collect()))
}

async fn exists(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    if name.contains(':') {
        e2b.control.templates.get(&caller, native_name(&name)).await?;
    } else if !is_built_in(&name) {
        e2b.family(&caller, &name).await?;
    }
    Ok(Json(json!({"templateID": name, "public": false})))
}

#[derive(Deserialize)]
struct Tags {
    #[serde(alias = "target")]
    name: String,
    tags: Vec<String>,
}

async fn tag(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Input(Tags { name, tags }): Input<Tags>,
) -> Result<(StatusCode, Json<Value>)> {
    let version = e2b.control.templates.get(&caller, native_name(&name)).await?.id;
    for tag in &tags {
        e2b.control.templates.tag(&caller, &with_tag(&name, tag), &version).await?;
    }
    Ok((StatusCode::CREATED, Json(json!({"buildID": uuid_of(version.as_bytes()), "tags": tags}))))
}

async fn untag(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Input(Tags { name, tags }): Input<Tags>,
) -> Result<StatusCode> {
    let names: BTreeSet<_> = tags.iter().map(|tag| with_tag(&name, tag)).collect();
    // Checked first, so that nothing is removed if any tag is wrong.
    for name in &names {
        e2b.control.templates.get(&caller, name).await?;
    }
    for name in &names {
        e2b.control.templates.delete(&caller, name).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

async fn tags(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    let show = |Template { name, id, created_at, .. }| json!({"tag": split(&name).1, "buildID": uuid_of(id.as_bytes()), "createdAt": created_at});
    Ok(Json(e2b.family(&caller, &name).await?.into_iter().map(show).collect()))
}

/// Snapshots are deleted here too.
async fn remove(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    match e2b.origin_of(&caller, &id).await? {
        (_, Some(snapshot)) => e2b.control.sandboxes.delete_checkpoint(&caller, &snapshot).await?,
        _ => e2b.control.templates.delete(&caller, native_name(&id)).await?,
    }
    Ok(StatusCode::NO_CONTENT)
}
