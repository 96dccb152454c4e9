//! The tools that make, save, rewind and end sandboxes.

use axum::http::Method;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use warren_model::limits::{PAGE_ITEMS, check_name, check_range};
use warren_model::{
    Checkpoint, Code, CreateCheckpoint, Error, ForkSandbox, IdKind, Outcome, Page, PauseSandbox,
    Result, RollbackSandbox, Sandbox,
};

use super::{Effect, Sandboxes, Tool};
use crate::answer::{Answer, clip};
use crate::api::Request;
use crate::scope::LABEL_FILTER;

const LISTED_SANDBOXES: u32 = 50;
const LISTED_CHECKPOINTS: u32 = 50;
const SUGGESTED_CHECKPOINTS: usize = 20;
const COPIES: u32 = 10;
/// Bounds a sandbox's `reason`, which may quote the guest.
const REASON_BYTES: usize = 512;

/// Create a sandbox: a Linux virtual machine that keeps its files and processes between calls.
/// Returns its id. The operator has fixed its software, size and network access. It pauses when
/// idle, wakes when used, and lasts until it is deleted. A server's first sandbox can take minutes;
/// if the call times out, look in list_sandboxes before you repeat it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Create {
    /// Works in place of the id. Letters, digits, `-`, `_` and `.`.
    name: Option<String>,
}

impl Tool for Create {
    const NAME: &'static str = "create_sandbox";
    const EFFECT: Effect = Effect::Adds;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        let Sandboxes { api, scope } = sandboxes;
        check_name(self.name.as_deref(), IdKind::Sandbox)?;
        let request = Request::post(&["sandboxes"], &scope.new_sandbox(self.name))?;
        // The model chose only the name, which is valid, so the operator's settings are at fault.
        let outcome = api.operate(request).await.map_err(|error| match error.code {
            Code::InvalidRequest => error
                .code
                .because(format!("the operator's settings are wrong, so tell the user: {error}")),
            _ => error,
        })?;
        let sandbox = sandbox_in(outcome)?;
        if let Err(error) = api.prepare(&sandbox.id).await {
            // The first failure is the one to report.
            let _ = delete(sandboxes, &sandbox.id).await;
            return Err(error);
        }
        let mut answer = Answer::of(summary(&sandbox).to_string());
        answer.say(scope.describe_network());
        Ok(answer)
    }
}

/// List the sandboxes that these tools can use, newest first. Some may be another conversation's.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct List {
    /// The `next_cursor` of an earlier call, for more.
    cursor: Option<String>,
}

impl Tool for List {
    const NAME: &'static str = "list_sandboxes";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, Sandboxes { api, scope }: &Sandboxes) -> Result<Answer> {
        let request = Request::get(&["sandboxes"]).with(LABEL_FILTER, scope.label());
        let page: Page<Sandbox> = api.read(request.page(LISTED_SANDBOXES, self.cursor)).await?;
        let usable = page.items.iter().filter(|sandbox| scope.admit(sandbox).is_ok());
        let usable: Vec<_> = usable.map(summary).collect();
        Ok(Answer::of(json!({"sandboxes": usable, "next_cursor": page.next_cursor}).to_string()))
    }
}

/// Save a sandbox as it is now: its files, its running processes and the variables of run_code.
/// It is quick, and the sandbox runs on. Returns an id for rollback and fork.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Save {
    /// A sandbox's id or name.
    sandbox: String,
    /// Works in place of the checkpoint's id. Letters, digits, `-`, `_` and `.`.
    name: Option<String>,
    /// What it is for.
    note: Option<String>,
}

impl Tool for Save {
    const NAME: &'static str = "checkpoint";
    const EFFECT: Effect = Effect::Adds;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        let (path, save) = (
            ["sandboxes", &id, "checkpoints"],
            CreateCheckpoint { name: self.name, note: self.note, memory: None },
        );
        match sandboxes.api.operate(Request::post(&path, &save)?).await? {
            Some(Outcome::Checkpoint(Checkpoint { id, name, .. })) => {
                Ok(Answer::of(json!({"checkpoint": id, "name": name}).to_string()))
            }
            _ => Err(lacks("checkpoint")),
        }
    }
}

/// List the checkpoints that a sandbox can roll back to or fork from, newest first, 50 at a time.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Checkpoints {
    /// A sandbox's id or name.
    sandbox: String,
    /// From an earlier call, for more.
    cursor: Option<String>,
}

impl Tool for Checkpoints {
    const NAME: &'static str = "list_checkpoints";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        let path = ["sandboxes", &id, "checkpoints"];
        let request = Request::get(&path).page(LISTED_CHECKPOINTS, self.cursor);
        let page: Page<Checkpoint> = sandboxes.api.read(request).await?;
        let items = page.items.iter().map(|Checkpoint { id, name, note, cause, created_at, .. }| {
            json!({"id": id, "name": name, "note": note, "cause": cause, "created_at": created_at})
        });
        let listed = json!({"checkpoints": Vec::from_iter(items), "cursor": page.next_cursor});
        Ok(Answer::of(listed.to_string()))
    }
}

/// Take a sandbox back to a checkpoint: its files, processes and variables. What it did over the
/// network stays done. The state that it leaves is saved as `undo_checkpoint`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Rollback {
    /// A sandbox's id or name.
    sandbox: String,
    /// The id or name of one of its checkpoints.
    checkpoint: String,
}

impl Tool for Rollback {
    const NAME: &'static str = "rollback";
    const EFFECT: Effect = Effect::Destroys;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        let path = ["sandboxes", &id, "rollback"];
        let rollback = RollbackSandbox { checkpoint: self.checkpoint, keep_current: None };
        let outcome = from_checkpoint(sandboxes, &id, Request::post(&path, &rollback)?).await?;
        Ok(Answer::of(rewound(&sandbox_in(outcome)?).to_string()))
    }
}

/// Make independent running copies of a sandbox, with its files, processes and variables, to try
/// several things from one state. The original runs on. Returns the copies' ids. Running programs
/// draw the same random numbers in each copy, until they are reseeded.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Fork {
    /// A sandbox's id or name.
    sandbox: String,
    /// How many copies; 1 by default.
    #[schemars(range(min = 1, max = COPIES))]
    count: Option<u32>,
    /// Copy this checkpoint of the sandbox, and not its present state.
    checkpoint: Option<String>,
    /// Copy the sandbox as it was before this step.
    before: Option<u64>,
}

impl Tool for Fork {
    const NAME: &'static str = "fork";
    const EFFECT: Effect = Effect::Adds;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        check_range("count", self.count, 1..=COPIES)?;
        let Sandbox { id, network, .. } = sandboxes.find(&self.sandbox).await?;
        let fork = ForkSandbox {
            count: self.count,
            checkpoint: self.checkpoint,
            before: self.before,
            // Pin the policy that was checked, in case the parent's has changed since.
            network: Some(network),
            ..ForkSandbox::default()
        };
        let path = ["sandboxes", &id, "fork"];
        match from_checkpoint(sandboxes, &id, Request::post(&path, &fork)?).await? {
            Some(Outcome::Forked(forked)) => {
                let copies: Vec<_> = forked.sandboxes.iter().map(summary).collect();
                Ok(Answer::of(json!({"sandboxes": copies}).to_string()))
            }
            _ => Err(lacks("sandboxes")),
        }
    }
}

/// Pause a sandbox, which frees its memory and loses nothing. The next call that runs something in
/// it, or touches its files, wakes it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Pause {
    /// A sandbox's id or name.
    sandbox: String,
}

impl Tool for Pause {
    const NAME: &'static str = "pause_sandbox";
    const EFFECT: Effect = Effect::Adds;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        let path = ["sandboxes", &id, "pause"];
        let outcome =
            sandboxes.api.operate(Request::post(&path, &PauseSandbox::default())?).await?;
        Ok(Answer::of(summary(&sandbox_in(outcome)?).to_string()))
    }
}

/// Delete a sandbox with its files and checkpoints, for good. Its forks live on.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Delete {
    /// A sandbox's id or name.
    sandbox: String,
}

impl Tool for Delete {
    const NAME: &'static str = "delete_sandbox";
    const EFFECT: Effect = Effect::Destroys;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        delete(sandboxes, &id).await?;
        Ok(Answer::of(json!({"deleted": id}).to_string()))
    }
}

/// Also purges the sandbox's checkpoints, which no tool could reach afterwards.
async fn delete(sandboxes: &Sandboxes, id: &str) -> Result<()> {
    let path = ["sandboxes", id];
    sandboxes.api.operate(Request::new(Method::DELETE, &path).with("purge", true)).await.map(drop)
}

/// Runs an operation that names a checkpoint. If it is not found, the error lists those that exist.
async fn from_checkpoint(
    Sandboxes { api, .. }: &Sandboxes,
    sandbox: &str,
    request: Request<'_>,
) -> Result<Option<Outcome>> {
    let error = match api.operate(request).await {
        Err(error) if error.code == Code::CheckpointNotFound => error,
        outcome => return outcome,
    };
    let path = ["sandboxes", sandbox, "checkpoints"];
    let tree: Page<Checkpoint> =
        api.read(Request::get(&path).page(*PAGE_ITEMS.end(), None)).await?;
    let saved = tree.items.into_iter().filter(|checkpoint| !checkpoint.automatic);
    let saved: Vec<_> = saved
        .take(SUGGESTED_CHECKPOINTS)
        .map(|saved| saved.name.unwrap_or(saved.id.to_string()))
        .collect();
    Err(error.code.because(format!("{error}; its newest checkpoints are {saved:?}")))
}

fn summary(sandbox: &Sandbox) -> Value {
    let Sandbox { id, name, state, template, size, reason, .. } = sandbox;
    let mut summary = json!({
        "id": id,
        "name": name,
        "state": state,
        "template": template,
        "memory_mib": size.memory_mib,
    });
    if let Some(reason) = reason {
        summary["reason"] = clip(reason, REASON_BYTES).into();
    }
    summary
}

/// For a sandbox that has just left a state.
pub(super) fn rewound(sandbox: &Sandbox) -> Value {
    let mut summary = summary(sandbox);
    summary["undo_checkpoint"] = sandbox.kept_checkpoint_id.as_deref().into();
    summary
}

pub(super) fn sandbox_in(outcome: Option<Outcome>) -> Result<Sandbox> {
    match outcome {
        Some(Outcome::Sandbox(sandbox)) => Ok(*sandbox),
        _ => Err(lacks("sandbox")),
    }
}

pub(super) fn lacks(what: &str) -> Error {
    Code::Internal.because(format!("the server's answer holds no {what}"))
}
