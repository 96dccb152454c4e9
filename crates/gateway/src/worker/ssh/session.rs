//! One SSH session. On a host with `git` grants it can only be git's fetch or push.

use std::sync::Arc;

use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf, client, server};

use super::{Upstream, refused};
use crate::git::{self, Push, Service};
use crate::policy::Repository;
use crate::verdict::{Kind, Reason, Verdict};
use crate::worker::admitted::Connection;

const STDERR: u32 = 1;
/// What ssh exits with when it fails itself.
const FAILURE: u32 = 255;

impl From<russh::Error> for Verdict {
    fn from(error: russh::Error) -> Self {
        Self::new(Reason::UpstreamFailed, error)
    }
}

struct Session {
    connection: Arc<Connection>,
    to_guest: ChannelWriteHalf<server::Msg>,
}

pub(super) async fn carry(
    connection: Arc<Connection>,
    upstream: Upstream,
    channel: Channel<server::Msg>,
    guest: server::Handle,
) {
    let (mut from_guest, to_guest) = channel.split();
    let session = Session { connection, to_guest };
    let carrying = async {
        let (from_host, to_host) = upstream.channel_open_session().await?.split();
        let outcome = tokio::select! {
            outcome = session.outward(&mut from_guest, &to_host) => outcome,
            outcome = session.inward(from_host, &guest) => outcome,
        };
        to_host.close().await.ok();
        outcome
    };
    // Each of these fails only if the guest has gone.
    if let Err(verdict) = carrying.await {
        session.connection.record(Kind::Request, &verdict);
        let text = format!("the sandbox's gateway: {verdict}\n");
        let _ = session.to_guest.extended_data_bytes(STDERR, text).await;
        let _ = session.to_guest.exit_status(FAILURE).await;
    }
    let _ = session.to_guest.close().await;
}

impl Session {
    async fn inward(
        &self,
        mut host: ChannelReadHalf,
        handle: &server::Handle,
    ) -> Result<(), Verdict> {
        let guest = &self.to_guest;
        while let Some(message) = host.wait().await {
            let sent = match message {
                ChannelMsg::Data { data } => guest.data_bytes(data).await,
                ChannelMsg::ExtendedData { data, ext } => {
                    guest.extended_data_bytes(ext, data).await
                }
                ChannelMsg::Eof => guest.eof().await,
                ChannelMsg::ExitStatus { exit_status } => guest.exit_status(exit_status).await,
                ChannelMsg::ExitSignal { signal_name, core_dumped, error_message, lang_tag } => {
                    let id = guest.id();
                    let sending = handle.exit_signal_request(
                        id,
                        signal_name,
                        core_dumped,
                        error_message,
                        lang_tag,
                    );
                    sending.await.map_err(|()| russh::Error::SendError)
                }
                ChannelMsg::Failure => {
                    return Err(Verdict::new(
                        Reason::UpstreamFailed,
                        "the host refused the session",
                    ));
                }
                _ => Ok(()),
            };
            if sent.is_err() {
                break;
            }
        }
        Ok(())
    }

    async fn outward(
        &self,
        guest: &mut ChannelReadHalf,
        host: &ChannelWriteHalf<client::Msg>,
    ) -> Result<(), Verdict> {
        let Connection { sandbox, target, .. } = &*self.connection;
        let grant = sandbox.rules().decide(target)?;
        let (is_git_only, mut has_begun) = (!grant.git.is_empty(), false);
        let only_git = || refused("the sandbox may use this host only for git's fetch and push");
        while let Some(message) = guest.wait().await {
            match message {
                // The host would keep what is sent early, and give it to the command unchecked.
                ChannelMsg::Data { .. } if is_git_only && !has_begun => return Err(only_git()),
                ChannelMsg::Data { data } => host.data_bytes(data).await?,
                ChannelMsg::Eof => host.eof().await?,
                ChannelMsg::Exec { .. } if has_begun => return Err(only_git()),
                ChannelMsg::Exec { command, .. } if is_git_only => {
                    let service = Service::of_command(&command).ok_or_else(only_git)?;
                    let repository =
                        grant.repository(target.port, service.repository, service.is_push)?;
                    host.exec(true, &command[..]).await?;
                    has_begun = true;
                    if service.is_push {
                        let Some(commands) = self.check_push(guest, &repository).await? else {
                            return Ok(());
                        };
                        self.connection.report("PUSH", service.repository);
                        host.data_bytes(commands).await?;
                    }
                }
                ChannelMsg::RequestShell { .. } | ChannelMsg::RequestSubsystem { .. }
                    if is_git_only =>
                {
                    return Err(only_git());
                }
                ChannelMsg::SetEnv { variable_name, variable_value, .. }
                    if !is_git_only || variable_name == "GIT_PROTOCOL" =>
                {
                    host.set_env(false, variable_name, variable_value).await?;
                }
                _ if is_git_only => {}

                ChannelMsg::Exec { command, .. } => host.exec(true, command).await?,
                ChannelMsg::RequestShell { .. } => host.request_shell(true).await?,
                ChannelMsg::RequestSubsystem { name, .. } => {
                    host.request_subsystem(true, name).await?
                }
                ChannelMsg::RequestPty {
                    term,
                    col_width: columns,
                    row_height: rows,
                    terminal_modes,
                    ..
                } => {
                    host.request_pty(false, &term, columns, rows, 0, 0, &terminal_modes).await?;
                }
                ChannelMsg::WindowChange { col_width, row_height, .. } => {
                    host.window_change(col_width, row_height, 0, 0).await?;
                }
                ChannelMsg::Signal { signal } => host.signal(signal).await?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns what the guest has sent, if its push may go on. Otherwise git has been told why not.
    async fn check_push(
        &self,
        guest: &mut ChannelReadHalf,
        repository: &Repository,
    ) -> Result<Option<Vec<u8>>, Verdict> {
        let _room = self.connection.sandbox.reserve(crate::limits::PUSH_BYTES).await?;
        let (mut push, mut sent) = (Push::default(), Vec::new());
        while !push.read(&sent)? {
            let data = next_data(guest).await;
            sent.extend(data.ok_or_else(|| git::refused("the push ends among its commands"))?);
        }
        let Some((verdict, report)) = push.refusal(|update| repository.objection(update)) else {
            return Ok(Some(sent));
        };
        self.connection.record(Kind::Request, &verdict);
        // git reads the report only after it has sent its pack.
        let discarding = async { while next_data(guest).await.is_some() {} };
        let (reported, ()) = tokio::join!(self.to_guest.data_bytes(report), discarding);
        reported.and(self.to_guest.exit_status(0).await)?;
        Ok(None)
    }
}

async fn next_data(guest: &mut ChannelReadHalf) -> Option<bytes::Bytes> {
    loop {
        match guest.wait().await? {
            ChannelMsg::Data { data } => return Some(data),
            ChannelMsg::Eof | ChannelMsg::Close => return None,
            _ => {}
        }
    }
}
