//! The tools that show a sandbox's steps and take them back.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use warren_model::{Outcome, Page, PromoteFork, Result, Sandbox, Step, UndoSteps, Undone};

use super::lifecycle::{lacks, rewound, sandbox_in};
use super::{Effect, Sandboxes, Tool};
use crate::answer::{Answer, TEXT_BYTES, clip};
use crate::api::Request;

const LISTED_STEPS: u32 = 30;
const SUMMARY_BYTES: usize = 200;
const LISTED_OUTSIDE: usize = 5;
const UNDONE_OUTSIDE: usize = 30;

/// List a sandbox's steps, newest first: each command, code cell and file write, how it ended,
/// whether it changed files, and what it sent outside. With `step`, gives that one, and the end of
/// its output.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct List {
    /// A sandbox's id or name.
    sandbox: String,
    /// A step's number.
    step: Option<u64>,
    /// The `next_cursor` of an earlier call, for older steps.
    cursor: Option<String>,
}

impl Tool for List {
    const NAME: &'static str = "list_steps";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        if let Some(n) = self.step {
            let path = ["sandboxes", &id, "steps", &n.to_string()];
            let step: Step = sandboxes.api.read(Request::get(&path)).await?;
            let mut answer = Answer::of(summary(&step).to_string());
            answer.quote("output", &step.output.unwrap_or_default());
            return Ok(answer);
        }
        let path = ["sandboxes", &id, "steps"];
        let request =
            Request::get(&path).with("newest_first", true).page(LISTED_STEPS, self.cursor);
        let page: Page<Step> = sandboxes.api.read(request).await?;
        let steps = Vec::from_iter(page.items.iter().map(summary));
        Ok(Answer::of(json!({"steps": steps, "next_cursor": page.next_cursor}).to_string()))
    }
}

fn summary(step: &Step) -> serde_json::Value {
    let mut summary = json!({
        "step": step.n,
        "kind": step.kind,
        "summary": clip(&step.summary, SUMMARY_BYTES),
        "ended": step.ending(),
        "changed": step.changed,
    });
    if !step.outside.is_empty() {
        summary["outside"] = named(&step.outside, LISTED_OUTSIDE, step.outside_truncated).into();
    }
    if step.undone {
        summary["undone"] = true.into();
    }
    summary
}

fn named(outside: &[warren_model::Outside], limit: usize, is_truncated: bool) -> Vec<String> {
    let more = (is_truncated || outside.len() > limit).then(|| "and more".into());
    outside.iter().take(limit).map(ToString::to_string).chain(more).collect()
}

/// Show what changed in a sandbox's files, as a patch: in one step, or since before a step. With
/// neither, since the sandbox started. It leaves out .git, and shows the first 16 KiB.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Patch {
    /// A sandbox's id or name.
    sandbox: String,
    /// Shows what this step changed.
    step: Option<u64>,
    /// Shows what has changed from before this step until now.
    before: Option<u64>,
    /// Looks only under this path, which is quicker; `/` by default.
    path: Option<String>,
    /// Names or globs to leave out, such as `node_modules` or `*.pyc`.
    exclude: Option<Vec<String>>,
}

impl Tool for Patch {
    const NAME: &'static str = "show_patch";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        let path = ["sandboxes", &id, "diff"];
        let mut request = Request::get(&path).with("format", "patch").with("binary", false);
        let numbers = [("step", self.step), ("before", self.before)];
        request
            .query
            .extend(numbers.iter().filter_map(|(name, n)| Some((*name, (*n)?.to_string()))));
        request.query.extend(self.path.map(|path| ("path", path)));
        request.query.extend(self.exclude.into_iter().flatten().map(|glob| ("exclude", glob)));
        let mut patch = Vec::new();
        sandboxes.api.send(request).await?.read_past(TEXT_BYTES, &mut patch).await?;
        if patch.is_empty() {
            return Ok(Answer::of("No file's content differs."));
        }
        let mut answer = Answer::default();
        answer.quote("patch", &String::from_utf8_lossy(&patch[..patch.len().min(TEXT_BYTES)]));
        if patch.len() > TEXT_BYTES {
            answer.say("The patch is cut here. Narrow it with `path` or `exclude`.");
        }
        Ok(answer)
    }
}

/// Undo the newest step that changed something, or several: files, processes and variables go back.
/// No checkpoint is needed beforehand. Returns the steps that were undone, and what they sent
/// outside, which stays done. To undo the undo, roll back to its `undo_checkpoint`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Undo {
    /// A sandbox's id or name.
    sandbox: String,
    /// How many steps that changed something; 1 by default.
    steps: Option<u32>,
    /// In place of `steps`: goes back to before this step.
    before: Option<u64>,
}

impl Tool for Undo {
    const NAME: &'static str = "undo";
    const EFFECT: Effect = Effect::Destroys;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        let (path, undo) =
            (["sandboxes", &id, "undo"], UndoSteps { steps: self.steps, before: self.before });
        let Some(Outcome::Undone(undone)) =
            sandboxes.api.operate(Request::post(&path, &undo)?).await?
        else {
            return Err(lacks("list of undone steps"));
        };
        let Undone { sandbox, undone, outside, outside_truncated, memory_at } = *undone;
        let mut summary = rewound(&sandbox);
        summary["undone"] = undone.into();
        summary["outside"] = named(&outside, UNDONE_OUTSIDE, outside_truncated).into();
        summary["memory_at"] = memory_at.to_string().into();
        Ok(Answer::of(summary.to_string()))
    }
}

/// Keep the best of several forks: a sandbox takes over a fork's files, processes and variables, and
/// keeps its own id. The fork runs on. The state that the sandbox leaves is saved as `undo_checkpoint`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Promote {
    /// The id or name of the sandbox that takes the state over.
    sandbox: String,
    /// The fork's id or name.
    from: String,
}

impl Tool for Promote {
    const NAME: &'static str = "promote";
    const EFFECT: Effect = Effect::Destroys;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        let promote = PromoteFork { from: sandboxes.find(&self.from).await?.id.to_string() };
        let path = ["sandboxes", &id, "promote"];
        let outcome = sandboxes.api.operate(Request::post(&path, &promote)?).await?;
        Ok(Answer::of(rewound(&sandbox_in(outcome)?).to_string()))
    }
}
