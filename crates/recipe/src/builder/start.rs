//! The start command and its readiness check. They run whenever a template is booted, which is
//! once for each size.

use serde::{Deserialize, Serialize};
use warren_model::Result;

use super::Process;
use crate::streams::invalid;
use crate::{Command, Config, Start};

const READY_TIMEOUT_S: u32 = 120;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Startup {
    pub command: Process,
    pub ready: Option<Process>,
    pub ready_timeout_s: u32,
}

impl Process {
    pub(super) fn of(command: &Command, config: &Config) -> Self {
        let cwd = config.workdir.clone().unwrap_or_else(|| "/".into());
        Self { argv: config.argv(command), env: config.env.clone(), user: config.user.clone(), cwd }
    }
}

impl Startup {
    pub(super) fn new(start: &Start, config: &Config) -> Result<Self> {
        let default = Command::Exec([&config.entrypoint[..], &config.cmd].concat());
        let command = Process::of(start.command.as_ref().unwrap_or(&default), config);
        if command.argv.is_empty() {
            return Err(invalid("there is nothing to start: give a command, or set CMD"));
        }
        Ok(Self {
            command,
            ready: start.ready.as_ref().map(|ready| Process::of(ready, config)),
            ready_timeout_s: start.ready_timeout_s.unwrap_or(READY_TIMEOUT_S),
        })
    }
}
