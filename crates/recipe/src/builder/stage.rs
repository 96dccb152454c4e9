//! The steps of one stage. Those that change files end in a checkpoint; the rest change only the
//! config, which reaches the cache keys of the steps that use it.

use warren_model::Result;
use warren_model::limits::check_path;
use warren_protocol::archive::Writer;

use super::Event;
use super::state::{Builder, State};
use crate::streams::{invalid, produce};
use crate::words::{MAX_EXPANDED_BYTES, expand};
use crate::{Action, ByteStream, ImportTarget};

const MAX_VOLUMES: usize = 100;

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
                    ImportTarget::Directory { path, owner: Some(state.config.user.clone()) };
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

    /// Creates directories as one cached step. Existing ones are left as they are.
    pub(super) async fn make_directories(
        &self,
        state: &mut State,
        key: &str,
        directories: &[ImportTarget],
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
