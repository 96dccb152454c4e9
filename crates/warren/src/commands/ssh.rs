//! `warren ssh`: OpenSSH's own client, pointed at [`crate::ssh`].

use std::os::unix::process::CommandExt;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};

use super::Context;
use crate::output;
use crate::ssh::{self, DEFAULT_USER};

const SUFFIX: &str = ".warren";

#[derive(clap::Args)]
pub(crate) struct Ssh {
    /// An id or a name
    #[arg(value_name = "[USER@]SANDBOX", required_unless_present = "config")]
    sandbox: Option<String>,
    /// A command line, which a shell in the sandbox reads [default: a login shell]
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    cmd: Vec<String>,
    /// Print the lines for ~/.ssh/config that make each sandbox the host SANDBOX.warren
    #[arg(long, conflicts_with = "sandbox")]
    config: bool,
    /// Be the server, on standard input and output, as those lines ask
    #[arg(long, conflicts_with_all = ["config", "cmd"])]
    proxy: bool,
}

impl Ssh {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let Some(sandbox) = self.sandbox else {
            let lines = options(context)?.map(|option| format!("\n    {option}"));
            return output::print(&format!("Host *{SUFFIX}{}", lines.concat()));
        };
        if self.proxy {
            let sandbox = sandbox.strip_suffix(SUFFIX).unwrap_or(&sandbox);
            return ssh::serve(context.connect().await?, sandbox).await;
        }
        let (user, sandbox) = sandbox.rsplit_once('@').unwrap_or((DEFAULT_USER, &sandbox));
        let sandbox = sandbox.strip_suffix(SUFFIX).unwrap_or(sandbox);
        // ssh hands the host's name to a shell, so it gets the id, which is safe there.
        let warren_model::Sandbox { id, .. } =
            context.connect().await?.get(&["sandboxes", sandbox]).await?;
        ensure!(warren_model::IdKind::Sandbox.matches(id.as_str()), "the server gave a bad id");
        let mut client = std::process::Command::new("ssh");
        client.args(["-l", user]).args(options(context)?.map(|option| format!("-o{option}")));
        Err(client.args(["--", &format!("{id}{SUFFIX}")]).args(self.cmd).exec())
            .context("cannot run ssh; install OpenSSH's client, or use `warren shell`")
    }
}

fn options(context: &Context) -> Result<[String; 7]> {
    let text = |path: &Path| path.to_str().map(str::to_owned).context("a path is not UTF-8");
    let mut words = vec![text(&std::env::current_exe()?)?];
    words.push(format!("--data-dir={}", text(context.data_dir.path())?));
    if let Some(project) = &context.project {
        words.push(format!("--project={}", project.to_str()?));
    }
    let program = shlex::try_join(words.iter().map(String::as_str))?.replace('%', "%%");
    ensure!(!program.contains('\n'), "ssh cannot take a path that has a line break");
    Ok([
        format!("ProxyCommand {program} ssh --proxy -- '%n'"),
        format!("User {DEFAULT_USER}"),
        // There is no host to verify: the server is a process of this user's, on a pipe.
        "StrictHostKeyChecking no".into(),
        "UserKnownHostsFile /dev/null".into(),
        "LogLevel ERROR".into(),
        "ForwardAgent no".into(),
        "ForwardX11 no".into(),
    ])
}
