//! The commands that make, list, compare and return to checkpoints.

use anyhow::{Result, bail};
use reqwest::Method;
use warren_client::escape;
use warren_model::{Checkpoint, CreateCheckpoint, Outcome, RollbackSandbox, word};

use super::Context;
use crate::output::{self, Format, note, or_dash};
use crate::progress::Progress;

#[derive(clap::Args)]
pub(crate) struct Save {
    /// An id or a name
    sandbox: String,
    /// A name, which works wherever the checkpoint's id does
    #[arg(long)]
    name: Option<String>,
    /// Save only the disk
    #[arg(long)]
    no_memory: bool,
}

impl Save {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        let save = CreateCheckpoint { name: self.name, memory: Some(!self.no_memory) };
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
    /// List this sandbox's tree, not all of the project's checkpoints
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
        let headings = ["ID", "NAME", "CAUSE", "MEMORY", "STORED", "CREATED", "PARENT", "SANDBOX"];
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
            ]
        })
    }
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
        if let (Format::Text, Some(kept)) = (context.format, &sandbox.kept_checkpoint_id) {
            note(format_args!("to undo this: warren rollback {} {kept}", self.sandbox));
        }
        context.format.show_only_json(&sandbox)
    }
}

#[derive(clap::Args)]
pub(crate) struct Diff {
    /// An id or a name
    sandbox: String,
    /// The earlier checkpoint
    from: String,
    /// The later checkpoint [default: the present]
    to: Option<String>,
    /// Look only under this folder
    #[arg(long)]
    path: Option<String>,
}

impl Diff {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let request = context
            .connect()
            .await?
            .request(Method::GET, &["sandboxes", &self.sandbox, "diff"])
            .await?;
        let request =
            request.query(&[("from", Some(self.from)), ("to", self.to), ("path", self.path)]);
        let diff: warren_model::Diff = Progress::during("Comparing", request.read()).await?;
        context.format.show(&diff, |diff| {
            let kinds = [("A", &diff.added), ("M", &diff.changed), ("D", &diff.removed)];
            let mut lines: Vec<_> = kinds
                .iter()
                .flat_map(|(mark, paths)| paths.iter().map(move |path| (path, mark)))
                .collect();
            lines.sort();
            lines
                .iter()
                .map(|(path, mark)| format!("{mark} {}", escape(path)))
                .collect::<Vec<_>>()
                .join("\n")
        })?;
        if diff.truncated {
            note("there are more differences than these; narrow them with --path");
        }
        Ok(())
    }
}
