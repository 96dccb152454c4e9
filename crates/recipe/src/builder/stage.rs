//! The steps of one stage. Those that change files end in a checkpoint; the rest change only the
//! config, which reaches the cache keys of the steps that use it.

use std::collections::BTreeSet;

use serde::Serialize;
use warren_model::limits::check_path;
use warren_model::{Code, Result};

use super::{Backend, Builder, Event, Network, Sandbox};
use crate::platform::HOST;
use crate::streams::{Sha256, invalid, produce};
use crate::words::{MAX_EXPANDED_BYTES, Variables, expand};
use crate::{Action, ByteStream, Config, Placement};
use warren_protocol::archive::{Writer, clean};

/// Changing it makes every cached step stale.
const KEY_VERSION: u32 = 1;
const MAX_VOLUMES: usize = 100;
/// For `ENV PATH=/opt/bin:$PATH`, where the base sets none.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(super) struct State {
    pub checkpoint: String,
    pub config: Config,
    /// If present, its disk is that of `checkpoint`, and it has the build's network.
    pub sandbox: Option<Box<dyn Sandbox>>,
    pub force: bool,
    pub inherited: Inherited,
    has_own_cmd: bool,
}

/// What a stage passes to those that start from it, but a template does not keep.
#[derive(Clone, Default)]
pub(super) struct Inherited {
    pub arguments: Variables,
    pub volumes: BTreeSet<String>,
    /// Unless it is the host's.
    pub platform: Option<String>,
    pub has_own_healthcheck: bool,
}

impl Inherited {
    pub(super) fn require_host(&self) -> Result<()> {
        let Some(platform) = &self.platform else { return Ok(()) };
        Err(invalid(format!(
            "this host runs {HOST}, so a stage for {platform} can only be copied from; leave out \
             --platform, or cross-compile in a stage for $BUILDPLATFORM"
        )))
    }
}

impl State {
    pub(super) fn new(
        (checkpoint, config): (String, Config),
        inherited: Inherited,
        force: bool,
    ) -> Self {
        Self { checkpoint, config, sandbox: None, force, inherited, has_own_cmd: false }
    }

    pub(super) fn variables(&self) -> Variables {
        let mut variables = self.environment();
        variables.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
        variables
    }

    pub(super) fn environment(&self) -> Variables {
        self.inherited.arguments.clone().into_iter().chain(self.config.env.clone()).collect()
    }

    pub(super) fn absolute(&self, path: &str) -> Result<String> {
        if path.is_empty() {
            return Err(invalid("the path is empty"));
        }
        let start = self.config.workdir.as_deref().filter(|_| !path.starts_with('/')).unwrap_or("");
        Ok(format!("/{}", String::from_utf8_lossy(&clean(format!("{start}/{path}").as_bytes()))))
    }

    /// It chains on the parent's id and not its key, so a step that runs again makes all that
    /// follows it run again.
    pub(super) fn key(&self, step: impl Serialize) -> Result<String> {
        key((&self.checkpoint, step))
    }

    pub(super) async fn sandbox(&mut self, backend: &dyn Backend) -> Result<&mut Box<dyn Sandbox>> {
        let sandbox = match self.sandbox.take() {
            Some(sandbox) => sandbox,
            None => backend.launch(&self.checkpoint, Network::Allowed).await?,
        };
        Ok(self.sandbox.insert(sandbox))
    }
}

pub(super) fn key(inputs: impl Serialize) -> Result<String> {
    let json = serde_json::to_vec(&(KEY_VERSION, inputs));
    Ok(Sha256::of(&json.map_err(|error| Code::Internal.because(error))?))
}

pub(super) fn no_files() -> ByteStream {
    produce(|out| Writer::new(out).finish().map(drop))
}

impl Builder<'_> {
    pub(super) async fn step(&mut self, state: &mut State, action: &Action) -> Result<()> {
        let variables = state.variables();
        if variables.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>()
            > MAX_EXPANDED_BYTES
        {
            return Err(invalid("the variables are over 1 MiB"));
        }
        match action {
            Action::Run { command, user, mounts, offline } => {
                self.run(state, command, user.as_ref(), mounts, *offline).await?;
            }
            Action::Copy(copy) => self.copy(state, copy).await?,
            Action::Env(pairs) => {
                let mut bytes = 0;
                for (name, word) in pairs {
                    let (name, value) = (expand(name, &variables)?, expand(word, &variables)?);
                    bytes += name.len() + value.len();
                    if name.is_empty() || name.contains('=') || bytes > MAX_EXPANDED_BYTES {
                        return Err(invalid(format!(
                            "{name:?} cannot name a variable, or its value is too long"
                        )));
                    }
                    state.config.env.insert(name, value);
                }
            }
            Action::Arg { name, value } => {
                drop(state.inherited.arguments.insert(name.clone(), expand(value, &variables)?))
            }
            Action::Workdir(word) => {
                let path = state.absolute(&expand(word, &variables)?)?;
                state.config.workdir = Some(path.clone());
                let placement =
                    Placement::Directory { path, owner: Some(state.config.user.clone()) };
                let key = state.key(("workdir", &placement))?;
                self.make_directories(state, &key, &[placement]).await?;
            }
            Action::User(word) => {
                let user = Some(expand(word, &variables)?).filter(|user| !user.is_empty());
                state.config.user = user.ok_or_else(|| invalid("the user is empty"))?;
            }
            Action::Shell(shell) => state.config.shell.clone_from(shell),
            Action::Entrypoint(command) => {
                state.config.entrypoint = state.config.argv(command);
                // The base's CMD was written for the base's ENTRYPOINT.
                if !state.has_own_cmd {
                    state.config.cmd.clear();
                }
            }
            Action::Cmd(command) => {
                (state.config.cmd, state.has_own_cmd) = (state.config.argv(command), true)
            }
            Action::Healthcheck(check) => {
                state.config.healthcheck.clone_from(check);
                state.inherited.has_own_healthcheck = true;
            }
            Action::Volume(words) => {
                for word in words {
                    let path = state.absolute(&format!("/{}", expand(word, &variables)?))?;
                    check_path("the volume", &path)?;
                    state.inherited.volumes.insert(path);
                    if state.inherited.volumes.len() > MAX_VOLUMES {
                        return Err(invalid(format!("there are over {MAX_VOLUMES} volumes")));
                    }
                }
            }
            Action::Onbuild(instruction) => {
                state.config.triggers.push(instruction.clone());
                let bytes = state.config.triggers.iter().map(|it| it.len() + 1).sum::<usize>();
                if bytes > MAX_EXPANDED_BYTES {
                    return Err(invalid("the ONBUILD instructions are over 1 MiB in all"));
                }
            }
        }
        Ok(())
    }

    /// Moves on to the checkpoint that is cached under `key`, if there is one.
    pub(super) async fn reuse(&self, state: &mut State, key: &str) -> Result<bool> {
        let cached = if state.force { None } else { self.backend.cached(key).await? };
        let Some(checkpoint) = cached else { return Ok(false) };
        (state.checkpoint, state.sandbox) = (checkpoint, None);
        self.backend.report(Event::Cached);
        Ok(true)
    }

    /// Those that exist are left as they are.
    pub(super) async fn make_directories(
        &self,
        state: &mut State,
        key: &str,
        directories: &[Placement],
    ) -> Result<()> {
        if !self.reuse(state, key).await? {
            let sandbox = state.sandbox(self.backend).await?;
            for directory in directories {
                sandbox.unpack(directory, no_files()).await?;
            }
            state.checkpoint = sandbox.capture(key).await?;
        }
        Ok(())
    }
}
