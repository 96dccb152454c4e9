//! The start command and its readiness check. They run when a template is booted, not when it is
//! built, since a template has a booted checkpoint for each size.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use warren_model::Result;

use super::stage::run_to_success;
use super::{Process, Sandbox};
use crate::streams::invalid;
use crate::{Command, Config, Start};

const CHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Startup {
    pub command: Process,
    pub ready: Option<Process>,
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
        Ok(Self { command, ready: start.ready.as_ref().map(|ready| Process::of(ready, config)) })
    }

    /// Repeats the check until it succeeds. The caller has started `command`, and this sandbox's
    /// `run` must leave that alone.
    pub async fn wait_until_ready(&self, sandbox: &mut dyn Sandbox, limit: Duration) -> Result<()> {
        let Some(ready) = &self.ready else { return Ok(()) };
        let mut last = invalid("it never ended");
        let checks = async {
            while let Err(failure) = run_to_success(sandbox, ready, &|_| ()).await? {
                last = failure;
                tokio::time::sleep(CHECK_INTERVAL).await;
            }
            Ok(())
        };
        let outcome = tokio::time::timeout(limit, checks).await;
        outcome.map_err(|_| {
            invalid(format!("the readiness check did not pass in {} s: {last}", limit.as_secs()))
        })?
    }
}
