//! An SSH server on standard input and output, which `ssh` runs as its `ProxyCommand`. Sessions
//! become commands and forwarded ports become tunnels, so the sandbox needs no sshd.
//!
//! Only our parent can talk to us, and the API key is the credential. So any login is accepted, and
//! the host key is made up for each connection.

mod session;

use std::time::Duration;

use anyhow::{Result, anyhow};
use russh::keys::ssh_key::private::Ed25519Keypair;
use russh::server::{self, Auth, ChannelOpenHandle, Msg, Session};
use russh::{Channel, ChannelId, ChannelOpenFailure, Pty};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use warren_client::{Client, code_of};
use warren_model::{Sandbox, random_bytes};

use crate::output::note;
use crate::signals::Signals;
use crate::tunnel::Tunnel;

/// SSH cannot log in without a name. This one stands for the template's user.
pub(crate) const DEFAULT_USER: &str = "default";
const CHANNELS: usize = 256;
const ACCESS_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// How long commands get to be told that their client has gone.
const HANG_UP_TIME: Duration = Duration::from_secs(5);

pub(crate) async fn serve(client: Client, sandbox: &str) -> Result<()> {
    // By its id from here on, since a name can pass to another sandbox.
    let Sandbox { id, .. } = client.get(&["sandboxes", sandbox]).await?;
    let login =
        Login { client, sandbox: id.to_string(), user: None, closed: CancellationToken::new() };
    let tasks = TaskTracker::new();

    let mut config = server::Config::default();
    config.keys = vec![Ed25519Keypair::from_seed(&random_bytes()).into()];
    (config.inactivity_timeout, config.max_channels) = (None, CHANNELS);
    let serving = async {
        let stdio = tokio::io::join(tokio::io::stdin(), tokio::io::stdout());
        let handler = Handler { login: login.clone(), tasks: tasks.clone() };
        // An error only means that `ssh` has gone.
        let _ = server::start_stream(config.into(), stdio, handler).await?.1.await;
        Ok(())
    };
    let mut signals = Signals::catch()?;
    let outcome = tokio::select! {
        outcome = signals.interrupt(serving) => outcome,
        refusal = login.revoked() => Err(refusal),
    };
    login.closed.cancel();
    tasks.close();
    let _ = tokio::time::timeout(HANG_UP_TIME, tasks.wait()).await;
    outcome
}

#[derive(Clone)]
struct Login {
    client: Client,
    sandbox: String,
    user: Option<String>,
    closed: CancellationToken,
}

impl Login {
    /// Returns once the key or the sandbox is gone. The server ends open streams by itself, but an
    /// idle connection has none.
    async fn revoked(&self) -> anyhow::Error {
        loop {
            tokio::time::sleep(ACCESS_CHECK_INTERVAL).await;
            if let Err(error) = self.client.get::<Sandbox>(&["sandboxes", &self.sandbox]).await
                && code_of(&error).is_some_and(|code| !code.retryable())
            {
                return error;
            }
        }
    }

    async fn open_tunnel(&self, host: &str, port: u32) -> Result<Tunnel> {
        let is_loopback = ["localhost", "127.0.0.1", "::1"].contains(&host);
        let port = u16::try_from(port).ok().filter(|_| is_loopback);
        let port = port.ok_or_else(|| anyhow!("only the ports of localhost are forwarded"))?;
        Tunnel::open(&self.client, &self.sandbox, port).await
    }

    async fn forward(
        self,
        channel: Channel<Msg>,
        host: String,
        port: u32,
        reply: ChannelOpenHandle,
    ) {
        match self.open_tunnel(&host, port).await {
            Ok(tunnel) => {
                reply.accept().await;
                let mut stream = channel.into_stream();
                if let Some(Err(error)) =
                    self.closed.run_until_cancelled(tunnel.carry(&mut stream)).await
                {
                    tracing::debug!(%error, "a forwarded connection broke");
                }
            }
            Err(error) => {
                let code = ChannelOpenFailure::ConnectFailed.code();
                reply.reject(ChannelOpenFailure::Other { code, reason: error.to_string() }).await;
            }
        }
    }
}

/// Acknowledges requests at once, since the library remembers only whether the last one wanted a
/// reply. `session` carries them out, in order.
struct Handler {
    login: Login,
    tasks: TaskTracker,
}

impl server::Handler for Handler {
    type Error = russh::Error;

    async fn auth_none(&mut self, user: &str) -> Result<Auth, Self::Error> {
        self.login.user = (user != DEFAULT_USER).then(|| user.to_owned());
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Self::Error> {
        reply.accept().await;
        self.tasks.spawn(session::serve(self.login.clone(), channel));
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Self::Error> {
        self.tasks.spawn(self.login.clone().forward(channel, host.to_owned(), port, reply));
        Ok(())
    }

    async fn tcpip_forward(
        &mut self,
        _: &str,
        _: &mut u32,
        _: &mut Session,
    ) -> Result<bool, Self::Error> {
        note("-R is refused, since it would let the sandbox out past its network policy");
        Ok(false)
    }

    async fn pty_request(
        &mut self,
        channel: ChannelId,
        _: &str,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        _: &[(Pty, u32)],
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_success(channel)
    }

    async fn shell_request(
        &mut self,
        channel: ChannelId,
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_success(channel)
    }

    async fn exec_request(
        &mut self,
        channel: ChannelId,
        _: &[u8],
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_success(channel)
    }

    async fn subsystem_request(
        &mut self,
        channel: ChannelId,
        name: &str,
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        match name {
            "sftp" => session.channel_success(channel),
            _ => session.channel_failure(channel),
        }
    }
}
