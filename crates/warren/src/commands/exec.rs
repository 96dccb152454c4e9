//! `warren exec` and `warren shell`.

use anyhow::{Result, ensure};
use warren_client::escape;
use warren_model::{StartCommand, StartedCommand};

use super::{Context, Pair, map, variable};
use crate::output::Format;
use crate::process::{self, LOGIN_SHELL, Timeout};
use crate::signals::Signals;
use crate::status::{SUCCESS, Status};

/// Whom a command runs as, where, and with what.
#[derive(clap::Args)]
pub(super) struct Surroundings {
    /// Run as this user [default: the template's]
    #[arg(short, long)]
    pub user: Option<String>,
    /// Run in this folder [default: the template's WORKDIR, or else the user's home]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// Set a variable; a NAME alone passes on the value that it has here
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<Pair>,
}

#[derive(clap::Args)]
pub(super) struct Program {
    #[command(flatten)]
    pub surroundings: Surroundings,
    /// Kill the command and all that it started after this many seconds
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<f64>,
    /// The program and its arguments, which no shell reads
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    cmd: Vec<String>,
}

impl Program {
    /// With no input, and nobody who must read its output.
    pub(super) fn checked(&self) -> Result<StartCommand> {
        let command = StartCommand {
            cmd: self.cmd.clone(),
            cwd: self.surroundings.workdir.clone(),
            env: map(&self.surroundings.env),
            user: self.surroundings.user.clone(),
            timeout_s: self.timeout,
            ..StartCommand::default()
        };
        command.check()?;
        Ok(command)
    }
}

/// A program that stands in for a local one.
#[derive(clap::Args)]
pub(super) struct Invocation {
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    #[command(flatten)]
    pub program: Program,
}

impl Invocation {
    pub(super) fn checked(&self, format: Format) -> Result<StartCommand> {
        ensure!(!self.tty || format == Format::Text, "a terminal has no JSON; leave out --json");
        Ok(StartCommand {
            pty: self.tty.then(process::terminal_size),
            open_stdin: Some(true),
            lossless: Some(true),
            ..self.program.checked()?
        })
    }
}

#[derive(clap::Args)]
pub(crate) struct Exec {
    /// An id or a name
    sandbox: String,
    /// Print the command's id, and leave it running
    #[arg(short, long, conflicts_with = "tty")]
    detach: bool,
    #[command(flatten)]
    invocation: Invocation,
}

impl Exec {
    pub(crate) async fn run(self, context: &Context) -> Result<Status> {
        if self.detach {
            let (path, command) =
                (["sandboxes", &self.sandbox, "commands"], self.invocation.program.checked()?);
            let started: StartedCommand =
                context.connect().await?.post(&path, &command).await?.read().await?;
            process::note_crash(&started);
            return context.format.show(&started, |it| escape(&it.id)).map(|()| SUCCESS);
        }
        let command = self.invocation.checked(context.format)?;
        let client = context.connect().await?;
        process::run(
            &client,
            &self.sandbox,
            &command,
            Timeout::Users,
            context.format,
            &mut Signals::catch()?,
        )
        .await
    }
}

#[derive(clap::Args)]
pub(crate) struct Shell {
    /// An id or a name
    sandbox: String,
    #[command(flatten)]
    surroundings: Surroundings,
}

impl Shell {
    pub(crate) async fn run(self, context: &Context) -> Result<Status> {
        let Self { sandbox, surroundings } = self;
        let cmd = LOGIN_SHELL.map(str::to_owned).into();
        let invocation =
            Invocation { tty: true, program: Program { surroundings, timeout: None, cmd } };
        Exec { sandbox, detach: false, invocation }.run(context).await
    }
}
