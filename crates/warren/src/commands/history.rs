//! The commands that show a sandbox's steps, and take them back.

use anyhow::{Result, bail};
use warren_client::{Client, escape};
use warren_model::{Outcome, PromoteFork, Step, UndoSteps, Undone, word};

use super::Context;
use super::checkpoints::note_how_to_undo;
use crate::output::{self, Format, note};
use crate::progress::Progress;

/// A longer summary is cut, so that a step stays on one line.
const SUMMARY_CHARS: usize = 100;
const UNDONE_NAMED: usize = 20;

pub(super) async fn steps_of(client: &Client, sandbox: &str) -> Result<Vec<Step>> {
    client.list(&["sandboxes", sandbox, "steps"], &[]).await
}

pub(super) fn brief(step: &Step) -> String {
    match step.summary.char_indices().nth(SUMMARY_CHARS) {
        Some((end, _)) => format!("{}…", &step.summary[..end]),
        None => step.summary.clone(),
    }
}

#[derive(clap::Args)]
pub(crate) struct History {
    /// An id or a name
    sandbox: String,
    /// Show all about this step, with the end of its output
    #[arg(value_name = "N")]
    step: Option<u64>,
}

impl History {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        if let Some(n) = self.step {
            let step: Step =
                client.get(&["sandboxes", &self.sandbox, "steps", &n.to_string()]).await?;
            return context.format.show(&step, |step| {
                let fields = output::fields(&Step { output: None, ..step.clone() });
                let output = step.output.iter().flat_map(|output| output.lines()).map(escape);
                format!("{fields}\n\n{}", Vec::from_iter(output).join("\n")).trim_end().into()
            });
        }
        let headings = ["N", "STARTED", "KIND", "ENDED", "EFFECTS", "SUMMARY"];
        context.format.list(steps_of(&client, &self.sandbox).await?, headings, |step| {
            let effects = [
                (step.changed, "files"),
                (!step.outside.is_empty(), "outside"),
                (step.undone, "undone"),
            ];
            let effects = Vec::from_iter(effects.iter().filter(|it| it.0).map(|it| it.1));
            [
                step.n.to_string(),
                output::time(step.started_at),
                word(&step.kind),
                step.ending(),
                if effects.is_empty() { "-".into() } else { effects.join(",") },
                brief(step),
            ]
        })
    }
}

#[derive(clap::Args)]
pub(crate) struct Undo {
    /// An id or a name
    sandbox: String,
    /// How many of the newest steps that changed something [default: 1]
    #[arg(long, value_name = "N")]
    steps: Option<u32>,
    /// Go back to before this step, from `warren history`
    #[arg(long, value_name = "N", conflicts_with = "steps")]
    before: Option<u64>,
}

impl Undo {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        let undo = UndoSteps { steps: self.steps, before: self.before };
        // Going to before a step that is undone brings back those that led to it.
        let mut were_undone = match self.before {
            Some(_) => steps_of(&client, &self.sandbox).await?,
            None => Vec::new(),
        };
        were_undone.retain(|step| step.undone);
        let request = client.post(&["sandboxes", &self.sandbox, "undo"], &undo).await?;
        let Some(Outcome::Undone(undone)) =
            Progress::during("Undoing", client.operate(request)).await?.result
        else {
            bail!("the server's answer does not say what was undone");
        };
        if context.format == Format::Json {
            return context.format.show_only_json(&undone);
        }
        let Undone { sandbox, undone, outside, outside_truncated, memory_at } = *undone;
        // The undo is done, so a failure to name its steps must not pass for its own.
        let steps = steps_of(&client, &sandbox.id).await.unwrap_or_default();
        let line = |n: &u64| {
            let summary = steps.iter().find(|step| step.n == *n).map(brief);
            [format!("undid {n}"), summary.unwrap_or_default()]
        };
        output::print(&output::table(undone.iter().take(UNDONE_NAMED).map(line)))?;
        if let Some(more @ 1..) = undone.len().checked_sub(UNDONE_NAMED) {
            output::print(&format!("and {more} more"))?;
        }
        let is_back = |step: &&Step| !step.undone && were_undone.iter().any(|it| it.n == step.n);
        let redone = steps.iter().filter(is_back).map(|it| [format!("redid {}", it.n), brief(it)]);
        output::print(&output::table(redone))?;
        outside.iter().for_each(|outside| note(format_args!("stays done outside: {outside}")));
        if outside_truncated {
            note("more than that left the sandbox, and stays done too");
        }
        note(format_args!("its memory is from {}", output::time(memory_at)));
        note_how_to_undo(&self.sandbox, &sandbox);
        Ok(())
    }
}

#[derive(clap::Args)]
pub(crate) struct Promote {
    /// The id or name of the sandbox that takes the state over
    sandbox: String,
    /// The id or name of the fork, or of any sandbox from the same template. It runs on
    fork: String,
}

impl Promote {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        let (path, promote) =
            (["sandboxes", &self.sandbox, "promote"], PromoteFork { from: self.fork });
        let sandbox = Progress::during("Promoting", client.change_sandbox(&path, &promote)).await?;
        if context.format == Format::Text {
            note_how_to_undo(&self.sandbox, &sandbox);
        }
        context.format.show_only_json(&sandbox)
    }
}
