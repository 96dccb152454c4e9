//! The start command and its readiness check. They run whenever a template is booted, which is
//! once for each size.

use serde::{Deserialize, Serialize};
use warren_model::Result;
use warren_model::limits::READY_SECONDS;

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
        Self {
            argv: config.argv(command),
            env: config.env.clone(),
            user: config.user.clone(),
            cwd,
            timeout_s: None,
        }
    }
}

impl Startup {
    /// A base's `HEALTHCHECK` was written for its `CMD`, so it says nothing of another command.
    pub(super) fn new(start: &Start, config: &Config, has_own_healthcheck: bool) -> Result<Self> {
        let default = Command::Exec([&config.entrypoint[..], &config.cmd].concat());
        let command = Process::of(start.command.as_ref().unwrap_or(&default), config);
        if command.argv.is_empty() {
            return Err(invalid("there is nothing to start: give a command, or set CMD"));
        }
        let applies = start.ready.is_none() && (has_own_healthcheck || start.command.is_none());
        let (ready, ready_timeout_s) = match config.healthcheck.as_ref().filter(|_| applies) {
            Some(check) => {
                let timeout_s = Some(check.timeout_s);
                let process = Process { timeout_s, ..Process::of(&check.command, config) };
                (Some(process), check.ready_timeout_s.clamp(READY_TIMEOUT_S, *READY_SECONDS.end()))
            }
            None => (start.ready.as_ref().map(|ready| Process::of(ready, config)), READY_TIMEOUT_S),
        };
        Ok(Self {
            command,
            ready,
            ready_timeout_s: start.ready_timeout_s.unwrap_or(ready_timeout_s),
        })
    }
}
