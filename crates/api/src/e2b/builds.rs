//! `Template.build`. An SDK announces a build, uploads its files, starts it, and polls its log.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::routing::{get, post, put};
use axum::{Extension, Json};
use futures_util::StreamExt;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use warren_control::Caller;
use warren_model::{BuildEvent, Code, Operation, Outcome, Paging, random_bytes, template_name};
use warren_recipe::BuildTemplate;

use super::steps::Plan;
use super::templates::{native_name, uuid_of, with_tag};
use super::{E2b, Routes, Shared, unexpected_outcome};
use crate::native::extract::{Input, Path, Query};
use crate::native::problem::{Result, invalid};
use crate::native::upload;

/// Of each project. The oldest is forgotten, though it goes on if it has started.
const BUILDS_KEPT: usize = 64;
const MAX_TAGS: usize = 100;
const UPLOAD_TIME: Duration = Duration::from_secs(3600);
const LOG_PAGE: usize = 100;

pub(super) fn routes() -> Routes {
    Routes::new()
        .route("/v3/templates", post(announce))
        .route("/templates/{id}/files/{hash}", get(ask_to_upload))
        .route("/v2/templates/{id}/builds/{build}", post(start))
        .route("/templates/{id}/builds/{build}/status", get(status))
}

/// The SDKs send no key with an upload, so its URL holds a secret.
pub(super) fn upload_route() -> Routes {
    Routes::new().route("/templates/uploads/{hash}", put(receive))
}

/// Oldest first. They last until the server stops, as builds and uploads do.
#[derive(Default)]
pub(super) struct Builds(Mutex<VecDeque<Arc<Build>>>);

struct Build {
    id: String,
    caller: Caller,
    request: Announcement,
    announced: Instant,
    upload_secret: String,
    operation: OnceLock<String>,
    /// Set once it has ended, and has its tags.
    outcome: OnceLock<warren_model::Result<()>>,
}

impl Builds {
    fn add(&self, build: Build) {
        let (mut builds, project) = (self.0.lock(), build.caller.key.project_id.clone());
        builds.push_back(Arc::new(build));
        let is_own = |build: &Arc<Build>| build.caller.key.project_id == project;
        let mut surplus =
            0..builds.iter().filter(|it| is_own(it)).count().saturating_sub(BUILDS_KEPT);
        builds.retain(|build| !is_own(build) || surplus.next().is_none());
    }

    fn newest(&self, is_it: impl Fn(&Build) -> bool) -> Result<Arc<Build>> {
        let found = self.0.lock().iter().rev().find(|build| is_it(build)).cloned();
        Ok(found.ok_or_else(|| Code::NotFound.because("there is no such build; start it again"))?)
    }

    fn of(&self, caller: &Caller, is_it: impl Fn(&Build) -> bool) -> Result<Arc<Build>> {
        self.newest(|build| build.caller.key.project_id == caller.key.project_id && is_it(build))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Announcement {
    #[serde(alias = "alias")]
    name: String,
    #[serde(default)]
    tags: Vec<String>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
}

async fn announce(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Input(mut request): Input<Announcement>,
) -> Result<(StatusCode, Json<Value>)> {
    request.name = template_name(native_name(&request.name))?.into();
    if request.tags.len() > MAX_TAGS {
        return Err(invalid(format!("a build takes at most {MAX_TAGS} tags")));
    }
    for tag in &request.tags {
        template_name(&with_tag(&request.name, tag))?;
    }
    let (id, Announcement { name, tags, .. }) = (uuid_of(&random_bytes::<16>()), &request);
    let reply = json!({
        "templateID": name, "buildID": id, "public": false,
        "names": [name], "aliases": [name], "tags": tags,
    });
    e2b.builds.add(Build {
        id,
        caller,
        request,
        announced: Instant::now(),
        upload_secret: hex::encode(random_bytes::<32>()),
        operation: OnceLock::new(),
        outcome: OnceLock::new(),
    });
    Ok((StatusCode::ACCEPTED, Json(reply)))
}

async fn ask_to_upload(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Path((name, hash)): Path<(String, String)>,
    request: Parts,
) -> Result<(StatusCode, Json<Value>)> {
    if !hash.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(invalid("a hash is made of letters and digits"));
    }
    let secret = &e2b.builds.of(&caller, |build| build.request.name == name)?.upload_secret;
    let url =
        format!("{}/templates/uploads/{hash}?secret={secret}", e2b.origin.base_url(&request)?);
    let present = e2b.control.upload(&caller, &hash).is_ok();
    Ok((StatusCode::CREATED, Json(json!({"present": present, "url": url}))))
}

#[derive(Deserialize)]
struct Permit {
    secret: String,
}

async fn receive(
    e2b: Shared,
    Path(hash): Path<String>,
    Query(Permit { secret }): Query<Permit>,
    body: Body,
) -> Result<StatusCode> {
    // Hashed, so that the time that comparing takes says nothing.
    let given = uuid_of(secret.as_bytes());
    let build = e2b.builds.newest(|build| {
        build.announced.elapsed() < UPLOAD_TIME && uuid_of(build.upload_secret.as_bytes()) == given
    })?;
    e2b.control.put_upload(&build.caller, &hash, upload(body).boxed()).await?;
    Ok(StatusCode::OK)
}

async fn start(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Path((_, id)): Path<(String, String)>,
    Input(plan): Input<Plan>,
) -> Result<StatusCode> {
    let build = e2b.builds.of(&caller, |build| build.id == id)?;
    if build.operation.get().is_none() {
        let Announcement { name, cpu_count: vcpus, memory_mb: memory_mib, .. } = &build.request;
        let request = BuildTemplate {
            name: name.clone(),
            vcpus: *vcpus,
            memory_mib: *memory_mib,
            ..plan.into_request()?
        };
        let operation = e2b.control.build_template(&caller, request).await?;
        build.operation.get_or_init(|| operation.id.clone());
        tokio::spawn(async move {
            let outcome = e2b.finish(&build, operation).await;
            build.outcome.get_or_init(|| outcome.map_err(|refusal| refusal.0));
        });
    }
    Ok(StatusCode::ACCEPTED)
}

impl E2b {
    async fn finish(
        &self,
        Build { caller, request, .. }: &Build,
        operation: Operation,
    ) -> Result<()> {
        let Some(Outcome::Template(template)) = self.outcome(caller, operation).await? else {
            return Err(unexpected_outcome());
        };
        for tag in &request.tags {
            self.control.tag_template(caller, &with_tag(&request.name, tag), &template.id).await?;
        }
        Ok(())
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Position {
    logs_offset: Option<u64>,
}

async fn status(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Path((_, id)): Path<(String, String)>,
    Query(position): Query<Position>,
) -> Result<Json<Value>> {
    let build = e2b.builds.of(&caller, |build| build.id == id)?;
    let mut reply = json!({"templateID": build.request.name, "buildID": id, "logs": []});
    // Read before the log, so that one which has ended is whole.
    reply["status"] = json!(match (build.operation.get(), build.outcome.get()) {
        (None, _) => "waiting",
        (_, None) => "building",
        (_, Some(Ok(()))) => "ready",
        (_, Some(Err(error))) => {
            reply["reason"] = json!({"message": error.detail});
            "error"
        }
    });
    let mut entries = Vec::new();
    if let Some(operation) = build.operation.get() {
        let paging = Paging { limit: None, cursor: position.logs_offset.map(|it| it.to_string()) };
        let log = e2b.control.build_log(&caller, operation, &paging, Duration::ZERO).await?;
        // The SDK counts entries to find its place, so each that was dropped needs one too.
        let dropped = (0..log.missed).map(|_| entry("debug", "(dropped)".into()));
        entries.extend(dropped.chain(log.items.into_iter().map(describe)).take(LOG_PAGE));
    }
    reply["logEntries"] = entries.into();
    Ok(Json(reply))
}

fn describe(event: BuildEvent) -> Value {
    match event {
        BuildEvent::Step { number, total, summary } => {
            entry("info", format!("[{number}/{total}] {summary}"))
        }
        BuildEvent::Cached => entry("info", "cached".into()),
        BuildEvent::Download { bytes, total } => {
            entry("debug", format!("downloaded {bytes} of {total} bytes"))
        }
        BuildEvent::Output { line: message } | BuildEvent::Note { message } => {
            entry("info", message)
        }
    }
}

fn entry(level: &str, message: String) -> Value {
    json!({"timestamp": Timestamp::now(), "level": level, "message": message})
}
