//! `warren exec` and `warren shell`.

use anyhow::Result;
use warren_model::StartCommand;

use super::{Context, Pair, map, variable};
use crate::process::{self, Timeout};
use crate::signals::Signals;
use crate::status::Status;

/// Not every template has bash.
const LOGIN_SHELL: [&str; 3] =
    ["sh", "-c", "command -v bash >/dev/null && exec bash -l; exec sh -l"];

/// Whom a command runs as, where, and with what.
#[derive(clap::Args)]
pub(super) struct Surroundings {
    /// Run as this user [default: the template's]
    #[arg(short, long)]
    pub user: Option<String>,
    /// Run in this folder [default: the user's home]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// Set a variable; a NAME alone passes on the value that it has here
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<Pair>,
}

#[derive(clap::Args)]
pub(super) struct Invocation {
    #[command(flatten)]
    pub surroundings: Surroundings,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// Kill the command and all that it started after this many seconds
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<f64>,
    /// The program and its arguments, which no shell reads
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    cmd: Vec<String>,
}

impl Invocation {
    pub(super) fn checked(&self) -> Result<StartCommand> {
        let command = StartCommand {
            cmd: self.cmd.clone(),
            cwd: self.surroundings.workdir.clone(),
            env: map(&self.surroundings.env),
            user: self.surroundings.user.clone(),
            stdin: None,
            timeout_s: self.timeout,
            pty: self.tty.then(process::terminal_size),
            open_stdin: Some(true),
            lossless: Some(true),
        };
        command.check()?;
        Ok(command)
    }
}

#[derive(clap::Args)]
pub(crate) struct Exec {
    /// An id or a name
    sandbox: String,
    #[command(flatten)]
    invocation: Invocation,
}

impl Exec {
    pub(crate) async fn run(self, context: &Context) -> Result<Status> {
        let command = self.invocation.checked()?;
        let client = context.connect().await?;
        process::run(&client, &self.sandbox, &command, Timeout::Users, &mut Signals::catch()?).await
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
        let invocation = Invocation {
            surroundings,
            tty: true,
            timeout: None,
            cmd: LOGIN_SHELL.map(str::to_owned).into(),
        };
        Exec { sandbox, invocation }.run(context).await
    }
}
