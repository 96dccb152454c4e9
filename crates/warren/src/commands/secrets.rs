//! `warren secret`. A value never passes through the arguments, where `ps` would show it.

use std::io::{self, IsTerminal, Read};

use anyhow::{Context as _, Result, ensure};
use reqwest::Method;
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};
use warren_model::{Secret, SetSecret};
use warren_recipe::decode_text;

use super::Context;
use crate::output::{self, note};
use crate::signals::Signals;

/// Above the server's limits on a secret and a policy, so that the server reports its own limit.
const READ_BYTES: u64 = 4 << 20;

#[derive(clap::Subcommand)]
pub(crate) enum SecretCommand {
    /// Store a secret, read from standard input or a prompt
    #[command(
        after_help = "Example:\n  warren secret set example --host api.example.com < token.txt"
    )]
    Set {
        /// What policies call it
        name: String,
        /// Let it go only to this host; '*' is any [default: as before, or any for a new secret]
        #[arg(long = "host", value_name = "HOST")]
        hosts: Vec<String>,
    },
    /// List secrets, without their values
    Ls,
    /// Delete a secret
    Rm { name: String },
}

impl SecretCommand {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Set { name, hosts } => {
                let client = context.connect().await?;
                let value = read_value(&name).await.context("cannot read the value")?;
                let value = without_blank_lines(&value).to_owned();
                let set = SetSecret {
                    value,
                    hosts: (!hosts.is_empty()).then_some(hosts),
                    metadata: None,
                };
                let request = client.request(Method::PUT, &["secrets", &name]).await?;
                context.format.show_only_json(&request.json(&set).read::<Secret>().await?)
            }
            Self::Ls => {
                let secrets: Vec<Secret> = context.connect().await?.list(&["secrets"], &[]).await?;
                context.format.list(secrets, ["NAME", "HOSTS", "UPDATED"], |secret| {
                    let hosts = secret.hosts.as_ref().map_or("any".into(), |hosts| hosts.join(" "));
                    [secret.name.clone(), hosts, output::time(secret.updated_at)]
                })
            }
            Self::Rm { name } => context.connect().await?.delete(&["secrets", &name]).await,
        }
    }
}

/// Spaces on the value's own line stay, since they may belong to a password.
fn without_blank_lines(text: &str) -> &str {
    let is_break = ['\r', '\n'];
    let (start, end) = (text.len() - text.trim_start().len(), text.trim_end().len());
    let end = text[end..].find(is_break).map_or(text.len(), |at| end + at);
    text.get(text[..start].rfind(is_break).map_or(0, |at| at + 1)..end).unwrap_or_default()
}

async fn read_value(name: &str) -> Result<String> {
    let stdin = io::stdin();
    if !stdin.is_terminal() {
        return read_text(stdin);
    }
    // Catch signals, so that Ctrl-C does not leave the terminal with echo off.
    let mut signals = Signals::catch()?;
    let before = tcgetattr(&stdin)?;
    let mut silent = before.clone();
    silent.local_modes.remove(LocalModes::ECHO);
    tcsetattr(&stdin, OptionalActions::Flush, &silent)?;
    note(format_args!("type the value of {name}, then Enter; it is not shown"));
    let (sender, line) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || sender.send(io::stdin().lines().next()));
    let line = signals.interrupt(async { Ok(line.await?.transpose()?.unwrap_or_default()) }).await;
    tcsetattr(&stdin, OptionalActions::Now, &before)?;
    line
}

pub(super) fn read_text(source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(READ_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= READ_BYTES, "it is over {} MiB", READ_BYTES >> 20);
    decode_text(&bytes).ok().context("it is not Unicode text; save it as UTF-8")
}
