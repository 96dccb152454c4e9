//! The commands that make, list and return to checkpoints.

use anyhow::{Result, bail};
use warren_client::escape;
use warren_model::{Checkpoint, CreateCheckpoint, Outcome, RollbackSandbox, Sandbox, word};

use super::{Context, tree};
use crate::output::{self, Format, note, or_dash};
use crate::progress::Progress;

#[derive(clap::Args)]
pub(crate) struct Save {
    /// An id or a name
    sandbox: String,
    /// A name, which works wherever the checkpoint's id does
    #[arg(long)]
    name: Option<String>,
    /// What it is for
    #[arg(long)]
    note: Option<String>,
    /// Save only the disk
    #[arg(long)]
    no_memory: bool,
}

impl Save {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        let save =
            CreateCheckpoint { name: self.name, note: self.note, memory: Some(!self.no_memory) };
        let request = client.post(&["sandboxes", &self.sandbox, "checkpoints"], &save).await?;
        let Some(Outcome::Checkpoint(checkpoint)) =
            Progress::during("Saving", client.operate(request)).await?.result
        else {
            bail!("the server's answer holds no checkpoint");
        };
        context.format.show(&checkpoint, |checkpoint| escape(&checkpoint.id))
    }
}

#[derive(clap::Args)]
pub(crate) struct List {
    /// Draw this sandbox's tree, in place of a list of all the project's checkpoints
    sandbox: Option<String>,
    /// Delete these checkpoints, which harms nothing that was made from them
    #[arg(long, value_name = "CHECKPOINT", num_args = 1.., conflicts_with = "sandbox")]
    rm: Vec<String>,
}

impl List {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        if !self.rm.is_empty() {
            for checkpoint in &self.rm {
                client.delete(&["checkpoints", checkpoint]).await?;
            }
            return Ok(());
        }
        let checkpoints: Vec<Checkpoint> = match &self.sandbox {
            Some(sandbox) => client.list(&["sandboxes", sandbox, "checkpoints"], &[]).await?,
            None => client.list(&["checkpoints"], &[]).await?,
        };
        if let (Some(sandbox), Format::Text) = (&self.sandbox, context.format) {
            return output::print(&draw(&client.get(&["sandboxes", sandbox]).await?, &checkpoints));
        }
        let headings =
            ["ID", "NAME", "CAUSE", "MEMORY", "STORED", "CREATED", "PARENT", "SANDBOX", "NOTE"];
        context.format.list(checkpoints, headings, |checkpoint| {
            [
                checkpoint.id.to_string(),
                or_dash(checkpoint.name.as_ref()),
                word(&checkpoint.cause),
                output::yes_or_no(checkpoint.has_memory),
                output::size(checkpoint.stored_bytes),
                output::time(checkpoint.created_at),
                or_dash(checkpoint.parent_id.as_ref()),
                checkpoint.sandbox_id.to_string(),
                checkpoint.note.clone().unwrap_or_default(),
            ]
        })
    }
}

fn draw(sandbox: &Sandbox, checkpoints: &[Checkpoint]) -> String {
    let headings = ["ID", "TREE", "CAUSE", "MEMORY", "STORED", "CREATED", "NOTE"];
    let rows = tree::rows(checkpoints, sandbox.checkpoint_id.as_ref()).into_iter();
    let rows = rows.map(|(lines, checkpoint)| match checkpoint {
        Some(checkpoint) => [
            checkpoint.id.to_string(),
            format!("{lines}o {}", checkpoint.name.as_deref().unwrap_or_default()),
            word(&checkpoint.cause),
            output::yes_or_no(checkpoint.has_memory),
            output::size(checkpoint.stored_bytes),
            output::time(checkpoint.created_at),
            checkpoint.note.clone().unwrap_or_default(),
        ],
        None => ["-", "@ now", "", "", "", "", ""].map(str::to_owned),
    });
    output::table([headings.map(str::to_owned)].into_iter().chain(rows))
}

#[derive(clap::Args)]
pub(crate) struct Rollback {
    /// An id or a name
    sandbox: String,
    /// An id or a name, from `warren checkpoints SANDBOX`
    checkpoint: String,
    /// Do not keep the present state
    #[arg(long)]
    discard_current: bool,
}

impl Rollback {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        let path = ["sandboxes", &self.sandbox, "rollback"];
        let rollback = RollbackSandbox {
            checkpoint: self.checkpoint,
            keep_current: Some(!self.discard_current),
        };
        let sandbox =
            Progress::during("Rolling back", client.change_sandbox(&path, &rollback)).await?;
        if context.format == Format::Text {
            note_how_to_undo(&self.sandbox, &sandbox);
        }
        context.format.show_only_json(&sandbox)
    }
}

pub(super) fn note_how_to_undo(reference: &str, sandbox: &Sandbox) {
    if let Some(kept) = &sandbox.kept_checkpoint_id {
        note(format_args!("to undo this: warren rollback {reference} {kept}"));
    }
}
