//! Runs a recipe. A sandbox is launched only for a step that is not in the cache, and there is
//! never more than one.

mod backend;
mod base;
mod cache_mounts;
mod copy;
mod download;
mod mode;
mod mounts;
mod payload;
mod progress;
mod run;
mod stage;
mod start;
mod state;

use std::collections::BTreeSet;

use warren_model::{Code, Result};

pub use self::backend::{Backend, Event, Network, Process, Sandbox};
use self::progress::{name, summary};
pub use self::run::Tail;
pub use self::start::Startup;
pub use self::state::Options;
use self::state::{Builder, Finished, Inherited, State};
use crate::dockerfile::parse_trigger;
use crate::streams::invalid;
use crate::{Action, Base, Config, ImportTarget, Recipe, Stage, platform};

#[derive(Clone, Debug, PartialEq)]
pub struct Built {
    /// This checkpoint may also be in the cache, or belong to another template.
    pub checkpoint: String,
    pub config: Config,
    pub startup: Option<Startup>,
}

/// Dropping the future cancels the build. Steps that had finished stay in the cache.
pub async fn build(recipe: &Recipe, backend: &dyn Backend, options: &Options) -> Result<Built> {
    let (stages, progress, cache_mounts, planned) = Default::default();
    let mut builder = Builder {
        recipe,
        backend,
        options,
        stages,
        planned,
        progress,
        context: None,
        cache_mounts,
    };
    let built = builder.build().await;
    builder.save_cache_mounts().await;
    built
}

impl Builder<'_> {
    async fn build(&mut self) -> Result<Built> {
        self.build_stages(self.recipe.stages.len().checked_sub(1).into_iter().collect()).await?;
        let (_, Finished { checkpoint, config, inherited }) =
            self.stages.pop_last().ok_or_else(|| invalid("the build has no stage"))?;
        let startup = (self.recipe.start.as_ref())
            .map(|start| Startup::new(start, &config, inherited.has_own_healthcheck));
        Ok(Built { checkpoint, startup: startup.transpose()?, config })
    }

    /// Builds the `wanted` stages and their dependencies, skipping those that are finished.
    async fn build_stages(&mut self, mut wanted: BTreeSet<usize>) -> Result<()> {
        for (index, stage) in self.recipe.stages.iter().enumerate().rev() {
            if wanted.contains(&index) {
                wanted.extend(stages_before(index, stage.bases()));
                if self.planned.insert(index) {
                    self.progress.expect(1, stage.steps.len() + 1)?;
                }
            }
        }
        for index in wanted {
            if !self.stages.contains_key(&index) {
                self.build_stage(index).await?;
            }
        }
        Ok(())
    }

    async fn build_stage(&mut self, index: usize) -> Result<()> {
        let stage = &self.recipe.stages[index];
        let is_last = index + 1 == self.recipe.stages.len();
        let from = format!("FROM {}", name(&stage.from));
        let failed = self.progress.begin(self.backend, stage.line, &from);
        let mut state = self.start_stage(stage, is_last).await.map_err(&failed)?;

        let triggered = self.take_triggers(stage, &mut state.config).map_err(&failed)?;
        let needed = stages_before(index, triggered.iter().flat_map(Action::origins)).collect();
        Box::pin(self.build_stages(needed)).await?;
        for action in &triggered {
            let summary = format!("ONBUILD {}", summary(action));
            let failed = self.progress.begin(self.backend, stage.line, &summary);
            self.step(&mut state, action).await.map_err(failed)?;
        }
        for step in &stage.steps {
            let failed = self.progress.begin(self.backend, step.line, &summary(&step.action));
            state.force |= step.force;
            self.step(&mut state, &step.action).await.map_err(failed)?;
        }
        if is_last {
            let making = self.make_volumes(&mut state).await;
            making.map_err(|error| error.code.because(format!("VOLUME: {error}")))?;
        }
        let State { checkpoint, config, inherited, .. } = state;
        self.stages.insert(index, Finished { checkpoint, config, inherited });
        Ok(())
    }

    async fn start_stage(&self, stage: &Stage, is_last: bool) -> Result<State> {
        let parent =
            if let Base::Stage(index) = stage.from { self.stages.get(&index) } else { None };
        let inherited =
            parent.map(|parent| parent.inherited.clone()).unwrap_or_else(|| Inherited {
                platform: stage.platform.as_deref().and_then(platform::foreign),
                ..Inherited::default()
            });
        if is_last {
            inherited.require_host()?;
        }
        let base = self.base(&stage.from, inherited.platform.as_deref().unwrap_or(platform::HOST));
        Ok(State::new(base.await?, inherited, self.options.force))
    }

    /// The base's `ONBUILD` instructions, if the stage is a Dockerfile's. A template that is simply
    /// made of an image keeps them, for the Dockerfiles that start from it.
    fn take_triggers(&mut self, stage: &Stage, config: &mut Config) -> Result<Vec<Action>> {
        if config.triggers.is_empty() || !matches!(stage.from, Base::Name(_) | Base::Stage(_)) {
            return Ok(Vec::new());
        }
        let (mut scope, mut all) = (self.recipe.scope.clone(), Vec::new());
        for trigger in std::mem::take(&mut config.triggers) {
            let actions = parse_trigger(&trigger, &mut scope)
                .map_err(|error| invalid(format!("one of its ONBUILD instructions: {error}")))?;
            self.progress.expect(0, actions.len())?;
            all.extend(actions);
        }
        if self.recipe.context.is_none() && all.iter().any(Action::needs_context) {
            return Err(Code::ContextRequired
                .because("its ONBUILD instructions read the build context; give a `context`"));
        }
        Ok(all)
    }

    /// Creates the `VOLUME` directories. Like Docker, it does so last, so a step may `mkdir` one.
    async fn make_volumes(&self, state: &mut State) -> Result<()> {
        let paths = std::mem::take(&mut state.inherited.volumes).into_iter();
        let volumes =
            Vec::from_iter(paths.map(|path| ImportTarget::Directory { path, owner: None }));
        if volumes.is_empty() {
            return Ok(());
        }
        self.make_directories(state, &state.key(("volumes", &volumes))?, &volumes).await
    }
}

fn stages_before<'a>(
    index: usize,
    bases: impl Iterator<Item = &'a Base>,
) -> impl Iterator<Item = usize> {
    bases.filter_map(move |base| match *base {
        Base::Stage(earlier) if earlier < index => Some(earlier),
        _ => None,
    })
}
