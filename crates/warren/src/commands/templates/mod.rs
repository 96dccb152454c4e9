//! `warren template`.

mod build;
mod follow;
mod upload;

use anyhow::Result;
use reqwest::Method;
use warren_client::escape;
use warren_model::{TagTemplate, Template, UpdateTemplate};

pub(super) use self::build::{build_on_first_use, is_template};
use super::Context;
use crate::output;

#[derive(clap::Subcommand)]
pub(crate) enum TemplateCommand {
    /// Build a template from an image, a Dockerfile or a checkpoint, and print its version's id
    #[command(after_help = "\
Steps have no network but what --allow and --secret give, and cannot use --ask. Ctrl-C cancels the build.

Examples:
  warren template build py --from python:3.12-slim
  warren template build app:v1 . --allow @python
  warren template build web . --start 'python3 -m http.server' --ready 'curl -f localhost:8000'
  warren template build loaded --checkpoint after-import")]
    Build(Box<build::Build>),
    /// List templates
    Ls,
    /// Point another name at a template's present version
    #[command(after_help = "Example:\n  warren template tag app:v1 app:stable")]
    Tag {
        /// A name, or a version's id
        template: String,
        /// NAME or NAME:TAG
        name: String,
    },
    /// Delete templates; what came from them is not harmed
    #[command(
        after_help = "With an admin key, this also cancels a built-in template's first build."
    )]
    Rm {
        /// A name, or a version's id for all its names
        #[arg(required = true)]
        templates: Vec<String>,
    },
    /// Offer a template to every project; needs an admin key
    Share { name: String },
    /// Stop offering it; what came from it is not harmed
    Unshare { name: String },
    /// Empty the cache of build steps
    Prune,
}

impl TemplateCommand {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Build(build) => {
                let template = build.run(context).await?;
                context.format.show(&template, |template| escape(&template.id))
            }
            Self::Ls => list(context).await,
            Self::Tag { template, name } => {
                let request =
                    context.connect().await?.request(Method::PUT, &["templates", &name]).await?;
                let tagged: Template = request.json(&TagTemplate { template }).read().await?;
                context.format.show_only_json(&tagged)
            }
            Self::Rm { templates } => {
                let client = context.connect().await?;
                for template in &templates {
                    client.delete(&["templates", template]).await?;
                }
                Ok(())
            }
            Self::Share { name } => share(context, &name, true).await,
            Self::Unshare { name } => share(context, &name, false).await,
            Self::Prune => context.connect().await?.delete(&["templates", "builds", "cache"]).await,
        }
    }
}

async fn share(context: &Context, name: &str, shared: bool) -> Result<()> {
    let request = context.connect().await?.request(Method::PATCH, &["templates", name]).await?;
    let template: Template = request.json(&UpdateTemplate { shared }).read().await?;
    context.format.show_only_json(&template)
}

async fn list(context: &Context) -> Result<()> {
    let templates = context.connect().await?.list(&["templates"], &[]).await?;
    let headings = ["NAME", "ID", "USER", "STORED", "CREATED", "SHARED", "START"];
    context.format.list(templates, headings, |template: &Template| {
        [
            template.name.clone(),
            template.id.clone(),
            template.user.clone(),
            output::size(template.stored_bytes),
            output::time(template.created_at),
            output::yes_or_no(template.shared),
            output::or_dash(template.start_command.as_ref().map(|argv| argv.join(" "))),
        ]
    })
}
