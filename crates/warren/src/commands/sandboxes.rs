//! The commands that make, list, pause and delete sandboxes.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use warren_client::escape;
use warren_model::{
    CreateSandbox, ForkSandbox, Outcome, Page, PauseSandbox, Project, ResumeSandbox, Sandbox,
    State, word,
};

use super::network::Access;
use super::options::{OptionFlags, with_option_flags};
use super::size::Size;
use super::templates::build_on_first_use;
use super::volumes::Mounts;
use super::{Context, Pair, api_word, map, metadata_filter, pair};
use crate::output::{self, note, or_dash};
use crate::progress::Progress;
use crate::signals::Signals;
use crate::status::{FAILURE, SUCCESS, Status};

#[derive(clap::Args)]
struct QueueOptions {
    /// Wait this long for the host to have room [default: 0]
    #[arg(long, value_name = "SECONDS")]
    queue: Option<u32>,
}

/// What a new sandbox starts from.
#[derive(clap::Args)]
pub(super) struct Origin {
    /// Start from this template, or from an image such as python:3.12-slim [default: base]
    #[arg(long)]
    template: Option<String>,
    /// Start from this checkpoint
    #[arg(long, conflicts_with = "template")]
    checkpoint: Option<String>,
    #[command(flatten)]
    size: Size,
    #[command(flatten)]
    mounts: Mounts,
    #[command(flatten)]
    queueing: QueueOptions,
}

impl Origin {
    pub(super) fn request(&self) -> CreateSandbox {
        let Size { vcpus, memory_mib, disk_mib } = self.size;
        let (template, checkpoint) = (self.template.clone(), self.checkpoint.clone());
        CreateSandbox {
            template,
            checkpoint,
            vcpus,
            memory_mib,
            disk_mib,
            volumes: self.mounts.given(),
            queue_s: self.queueing.queue,
            ..CreateSandbox::default()
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct Create {
    #[command(flatten)]
    origin: Origin,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    settings: OptionFlags,
}

impl Create {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let mut create =
            with_option_flags!(self.settings, CreateSandbox { ..self.origin.request() });
        let mirrors = self.access.grant(&mut create)?;
        create.options().check()?;
        let client = context.connect().await?;
        let mut signals = Signals::catch()?;
        build_on_first_use(&client, &create, &mut signals).await?;
        let creating = client.change_sandbox(&["sandboxes"], &create);
        let sandbox = signals.interrupt(Progress::during("Starting a sandbox", creating)).await?;
        signals.interrupt(mirrors.apply(&client, &sandbox.id)).await?;
        context.format.show(&sandbox, |sandbox| escape(&sandbox.id))
    }
}

#[derive(clap::Args)]
pub(crate) struct Fork {
    /// An id or a name
    sandbox: String,
    /// How many copies, up to 100; several with a name are NAME-1, NAME-2 and so on [default: 1]
    #[arg(long, value_name = "N")]
    count: Option<u32>,
    /// Copy this checkpoint of the sandbox, not its present state
    #[arg(long)]
    checkpoint: Option<String>,
    /// Copy the sandbox as it was before this step, from `warren history`
    #[arg(long, value_name = "N", conflicts_with = "checkpoint")]
    before: Option<u64>,
    #[command(flatten)]
    queueing: QueueOptions,
    #[command(flatten, next_help_heading = "Options that the copies otherwise inherit")]
    settings: OptionFlags,
    #[command(flatten)]
    mounts: Mounts,
}

impl Fork {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let mut fork = with_option_flags!(
            self.settings,
            ForkSandbox {
                count: self.count,
                checkpoint: self.checkpoint,
                before: self.before,
                network: None,
                volumes: self.mounts.given(),
                queue_s: self.queueing.queue
            }
        );
        let client = context.connect().await?;
        if let Some(added) = fork.metadata.take() {
            let parent: Sandbox = client.get(&["sandboxes", &self.sandbox]).await?;
            fork.metadata = Some(parent.metadata.into_iter().chain(added).collect());
        }
        let request = client.post(&["sandboxes", &self.sandbox, "fork"], &fork).await?;
        let Some(Outcome::Forked(forked)) =
            Progress::during("Forking", client.operate(request)).await?.result
        else {
            bail!("the server's answer holds no sandboxes");
        };
        context.format.show(&forked, |forked| ids(&forked.sandboxes))
    }
}

fn ids(sandboxes: &[Sandbox]) -> String {
    output::table(sandboxes.iter().map(|sandbox| [sandbox.id.to_string()]))
}

#[derive(clap::Args)]
pub(crate) struct Ls {
    /// Only those that are starting, running, pausing, paused or failed
    #[arg(long, value_parser = api_word::<State>)]
    state: Option<State>,
    /// Only those with this label
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<Pair>,
    /// Those of every project, for an admin key
    #[arg(long)]
    all_projects: bool,
    /// Print only ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
}

impl Ls {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let mut filter = metadata_filter(&self.metadata);
        filter.extend(self.state.map(|state| ("state".to_owned(), word(&state))));
        let client = context.connect().await?;
        let mut sandboxes: Vec<Sandbox> = Vec::new();
        let mut project_names = HashMap::new();
        if self.all_projects {
            for project in client.list::<Project>(&["projects"], &[]).await? {
                let client = client.in_project(Some(project.id.parse()?));
                sandboxes.extend(client.list(&["sandboxes"], &filter).await?);
                project_names.insert(project.id, project.name);
            }
        } else {
            sandboxes = client.list(&["sandboxes"], &filter).await?;
        }
        if self.quiet {
            return output::print(&ids(&sandboxes));
        }
        context.format.show(&Page { items: sandboxes, next_cursor: None }, |page| {
            let headings = [
                "PROJECT", "ID", "NAME", "STATE", "TEMPLATE", "VCPUS", "MEMORY", "CREATED",
                "METADATA",
            ];
            let rows = page.items.iter().map(|sandbox| {
                let labels: Vec<_> =
                    sandbox.metadata.iter().map(|(key, value)| format!("{key}={value}")).collect();
                [
                    or_dash(project_names.get(&sandbox.project_id)),
                    sandbox.id.to_string(),
                    or_dash(sandbox.name.as_ref()),
                    word(&sandbox.state),
                    sandbox.template.clone(),
                    sandbox.size.vcpus.to_string(),
                    format!("{} MiB", sandbox.size.memory_mib),
                    output::time(sandbox.created_at),
                    labels.join(" "),
                ]
            });
            let rows = [headings.map(str::to_owned)].into_iter().chain(rows);
            if self.all_projects {
                output::table(rows)
            } else {
                output::table(rows.map(|[_, rest @ ..]| rest))
            }
        })
    }
}

#[derive(clap::Args)]
pub(crate) struct Inspect {
    /// An id or a name
    sandbox: String,
}

impl Inspect {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let sandbox: Sandbox = context.connect().await?.get(&["sandboxes", &self.sandbox]).await?;
        context.format.show(&sandbox, output::fields)
    }
}

#[derive(clap::Args)]
pub(crate) struct Rm {
    /// Ids or names
    #[arg(required = true, value_name = "SANDBOX")]
    sandboxes: Vec<String>,
    /// Also delete the checkpoints that were asked for, which otherwise stay
    #[arg(long)]
    purge: bool,
}

impl Rm {
    /// A failure to delete one sandbox does not stop the deletion of the others.
    pub(crate) async fn run(self, context: &Context) -> Result<Status> {
        let client = context.connect().await?;
        let mut status = SUCCESS;
        for sandbox in &self.sandboxes {
            match client.delete_sandbox(sandbox, self.purge).await {
                Ok(operation) => context.format.show_only_json(&operation)?,
                Err(error) => {
                    note(format_args!("{error:#}"));
                    status = FAILURE;
                }
            }
        }
        Ok(status)
    }
}

#[derive(clap::Args)]
pub(crate) struct Pause {
    /// An id or a name
    sandbox: String,
    /// Save only the disk: the sandbox boots afresh when it resumes
    #[arg(long)]
    no_memory: bool,
}

impl Pause {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        let (path, pause) =
            (["sandboxes", &self.sandbox, "pause"], PauseSandbox { memory: Some(!self.no_memory) });
        context.format.show_only_json(
            &Progress::during("Pausing", client.change_sandbox(&path, &pause)).await?,
        )
    }
}

#[derive(clap::Args)]
pub(crate) struct Resume {
    /// An id or a name
    sandbox: String,
    /// Boot the disk afresh: files stay, processes do not, and the size may change
    #[arg(long)]
    no_memory: bool,
    #[command(flatten)]
    queueing: QueueOptions,
    #[command(flatten, next_help_heading = "A new size, with --no-memory")]
    size: Size,
}

impl Resume {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let Size { vcpus, memory_mib, disk_mib } = self.size;
        let resume = ResumeSandbox {
            memory: Some(!self.no_memory),
            vcpus,
            memory_mib,
            disk_mib,
            queue_s: self.queueing.queue,
        };
        let client = context.connect().await?;
        if !self.no_memory && vcpus.or(memory_mib).or(disk_mib).is_some() {
            let size = client.get::<Sandbox>(&["sandboxes", &self.sandbox]).await?.size;
            ensure!(
                size.with(vcpus, memory_mib, disk_mib)? == size,
                "memory cannot be loaded at another size; add --no-memory, to boot the disk afresh"
            );
        }
        let path = ["sandboxes", &self.sandbox, "resume"];
        context.format.show_only_json(
            &Progress::during("Resuming", client.change_sandbox(&path, &resume)).await?,
        )
    }
}
