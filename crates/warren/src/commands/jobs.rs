//! The commands that list, follow and end a sandbox's commands.

use anyhow::Result;
use warren_model::{Command, SendSignal, Signal, command_line, describe_exit};

use super::Context;
use crate::{output, process};

#[derive(clap::Args)]
pub(crate) struct Ps {
    /// An id or a name
    sandbox: String,
    /// Also those that have ended
    #[arg(short, long)]
    all: bool,
}

impl Ps {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let path = ["sandboxes", &self.sandbox, "commands"];
        let mut commands: Vec<Command> = context.connect().await?.list(&path, &[]).await?;
        commands.retain(|command| self.all || command.exit.is_none());
        let headings = ["ID", "PID", "USER", "STARTED", "STATE", "COMMAND"];
        context.format.list(commands, headings, |command| {
            [
                command.id.clone(),
                command.pid.to_string(),
                command.user.clone(),
                output::time(command.started_at),
                command
                    .exit
                    .map_or("running".into(), |it| describe_exit(it.exit_code, it.timed_out)),
                command_line(&command.cmd),
            ]
        })
    }
}

#[derive(clap::Args)]
pub(crate) struct Logs {
    /// An id or a name
    sandbox: String,
    /// An id, from `warren exec --detach` or `warren ps`
    command: String,
    /// Go on until the command ends
    #[arg(short, long)]
    follow: bool,
}

impl Logs {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let client = context.connect().await?;
        process::show_output(&client, &self.sandbox, self.command, self.follow).await
    }
}

#[derive(clap::Args)]
pub(crate) struct Kill {
    /// An id or a name
    sandbox: String,
    /// An id, from `warren exec --detach` or `warren ps`
    command: String,
    /// A name or a number. KILL also ends all that the command has started
    #[arg(short, long, default_value = "KILL")]
    signal: String,
}

impl Kill {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let signal = self.signal.parse().map_or(Signal::Name(self.signal), Signal::Number);
        signal.number()?;
        let path = ["sandboxes", &self.sandbox, "commands", &self.command, "signal"];
        context.connect().await?.post(&path, &SendSignal { signal }).await?.send().await.map(drop)
    }
}
