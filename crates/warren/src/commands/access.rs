//! `warren key` and `warren project`.

use anyhow::{Context as _, Result};
use reqwest::Method;
use warren_client::escape;
use warren_model::{
    CreateKey, CreateProject, CreatedKey, Key, KeyRole, Project, Quotas, UpdateProject, word,
};

use super::{Context, api_word};
use crate::output::{self, or_dash};

#[derive(clap::Subcommand)]
pub(crate) enum KeyCommand {
    /// Create a key, and print it; it is never shown again
    #[command(
        after_help = "Examples:\n  warren key create --project research --name ci --role member\n  warren key create --name agent --sandbox box --expires-in 3600"
    )]
    Create {
        /// What the key is for
        #[arg(long)]
        name: Option<String>,
        /// owner, member (uses only what it made) or viewer (only looks) [default: owner]
        #[arg(long, value_parser = api_word::<KeyRole>)]
        role: Option<KeyRole>,
        /// Let it manage projects, and act in any
        #[arg(long, conflicts_with = "role")]
        admin: bool,
        /// Let it use only this sandbox
        #[arg(long, conflicts_with = "admin")]
        sandbox: Option<String>,
        /// Let it expire
        #[arg(long, value_name = "SECONDS")]
        expires_in: Option<u32>,
    },
    /// List keys
    Ls,
    /// Delete keys
    Rm {
        /// Ids or names
        #[arg(required = true, value_name = "KEY")]
        ids: Vec<String>,
    },
}

impl KeyCommand {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        match self {
            Self::Create { name, role, admin, sandbox, expires_in } => {
                let create = CreateKey {
                    name,
                    project: None,
                    role,
                    admin: Some(admin),
                    sandbox,
                    expires_in_s: expires_in,
                    session: None,
                };
                let created: CreatedKey = client.post(&["keys"], &create).await?.read().await?;
                context.format.show(&created, |created| escape(&created.key))
            }
            Self::Ls => {
                let headings = [
                    "ID",
                    "NAME",
                    "PROJECT",
                    "ADMIN",
                    "SANDBOX",
                    "CREATED",
                    "EXPIRES",
                    "ROLE",
                    "CREATED BY",
                ];
                context.format.list(client.list(&["keys"], &[]).await?, headings, |key: &Key| {
                    [
                        key.id.clone(),
                        or_dash(key.name.as_ref()),
                        key.project_id.to_string(),
                        output::yes_or_no(key.admin),
                        or_dash(key.sandbox_id.as_ref()),
                        output::time(key.created_at),
                        or_dash(key.expires_at.map(output::time)),
                        word(&key.role),
                        or_dash(key.created_by.as_ref()),
                    ]
                })
            }
            Self::Rm { ids } => {
                for id in &ids {
                    client.delete(&["keys", id]).await?;
                }
                Ok(())
            }
        }
    }
}

#[derive(clap::Subcommand)]
pub(crate) enum ProjectCommand {
    /// Create a project, and print its id
    #[command(
        after_help = "Example:\n  warren project create research --sandboxes 20\n  warren key create --project research"
    )]
    Create {
        /// A name, which works wherever the id does
        name: String,
        #[command(flatten)]
        quotas: QuotaChanges,
    },
    /// List projects, with what they use of their quotas
    Ls,
    /// Change some of a project's quotas; a lower one ends nothing that exists
    #[command(
        after_help = "Example:\n  warren project set research --memory-mib 16384 --sandboxes none"
    )]
    Set {
        /// An id or a name
        project: String,
        #[command(flatten)]
        quotas: QuotaChanges,
    },
    /// Delete a project that has no sandboxes or checkpoints, with its keys
    Rm {
        /// An id or a name
        project: String,
    },
}

#[derive(clap::Args)]
pub(crate) struct QuotaChanges {
    /// The most sandboxes, in any state, or `none`
    #[arg(long, value_name = "N", value_parser = limit)]
    sandboxes: Option<Limit>,
    /// The most memory of running sandboxes, or `none`
    #[arg(long, value_name = "MIB", value_parser = limit)]
    memory_mib: Option<Limit>,
    /// The most room for checkpoints, templates, volumes and running sandboxes' writes, or `none`
    #[arg(long, value_name = "MIB", value_parser = limit)]
    storage_mib: Option<Limit>,
    /// The most that each sandbox's disk may read and write, or `none`
    #[arg(long, value_name = "N", value_parser = limit)]
    disk_mib_per_s: Option<Limit>,
    /// The most that each sandbox may send and receive, or `none`
    #[arg(long, value_name = "N", value_parser = limit)]
    network_mib_per_s: Option<Limit>,
}

type Limit = Option<u32>;

fn limit(text: &str) -> Result<Limit> {
    (text != "none")
        .then(|| text.parse().ok().context("give a whole number, or `none`"))
        .transpose()
}

impl QuotaChanges {
    fn over(&self, old: Quotas) -> Quotas {
        Quotas {
            sandboxes: self.sandboxes.unwrap_or(old.sandboxes),
            memory_mib: self.memory_mib.unwrap_or(old.memory_mib),
            storage_mib: self.storage_mib.unwrap_or(old.storage_mib),
            disk_mib_per_s: self.disk_mib_per_s.unwrap_or(old.disk_mib_per_s),
            network_mib_per_s: self.network_mib_per_s.unwrap_or(old.network_mib_per_s),
        }
    }
}

impl ProjectCommand {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        match self {
            Self::Create { name, quotas } => {
                let create = CreateProject { name, quotas: Some(quotas.over(Quotas::default())) };
                let project: Project = client.post(&["projects"], &create).await?.read().await?;
                context.format.show(&project, |project| escape(&project.id))
            }
            Self::Ls => {
                let headings = ["ID", "NAME", "SANDBOXES", "MEMORY MIB", "STORAGE MIB", "CREATED"];
                context.format.list(
                    client.list(&["projects"], &[]).await?,
                    headings,
                    |project: &Project| {
                        let of = |used: Option<u64>, quota: Option<u32>| match quota {
                            Some(quota) => format!("{} of {quota}", or_dash(used)),
                            None => or_dash(used),
                        };
                        [
                            project.id.to_string(),
                            project.name.clone(),
                            of(project.used.map(|used| used.sandboxes), project.quotas.sandboxes),
                            of(project.used.map(|used| used.memory_mib), project.quotas.memory_mib),
                            of(
                                project.used.map(|used| used.storage_mib),
                                project.quotas.storage_mib,
                            ),
                            output::time(project.created_at),
                        ]
                    },
                )
            }
            Self::Set { project, quotas } => {
                let old: Project = client.get(&["projects", &project]).await?;
                let request = client.request(Method::PATCH, &["projects", &old.id]).await?;
                let new: Project =
                    request.json(&UpdateProject { quotas: quotas.over(old.quotas) }).read().await?;
                context.format.show_only_json(&new)
            }
            Self::Rm { project } => client.delete(&["projects", &project]).await,
        }
    }
}
