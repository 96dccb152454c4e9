//! Runs a recipe. A sandbox is launched only for a step that is not in the cache, and there is
//! never more than one.

mod backend;
mod copy;
mod stage;
mod start;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::PathBuf;

pub use backend::{Backend, Event, Process, Sandbox};
use stage::State;
pub use stage::Tail;
pub use start::Startup;
use warren_model::{Code, Error, Result};

use crate::context::Context;
use crate::image::Image;
use crate::streams::invalid;
use crate::{
    Action, AddressRule, Base, Command, Config, Credentials, Placement, Recipe, Reference,
};

const MAX_STEPS: usize = 1000;
/// Each keeps its variables to the end of the build.
const MAX_STAGES: usize = 50;
const SUMMARY_CHARACTERS: usize = 100;

pub struct Options {
    /// For downloads and copies, in files that have no name and vanish when closed.
    pub scratch: PathBuf,
    /// The size of the sandboxes' disk. No image, context or copy may expand past it.
    pub disk_bytes: u64,
    pub addresses: AddressRule,
    /// By registry.
    pub credentials: BTreeMap<String, Credentials>,
    /// Runs every step again. Images are still taken from the cache, by their digests.
    pub force: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Built {
    /// It may also be in the cache, or belong to another template.
    pub checkpoint: String,
    pub config: Config,
    pub startup: Option<Startup>,
}

/// Dropping the future cancels the build. Steps that had finished stay in the cache.
pub async fn build(recipe: &Recipe, backend: &dyn Backend, options: &Options) -> Result<Built> {
    Builder { recipe, backend, options, stages: BTreeMap::new(), context: None }.build().await
}

struct Builder<'a> {
    recipe: &'a Recipe,
    backend: &'a dyn Backend,
    options: &'a Options,
    stages: BTreeMap<usize, (String, Config)>,
    /// The upload that was read last.
    context: Option<(String, Context)>,
}

impl Builder<'_> {
    async fn build(mut self) -> Result<Built> {
        let (recipe, backend) = (self.recipe, self.backend);
        let needed = needed_stages(recipe);
        let total = needed.iter().map(|&index| recipe.stages[index].steps.len() + 1).sum();
        if total > MAX_STEPS || needed.len() > MAX_STAGES {
            return Err(invalid(format!(
                "the build has more than {MAX_STEPS} steps or {MAX_STAGES} stages"
            )));
        }
        let (mut number, mut arguments) = (0, BTreeMap::new());
        let mut begin = |line: Option<u32>, summary: String| {
            number += 1;
            let summary: String =
                summary.chars().take(SUMMARY_CHARACTERS).collect::<String>().replace('\n', " ");
            backend.report(Event::Step { number, total, summary: &summary });
            let place =
                line.map_or_else(|| format!("step {number}"), |line| format!("line {line}"));
            move |error: Error| error.code.because(format!("{place}: {summary}: {error}"))
        };
        for index in needed {
            let stage = &recipe.stages[index];
            let failed = begin(stage.line, format!("FROM {}", name(&stage.from)));
            let mut state =
                State::new(self.base(&stage.from).await.map_err(failed)?, self.options.force);
            if let Base::Stage(parent) = &stage.from {
                state.arguments = arguments.get(parent).cloned().unwrap_or_default();
            }
            for step in &stage.steps {
                let failed = begin(step.line, summary(&step.action));
                state.force |= step.force;
                self.step(&mut state, &step.action).await.map_err(failed)?;
            }
            arguments.insert(index, state.arguments);
            self.stages.insert(index, (state.checkpoint, state.config));
        }
        let (_, (checkpoint, config)) =
            self.stages.pop_last().ok_or_else(|| invalid("the build has no stage"))?;
        let startup =
            recipe.start.as_ref().map(|start| Startup::new(start, &config)).transpose()?;
        Ok(Built { checkpoint, config, startup })
    }

    async fn base(&self, base: &Base) -> Result<(String, Config)> {
        let image = match base {
            Base::Scratch => return Ok((self.backend.empty_disk().await?, Config::default())),
            Base::Stage(index) => {
                let earlier = self.stages.get(index).cloned();
                return earlier
                    .ok_or_else(|| invalid(format!("stage {index} is not an earlier one")));
            }
            Base::Template(name) => {
                let missing =
                    || Code::TemplateNotFound.because(format!("there is no template {name:?}"));
                return self.backend.template(name).await?.ok_or_else(missing);
            }
            Base::Name(name) => match self.backend.template(name).await? {
                Some(template) => return Ok(template),
                None => self.pull(name.parse()?).await?,
            },
            Base::Image(name) => self.pull(name.parse()?).await?,
            Base::Archive(id) => {
                Image::open(self.open(self.backend.upload(id).await?).await?).await?
            }
        };
        let config = image.config.clone();
        Ok((self.import(image).await?, config))
    }

    async fn pull(&self, reference: Reference) -> Result<Image> {
        let login = self.options.credentials.iter().find(|(registry, _)| reference.is_in(registry));
        Image::pull(
            &reference,
            login.map(|(_, login)| login.clone()),
            self.options.addresses.clone(),
        )
        .await
    }

    async fn import(&self, image: Image) -> Result<String> {
        if image.has_triggers {
            self.backend.report(Event::Warning("the image's ONBUILD instructions are not run"));
        }
        let workdir = image.config.workdir.clone();
        let key = stage::key(("image", &image.diff_ids, &workdir))?;
        if let Some(checkpoint) = self.backend.cached(&key).await? {
            self.backend.report(Event::Cached);
            return Ok(checkpoint);
        }
        let Options { scratch, disk_bytes, .. } = self.options;
        let files =
            image.flatten(scratch, *disk_bytes, &|event| self.backend.report(event)).await?;
        let mut sandbox = self.backend.launch(&self.backend.empty_disk().await?).await?;
        sandbox.unpack(&Placement::Root, files).await?;
        if let Some(path) = workdir {
            // Images may lack it, since container runtimes make it.
            sandbox.unpack(&Placement::Directory { path, owner: None }, stage::no_files()).await?;
        }
        sandbox.capture(&key).await
    }

    async fn open(&self, archive: File) -> Result<Context> {
        Context::open(archive, &self.options.scratch, self.options.disk_bytes).await
    }
}

fn needed_stages(recipe: &Recipe) -> BTreeSet<usize> {
    let mut needed = BTreeSet::from_iter(recipe.stages.len().checked_sub(1));
    for (index, stage) in recipe.stages.iter().enumerate().rev() {
        if needed.contains(&index) {
            needed.extend(stage.bases().filter_map(|base| match *base {
                Base::Stage(earlier) if earlier < index => Some(earlier),
                _ => None,
            }));
        }
    }
    needed
}

fn name(base: &Base) -> String {
    match base {
        Base::Scratch => "scratch".into(),
        Base::Stage(index) => format!("stage {index}"),
        Base::Name(name) | Base::Template(name) | Base::Image(name) => name.clone(),
        Base::Archive(_) => "an archive".into(),
    }
}

/// Variables' values are left out, as they may be secret.
fn summary(action: &Action) -> String {
    let text = |command: &Command| match command {
        Command::Shell(text) | Command::Script(text) => text.trim().to_owned(),
        Command::Exec(argv) => argv.join(" "),
    };
    match action {
        Action::Run { command, .. } => format!("RUN {}", text(command)),
        Action::Copy(copy) => {
            format!("{} to {}", if copy.extract { "ADD" } else { "COPY" }, copy.destination)
        }
        Action::Env(pairs) => format!("ENV {}", Vec::from_iter(pairs.keys().cloned()).join(" ")),
        Action::Arg { name, .. } => format!("ARG {name}"),
        Action::Workdir(path) => format!("WORKDIR {path}"),
        Action::User(user) => format!("USER {user}"),
        Action::Shell(shell) => format!("SHELL {}", shell.join(" ")),
        Action::Entrypoint(command) => format!("ENTRYPOINT {}", text(command)),
        Action::Cmd(command) => format!("CMD {}", text(command)),
    }
}
