//! The steps of one stage. Those that change files end in a checkpoint; the rest change only the
//! config, which reaches the cache keys of the steps that use it.

use serde::Serialize;
use warren_model::{Code, Error, Result};

use super::{Backend, Builder, Event, Process, Sandbox};
use crate::streams::{Sha256, invalid, produce};
use crate::words::{MAX_EXPANDED_BYTES, Variables, expand};
use crate::{Action, ByteStream, Config, Placement};
use warren_protocol::archive::{Writer, clean};

/// Changing it makes every cached step stale.
const KEY_VERSION: u32 = 1;
/// How much of a failed command's output its error shows.
const TAIL_BYTES: usize = 2 << 10;
/// For `ENV PATH=/opt/bin:$PATH`, where the base sets none.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(super) struct State {
    pub checkpoint: String,
    pub config: Config,
    /// If present, its disk is that of `checkpoint`.
    pub sandbox: Option<Box<dyn Sandbox>>,
    pub force: bool,
    pub arguments: Variables,
    has_own_cmd: bool,
}

impl State {
    pub(super) fn new((checkpoint, config): (String, Config), force: bool) -> Self {
        Self {
            checkpoint,
            config,
            sandbox: None,
            force,
            arguments: Variables::new(),
            has_own_cmd: false,
        }
    }

    pub(super) fn variables(&self) -> Variables {
        let mut variables = self.environment();
        variables.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
        variables
    }

    fn environment(&self) -> Variables {
        self.arguments.clone().into_iter().chain(self.config.env.clone()).collect()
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
            None => backend.launch(&self.checkpoint).await?,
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
            Action::Run { command, user } => {
                let mut process =
                    Process { env: state.environment(), ..Process::of(command, &state.config) };
                process.user = user.clone().unwrap_or(process.user);
                self.run(state, process).await?;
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
                drop(state.arguments.insert(name.clone(), expand(value, &variables)?))
            }
            Action::Workdir(word) => {
                let path = state.absolute(&expand(word, &variables)?)?;
                state.config.workdir = Some(path.clone());
                let placement =
                    Placement::Directory { path, owner: Some(state.config.user.clone()) };
                let key = state.key(("workdir", &placement))?;
                if !self.reuse(state, &key).await? {
                    let sandbox = state.sandbox(self.backend).await?;
                    sandbox.unpack(&placement, no_files()).await?;
                    state.checkpoint = sandbox.capture(&key).await?;
                }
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

    async fn run(&self, state: &mut State, process: Process) -> Result<()> {
        let key = state.key(("run", &process))?;
        if self.reuse(state, &key).await? {
            return Ok(());
        }
        let backend = self.backend;
        let sandbox = state.sandbox(backend).await?;
        let mut tail = Tail::default();
        let mut output = |bytes: &[u8]| {
            backend.report(Event::Output(bytes));
            tail.push(bytes);
        };
        match sandbox.run(&process, &mut output).await? {
            0 => state.checkpoint = sandbox.capture(&key).await?,
            code => return Err(tail.failure("it", code)),
        }
        Ok(())
    }
}

/// The end of a command's output.
#[derive(Default)]
pub struct Tail(Vec<u8>);

impl Tail {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
        self.0.drain(..self.0.len().saturating_sub(TAIL_BYTES));
    }

    pub fn failure(&self, subject: &str, exit_code: i32) -> Error {
        let output = String::from_utf8_lossy(&self.0);
        Code::BuildFailed.because(format!("{subject} exited with {exit_code}\n{output}").trim_end())
    }
}
