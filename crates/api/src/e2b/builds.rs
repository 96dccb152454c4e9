//! `Template.build`. An SDK announces a build, uploads its files, starts it, and polls its log.

use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::routing::{get, post, put};
use axum::{Extension, Json};
use futures_util::StreamExt;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use warren_control::Caller;
use warren_model::{
    BuildEvent, Code, Operation, OperationId, Outcome, Paging, ProjectId, random_bytes,
    template_name,
};
use warren_recipe::BuildTemplate;

use super::state::{E2b, Routes, Shared};
use super::steps::Plan;
use super::templates::{native_name, uuid_of, with_tag};
use super::unexpected_outcome;
use crate::base::extract::{Input, Path, Query, upload};
use crate::base::problem::{Refusal, Result, invalid};
use crate::base::request_guard::{RequestGuard, key_ended};

/// Longer than a build may take.
const BUILD_KEPT: Duration = Duration::from_secs(6 * 3600);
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

/// Stored as a project note, so that any replica can continue the build.
#[derive(Serialize, Deserialize)]
struct Build {
    id: String,
    request: Announcement,
    operation: Option<OperationId>,
    /// Set once the build has ended and its tags have been applied.
    outcome: Option<warren_model::Result<()>>,
    version: Option<String>,
}

impl E2b {
    async fn save(&self, caller: &Caller, build: &Build) -> Result<()> {
        let name = format!("e2b build {}", build.id);
        Ok(self.control.access.put_note(&caller.project, &name, build, BUILD_KEPT).await?)
    }

    async fn build(&self, caller: &Caller, id: &str) -> Result<Build> {
        self.find_build(caller, id).await?.ok_or_else(no_build)
    }

    async fn find_build(&self, caller: &Caller, id: &str) -> Result<Option<Build>> {
        Ok(self.control.access.note(&caller.project, &format!("e2b build {id}")).await?)
    }

    /// The version that `NAME:BUILD_ID` means. The id is a build's own, or one from a list of tags.
    pub(super) async fn version_built_as(
        &self,
        caller: &Caller,
        reference: &str,
    ) -> Result<Option<String>> {
        let Some((name, id)) = reference.rsplit_once(':') else { return Ok(None) };
        let built = self.find_build(caller, id).await?.and_then(|build| build.version);
        let mut versions = self.relatives(caller, name).await?.into_iter().map(|it| it.id);
        Ok(versions.find(|it| Some(it) == built.as_ref() || uuid_of(it.as_bytes()) == id))
    }
}

fn no_build() -> Refusal {
    Code::NotFound.because("there is no such build; start it again").into()
}

/// Hashed, so that neither the database nor the time that a lookup takes gives the secret away.
fn permit_name(secret: &str, upload: &str) -> String {
    format!("e2b upload {}", uuid_of(format!("{secret} {upload}").as_bytes()))
}

#[derive(Serialize, Deserialize)]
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
    e2b.save(&caller, &Build { id, request, operation: None, outcome: None, version: None })
        .await?;
    Ok((StatusCode::ACCEPTED, Json(reply)))
}

async fn ask_to_upload(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Path((_, hash)): Path<(String, String)>,
    request: Parts,
) -> Result<(StatusCode, Json<Value>)> {
    if !hash.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(invalid("a hash is made of letters and digits"));
    }
    let (project, secret) = (&caller.project, hex::encode(random_bytes::<32>()));
    e2b.control
        .access
        .put_note(project, &permit_name(&secret, &hash), &caller, UPLOAD_TIME)
        .await?;
    let base = e2b.origin.base_url(&request)?;
    let url = format!("{base}/templates/uploads/{hash}?project={project}&secret={secret}");
    let present = e2b.control.templates.upload(&caller, &hash).await.is_ok();
    Ok((StatusCode::CREATED, Json(json!({"present": present, "url": url}))))
}

#[derive(Deserialize)]
struct Permit {
    project: ProjectId,
    secret: String,
}

async fn receive(
    e2b: Shared,
    Path(hash): Path<String>,
    Query(Permit { project, secret }): Query<Permit>,
    Extension(request_guard): Extension<RequestGuard>,
    body: Body,
) -> Result<StatusCode> {
    let access = &e2b.control.access;
    let caller: Caller =
        access.note(&project, &permit_name(&secret, &hash)).await?.ok_or_else(no_build)?;
    let key = access.key_in_force(&caller.key.id, caller.key.created_at.as_millisecond()).await?;
    request_guard.bind_to(&e2b.control, &key.ok_or_else(key_ended)?)?;
    e2b.control.templates.put_upload(&caller, &hash, upload(body).boxed()).await?;
    Ok(StatusCode::OK)
}

async fn start(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Path((_, id)): Path<(String, String)>,
    Input(plan): Input<Plan>,
) -> Result<StatusCode> {
    let mut build = e2b.build(&caller, &id).await?;
    if build.operation.is_none() {
        let Announcement { name, cpu_count: vcpus, memory_mb: memory_mib, .. } = &build.request;
        let request = BuildTemplate {
            name: name.clone(),
            vcpus: *vcpus,
            memory_mib: *memory_mib,
            ..plan.into_request()?
        };
        let operation = e2b.control.templates.build(&caller, request).await?;
        build.operation = Some(operation.id.clone());
        e2b.save(&caller, &build).await?;
        // If this task is interrupted, the next status request finishes the job.
        tokio::spawn(async move { e2b.finish(&caller, build, operation).await.is_ok() });
    }
    Ok(StatusCode::ACCEPTED)
}

impl E2b {
    async fn finish(&self, caller: &Caller, build: Build, operation: Operation) -> Result<Build> {
        let operation = self.ended(caller, operation).await?;
        let mut version = None;
        let outcome = match (operation.error, operation.result) {
            (Some(problem), _) => Err(problem.into()),
            (None, Some(Outcome::Template(template))) => {
                match self.tag(caller, &build.request, version.insert(template.id)).await {
                    // Not the build's fault, so the next look at its status tries again.
                    Err(error) if error.code.retryable() => return Err(error.into()),
                    tagged => tagged,
                }
            }
            (None, _) => return Err(unexpected_outcome()),
        };
        let build = Build { outcome: Some(outcome), version, ..build };
        self.save(caller, &build).await.map(|()| build)
    }

    async fn tag(
        &self,
        caller: &Caller,
        Announcement { name, tags, .. }: &Announcement,
        version: &str,
    ) -> warren_model::Result<()> {
        for tag in tags {
            self.control.templates.tag(caller, &with_tag(name, tag), version).await?;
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
    let mut build = e2b.build(&caller, &id).await?;
    if let (Some(id), None) = (&build.operation, &build.outcome) {
        let operation = e2b.control.operations.get(&caller, id, Duration::ZERO).await?;
        if operation.state.has_ended() {
            build = e2b.finish(&caller, build, operation).await?;
        }
    }
    let mut reply = json!({"templateID": build.request.name, "buildID": id, "logs": []});
    // Read before the log, so that a build that is reported as ended has its complete log.
    reply["status"] = json!(match (&build.operation, &build.outcome) {
        (None, _) => "waiting",
        (_, None) => "building",
        (_, Some(Ok(()))) => "ready",
        (_, Some(Err(error))) => {
            reply["reason"] = json!({"message": error.detail});
            "error"
        }
    });
    let mut entries = Vec::new();
    if let Some(operation) = &build.operation {
        let paging = Paging { limit: None, cursor: position.logs_offset.map(|it| it.to_string()) };
        let log =
            e2b.control.templates.build_log(&caller, operation, &paging, Duration::ZERO).await?;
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
