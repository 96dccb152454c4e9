//! One SSH session, carried out as one command.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use libc::SIGHUP;
use russh::server::Msg;
use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf};
use tokio::sync::{mpsc, watch};
use warren_model::{Exit, Pty, StartCommand, in_a_shell};

use super::Login;
use crate::process::{self, LOGIN_SHELL, Process, ROLLED_BACK, Sink, Stream, Suspended, Timeout};

const STDERR: u32 = 1;
/// What `ssh` exits with when it fails itself.
const FAILURE: u32 = 255;
const PACKETS_AHEAD: usize = 64;
/// Until it has loaded its program, a command is a copy of the agent, which has an SFTP server.
const SFTP_SERVER: [&str; 2] = ["/proc/self/exe", "sftp-server"];

impl Sink for &ChannelWriteHalf<Msg> {
    async fn write(&self, stream: Stream, bytes: Vec<u8>) -> Result<()> {
        Ok(match stream {
            Stream::Stdout => self.data_bytes(bytes).await,
            Stream::Stderr => self.extended_data_bytes(STDERR, bytes).await,
        }?)
    }
}

pub(super) async fn serve(login: Login, channel: Channel<Msg>) {
    let (mut from_client, to_client) = channel.split();
    let status = match run(&login, &mut from_client, &to_client).await {
        Ok(Some(exit)) => process::status_of(exit).into(),
        Ok(None) => FAILURE,
        Err(error) => {
            let text = format!("warren: {}\r\n", warren_client::escape(&format!("{error:#}")));
            let _ = to_client.extended_data_bytes(STDERR, text).await;
            FAILURE
        }
    };
    // Each of these fails only if the client has gone.
    let _ = to_client.exit_status(status).await;
    let _ = to_client.eof().await;
    let _ = to_client.close().await;
}

/// `None` if the client left first.
async fn run(
    login: &Login,
    from_client: &mut ChannelReadHalf,
    to_client: &ChannelWriteHalf<Msg>,
) -> Result<Option<Exit>> {
    let command = StartCommand { user: login.user.clone(), ..read_request(from_client).await? };
    let (process, attach) =
        Process::start(&login.client, &login.sandbox, &command, Timeout::Users).await?;
    let (input, typed) = mpsc::channel(PACKETS_AHEAD);
    let (resize, sizes) = command.pty.map(watch::channel).unzip();
    let listening = async {
        let mut input = Some(input);
        while let Some(message) = from_client.wait().await {
            match (message, &input, &resize) {
                // If the command has closed its input, the rest is dropped.
                (ChannelMsg::Data { data }, Some(input), _) => {
                    drop(input.send(Ok(data.into())).await)
                }
                (ChannelMsg::Eof, ..) => input = None,
                (ChannelMsg::WindowChange { col_width, row_height, .. }, _, Some(resize)) => {
                    resize.send_replace(size(col_width, row_height));
                }
                (ChannelMsg::Close, ..) => break,
                _ => {}
            }
        }
    };
    let outcome = tokio::select! {
        exit = process.exchange(attach, typed, sizes, to_client) => exit.map(Some),
        _ = login.closed.run_until_cancelled(listening) => Ok(None),
    };
    match &outcome {
        Ok(Some(_)) => {}
        // The checkpoint may hold the command, which would then wait for its client for ever.
        Err(error) if error.downcast_ref() == Some(&ROLLED_BACK) => {
            drop(process.in_any_generation().signal(SIGHUP).await);
        }
        // A signal would wake a paused sandbox.
        Err(error) if error.is::<Suspended>() => {}
        // Nobody is left to tell if this fails too.
        _ => drop(process.signal(SIGHUP).await),
    }
    outcome
}

/// Reads the session's settings, up to the request that starts it.
async fn read_request(from_client: &mut ChannelReadHalf) -> Result<StartCommand> {
    let (mut env, mut pty) = (BTreeMap::new(), None);
    let cmd = loop {
        match from_client.wait().await.context("the session has ended")? {
            ChannelMsg::RequestPty { term, col_width, row_height, .. } => {
                pty = Some(size(col_width, row_height));
                env.extend((!term.is_empty()).then(|| ("TERM".to_owned(), term)));
            }
            // Most clients send their locale, which most images lack.
            ChannelMsg::SetEnv { variable_name: name, .. }
                if name == "LANG" || name.starts_with("LC_") => {}
            ChannelMsg::SetEnv { variable_name, variable_value, .. } => {
                env.insert(variable_name, variable_value);
            }
            ChannelMsg::RequestShell { .. } => break LOGIN_SHELL.map(str::to_owned).into(),
            ChannelMsg::Exec { command, .. } => {
                let line = String::from_utf8(command).context("the command is not UTF-8")?;
                break in_a_shell(&line);
            }
            ChannelMsg::RequestSubsystem { name, .. } if name == "sftp" => {
                break SFTP_SERVER.map(str::to_owned).into();
            }
            ChannelMsg::Data { .. } => bail!("input came before a command"),
            _ => {}
        }
    };
    let (open_stdin, lossless) = (Some(true), Some(true));
    Ok(StartCommand { cmd, env: Some(env), pty, open_stdin, lossless, ..StartCommand::default() })
}

/// A client that has no terminal of its own gives zeros.
fn size(columns: u32, rows: u32) -> Pty {
    let side = |length: u32| u16::try_from(length).ok().filter(|length| *length > 0);
    Pty { cols: side(columns).unwrap_or(80), rows: side(rows).unwrap_or(24) }
}
