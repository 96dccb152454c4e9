//! From the command line to a build: reads the Dockerfile, sends the files, and finds the logins.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use reqwest::Method;
use warren_client::{Client, code_of};
use warren_control::{BASE, is_built_in};
use warren_model::{
    Code, CreateSandbox, Operation, Outcome, Template, random_bytes, template_name,
};
use warren_recipe::{
    Base, BuildTemplate, Command, Credentials, Reference, Stage, Start, decode_text,
    docker_credentials, parse_dockerfile,
};

use super::follow::follow;
use super::upload::{Files, send};
use crate::commands::network::Access;
use crate::commands::size::Size;
use crate::commands::{Context, Pair, variable};
use crate::output::note;
use crate::signals::{Caught, Signals};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").required(true).args(["folder", "from", "checkpoint"]))]
#[command(group = clap::ArgGroup::new("starts").args(["start", "start_entrypoint"]))]
pub(crate) struct Build {
    /// NAME or NAME:TAG
    name: String,
    /// A folder with a Dockerfile, which is also the build context
    #[arg(value_name = "DIR")]
    folder: Option<PathBuf>,
    /// An image in a registry, the file that `docker save` wrote, or an OCI layout's ./path
    #[arg(long, value_name = "IMAGE")]
    from: Option<String>,
    /// A sandbox's checkpoint, with whatever was running in it
    #[arg(long, conflicts_with = "starts")]
    checkpoint: Option<String>,
    /// The Dockerfile [default: DIR/Dockerfile]
    #[arg(short, long, conflicts_with_all = ["from", "checkpoint"])]
    file: Option<PathBuf>,
    /// Set an ARG; a NAME alone passes on the value that it has here
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable, conflicts_with_all = ["from", "checkpoint"])]
    build_arg: Vec<Pair>,
    /// Stop after this stage
    #[arg(long, value_name = "STAGE", conflicts_with_all = ["from", "checkpoint"])]
    target: Option<String>,
    /// Run every step again
    #[arg(long)]
    no_cache: bool,
    /// Sandboxes begin with this running: a shell command, or a list like ["a", "b"]
    #[arg(long, value_name = "CMD", value_parser = command)]
    start: Option<Command>,
    /// As --start, with the image's ENTRYPOINT and CMD
    #[arg(long)]
    start_entrypoint: bool,
    /// Repeated until it succeeds, to learn that what was started is ready [default: HEALTHCHECK]
    #[arg(long, value_name = "CMD", value_parser = command, requires = "starts")]
    ready: Option<Command>,
    /// How long that check may take to succeed [default: 120, or longer if the HEALTHCHECK allows it]
    #[arg(long, value_name = "SECONDS", requires = "starts")]
    ready_timeout: Option<u32>,
    #[command(
        flatten,
        next_help_heading = "The size of the build's sandbox, and the template's default"
    )]
    size: Size,
    #[command(flatten, next_help_heading = "What the steps and the start command may reach")]
    access: Access,
}

fn command(text: &str) -> Result<Command> {
    ensure!(!text.trim().is_empty(), "it is empty");
    Ok(serde_json::from_str(text).map_or_else(|_| Command::Shell(text.into()), Command::Exec))
}

impl Build {
    pub(super) async fn run(self, context: &Context) -> Result<Template> {
        template_name(&self.name)?;
        let upload = hex::encode(random_bytes::<16>());
        let (source, files) = self.source(&upload)?;
        let (network, mirrors) = self.access.resolve()?;
        let starts = self.start.is_some() || self.start_entrypoint;
        let start =
            Start { command: self.start, ready: self.ready, ready_timeout_s: self.ready_timeout };
        let mut request = BuildTemplate {
            name: self.name,
            checkpoint: self.checkpoint,
            start: starts.then_some(start),
            vcpus: self.size.vcpus,
            memory_mib: self.size.memory_mib,
            disk_mib: self.size.disk_mib,
            network: Some(network),
            env: Some(mirrors.env),
            force: Some(self.no_cache),
            ..source
        };
        let client = context.connect().await?;
        let mut signals = Signals::catch()?;
        let Some(files) = files else { return build(&client, request, &mut signals).await };
        if !files.is_needed {
            // Only the server can learn that a base's ONBUILD instructions read the context.
            match build(&client, request.clone(), &mut signals).await {
                Err(error) if code_of(&error) == Some(Code::ContextRequired) => {
                    note("the base's ONBUILD instructions need the folder, so it is sent");
                }
                built => return built,
            }
        }
        request.context = self.folder.map(|_| upload.clone());
        signals.interrupt(send(&client, &upload, files)).await?;
        let built = build(&client, request, &mut signals).await;
        // Best effort: the server expires an upload that is left behind.
        let _ = signals.defer(client.delete(&["templates", "uploads", &upload])).await;
        built
    }

    /// The request's source fields, and the files that it may need, to be uploaded as `upload`.
    fn source(&self, upload: &str) -> Result<(BuildTemplate, Option<Files>)> {
        let only =
            |base| BuildTemplate { stages: Some(vec![Stage::only(base)]), ..Default::default() };
        match (&self.folder, &self.from) {
            (Some(folder), _) => self.read_dockerfile(folder),
            (None, Some(from)) if is_local(from) => {
                let path = Path::new(from);
                ensure!(path.exists(), "there is no file or folder {from}");
                ensure!(
                    !path.is_dir() || path.join("index.json").exists(),
                    "{from} is not an OCI layout: it has no index.json"
                );
                let files = Files { path: path.into(), dockerfile: None, is_needed: true };
                Ok((only(Base::Archive(upload.into())), Some(files)))
            }
            (None, Some(image)) => {
                image.parse::<Reference>()?;
                Ok((only(Base::Image(image.clone())), None))
            }
            (None, None) => Ok((BuildTemplate::default(), None)),
        }
    }

    fn read_dockerfile(&self, folder: &Path) -> Result<(BuildTemplate, Option<Files>)> {
        ensure!(
            folder.is_dir(),
            "{} is not a folder; give a Dockerfile with --file",
            folder.display()
        );
        let file = self.file.clone().unwrap_or_else(|| folder.join("Dockerfile"));
        let text =
            std::fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
        let arguments = self.build_arg.iter().cloned().collect();
        // Parse locally too, so that a mistake is found before anything is uploaded.
        let recipe = parse_dockerfile(&text, &arguments, self.target.as_deref())
            .with_context(|| file.display().to_string())?;
        let request = BuildTemplate {
            dockerfile: decode_text(&text).ok(),
            build_args: Some(arguments),
            target: self.target.clone(),
            ..BuildTemplate::default()
        };
        let is_needed = recipe.needs_context();
        Ok((request, Some(Files { path: folder.into(), dockerfile: Some(file), is_needed })))
    }
}

/// Whether `--from` is a path. A folder called `python` must not shadow the image, and a misspelt
/// file name must not be looked up in a registry.
fn is_local(from: &str) -> bool {
    let path = Path::new(from);
    from.starts_with(['.', '/'])
        || [".tar", ".tar.gz", ".tgz", ".tar.zst"].iter().any(|ending| from.ends_with(ending))
        || path.is_file()
        || path.join("oci-layout").exists()
}

/// Builds the sandbox's template from the image of the same name, if there is none yet. A bare
/// word is never taken for an image: it is more likely a template's name, misspelt.
pub(in crate::commands) async fn build_on_first_use(
    client: &Client,
    create: &CreateSandbox,
    signals: &mut Signals,
) -> Result<()> {
    let may_be_built = |name: &&String| name.contains([':', '/']) || is_built_in(name);
    let Some(name) = create.template.as_ref().filter(|name| *name != BASE).filter(may_be_built)
    else {
        return Ok(());
    };
    if signals.interrupt(is_template(client, name)).await? {
        return Ok(());
    }
    if is_built_in(name.trim_end_matches(":latest")) && name != "docker:latest" {
        note(format_args!("the server builds {name} at its first use, which takes minutes"));
        return Ok(());
    }
    ensure!(
        name != "docker:latest",
        "that would hide the built-in `docker`; give `docker` for that one, or `library/docker` for the image"
    );
    note(format_args!("there is no template {name} yet, so it is built from that image"));
    let request = BuildTemplate {
        name: name.clone(),
        stages: Some(vec![Stage::only(Base::Image(name.clone()))]),
        disk_mib: create.disk_mib,
        ..BuildTemplate::default()
    };
    build(client, request, signals).await.map(drop)
}

pub(in crate::commands) async fn is_template(client: &Client, name: &str) -> Result<bool> {
    match client.get::<Template>(&["templates", name]).await {
        Err(error) if code_of(&error) == Some(Code::TemplateNotFound) => Ok(false),
        found => found.map(|_| true),
    }
}

async fn build(
    client: &Client,
    mut request: BuildTemplate,
    signals: &mut Signals,
) -> Result<Template> {
    let stages = request.recipe()?.unwrap_or_default().stages;
    request.credentials = Some(signals.interrupt(logins(client, &stages)).await?);
    let operation: Operation =
        signals.defer(async { client.post(&["templates"], &request).await?.read().await }).await?;
    let id = operation.id.clone();
    let ended = signals.interrupt(async {
        follow(client, &id).await?;
        client.finish(operation).await
    });
    match ended.await {
        Ok(Operation { result: Some(Outcome::Template(template)), .. }) => Ok(*template),
        Ok(_) => bail!("the server's answer holds no template"),
        Err(error) if error.is::<Caught>() => {
            let path = ["templates", "builds", &id, "cancel"];
            let cancel = async {
                client.request(Method::POST, &path).await?.header("prefer", "wait=4").send().await
            };
            if let Err(failure) = signals.defer(cancel).await {
                note(format_args!("the build {id} may still be running: {failure:#}"));
            }
            Err(error)
        }
        Err(error) => Err(error),
    }
}

/// The user's Docker logins, only for the registries that the build will pull from.
async fn logins(client: &Client, stages: &[Stage]) -> Result<BTreeMap<String, Credentials>> {
    let mut registries = BTreeSet::new();
    for base in stages.iter().flat_map(Stage::bases) {
        let image = match base {
            Base::Name(name) if !is_template(client, name).await? => name,
            Base::Image(name) => name,
            _ => continue,
        };
        registries.extend(image.parse().ok().map(|image: Reference| image.registry));
    }
    let login = |registry: String| match docker_credentials(&registry) {
        Ok(login) => Some((registry, login?)),
        // The image may well be public.
        Err(error) => {
            note(format_args!("going on without a login for {registry}: {error}"));
            None
        }
    };
    Ok(tokio::task::spawn_blocking(move || registries.into_iter().filter_map(login).collect())
        .await?)
}
