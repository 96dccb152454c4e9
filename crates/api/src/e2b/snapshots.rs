//! Snapshots, which are explicit checkpoints. A name means the newest that has it.

use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use warren_control::Caller;
use warren_model::{
    Checkpoint, Code, CreateCheckpoint, IdKind, Outcome, Paging, SandboxId, limits,
};

use super::access::Subject;
use super::state::{E2b, Routes, Shared};
use super::{Pages, listed, unexpected_outcome};
use crate::base::extract::{Input, Query};
use crate::base::problem::Result;

pub(super) fn routes() -> Routes {
    Routes::new().route("/sandboxes/{id}/snapshots", post(create)).route("/snapshots", get(list))
}

impl E2b {
    /// By id or name.
    pub(super) async fn snapshot(
        &self,
        caller: &Caller,
        reference: &str,
    ) -> Result<Option<Checkpoint>> {
        let newest = Paging { limit: Some(1), cursor: None };
        Ok(self
            .control
            .sandboxes
            .explicit_checkpoints(caller, None, Some(reference), &newest)
            .await?
            .items
            .pop())
    }
}

fn show(checkpoint: Checkpoint) -> Value {
    json!({"snapshotID": checkpoint.id, "names": checkpoint.name.as_slice()})
}

async fn create(
    e2b: Shared,
    Subject(selected, caller): Subject,
    Input(CreateCheckpoint { name, note, memory }): Input<CreateCheckpoint>,
) -> Result<(StatusCode, Json<Value>)> {
    limits::check_name(name.as_deref(), IdKind::Checkpoint)?;
    if let Some(name) = &name
        && e2b.control.templates.get(&caller, name).await.is_ok()
    {
        return Err(Code::NameTaken.because(format!("{name:?} names a template")).into());
    }
    // Named only once it exists, so that a failure leaves the name where it was.
    let saving = e2b
        .control
        .sandboxes
        .checkpoint(&selected, CreateCheckpoint { name: None, note, memory })
        .await?;
    let Some(Outcome::Checkpoint(checkpoint)) = e2b.outcome(&caller, saving).await? else {
        return Err(unexpected_outcome());
    };
    e2b.control.sandboxes.keep_as_snapshot(&selected, &checkpoint.id, name.as_deref()).await?;
    Ok((StatusCode::CREATED, Json(show(Checkpoint { name, ..checkpoint }))))
}

#[derive(Deserialize)]
struct Search {
    #[serde(rename = "sandboxID")]
    sandbox: Option<SandboxId>,
    name: Option<String>,
}

async fn list(
    e2b: Shared,
    Extension(caller): Extension<Caller>,
    Query(Search { sandbox, name }): Query<Search>,
    Query(pages): Query<Pages>,
) -> Result<Response> {
    let (sandbox, name) = (sandbox.as_ref(), name.as_deref());
    Ok(listed(
        e2b.control.sandboxes.explicit_checkpoints(&caller, sandbox, name, &pages.into()).await?,
        show,
    ))
}
