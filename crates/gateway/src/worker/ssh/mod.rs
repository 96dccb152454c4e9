//! Logs in over SSH for a guest that has no key. The gateway is a server to the guest and a client
//! to the host, and carries only sessions between them: no ports, no agent and no X11.

mod login;
mod session;

use std::sync::Arc;

use russh::server::{self, Auth, ChannelOpenHandle, Msg, Session};
use russh::{Channel, ChannelId, MethodKind, Pty, client};
use tokio::time::timeout;

use self::login::Pinned;
use super::admitted::Connection;
use super::stream::Stream;
use super::tasks::spawn_until;
use crate::limits;
use crate::verdict::{Kind, Reason, Verdict};

type Upstream = Arc<client::Handle<Pinned>>;

pub(super) async fn serve(connection: &Arc<Connection>, guest: Stream) -> Result<(), Verdict> {
    let upstream = login::log_in(connection).await.map(Arc::new);
    if let Err(verdict) = &upstream {
        connection.record(Kind::Connection, verdict);
    }
    let identity = connection.sandbox.tls.authority.ssh_host(&connection.target.host);
    let (key, certificate) =
        identity.map_err(|error| Verdict::new(Reason::InternalError, error))?;
    let mut config = server::Config::default();
    (config.keys, config.certificates) = (vec![key], vec![certificate]);
    config.methods = [MethodKind::PublicKey][..].into();
    (config.auth_rejection_time, config.inactivity_timeout) = Default::default();
    (config.max_channels, config.window_size) = (limits::SSH_SESSIONS, limits::SSH_WINDOW_BYTES);
    // A push is reported by itself, and a fetch changes nothing.
    let guest = if connection.grant.git.is_empty() { connection.uninspected(guest) } else { guest };
    let handler = Guest { connection: connection.clone(), upstream };
    let starting =
        timeout(limits::HANDSHAKE_TIME, server::start_stream(config.into(), guest, handler));
    let Ok(Ok((_, session))) = starting.await else {
        return Err(Verdict::new(Reason::GuestHandshake, "only SSH may use this port"));
    };
    // An error only means that the guest has gone.
    let _ = session.await;
    Ok(())
}

fn refused(why: impl std::fmt::Display) -> Verdict {
    Verdict::new(Reason::SshRefused, why)
}

/// Acknowledges requests at once, since the library remembers only whether the last one wanted a
/// reply. `session` carries them out, in order.
struct Guest {
    connection: Arc<Connection>,
    upstream: Result<Upstream, Verdict>,
}

impl Guest {
    fn admit(&self) -> Result<Auth, russh::Error> {
        Ok(if self.upstream.is_ok() { Auth::Accept } else { Auth::reject() })
    }

    fn refuse_forwarding(&self, what: &str) {
        self.connection.record(Kind::Request, &refused(format!("{what} is not forwarded")));
    }
}

impl server::Handler for Guest {
    type Error = russh::Error;

    async fn authentication_banner(&mut self) -> Result<Option<String>, Self::Error> {
        Ok(self.upstream.as_ref().err().map(|it| format!("the sandbox's gateway: {it}\r\n")))
    }

    async fn auth_none(&mut self, _: &str) -> Result<Auth, Self::Error> {
        self.admit()
    }

    async fn auth_password(&mut self, _: &str, _: &str) -> Result<Auth, Self::Error> {
        self.admit()
    }

    async fn auth_publickey(
        &mut self,
        _: &str,
        _: server::VerifiedPublicKey<'_>,
    ) -> Result<Auth, Self::Error> {
        self.admit()
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        if let Ok(upstream) = &self.upstream {
            reply.accept().await;
            let (connection, upstream) = (self.connection.clone(), upstream.clone());
            let carrying = session::carry(connection, upstream, channel, session.handle());
            spawn_until(&self.connection.closing, carrying);
        }
        Ok(())
    }

    /// Dropping the handle refuses the channel.
    async fn channel_open_direct_tcpip(
        &mut self,
        _: Channel<Msg>,
        _: &str,
        _: u32,
        _: &str,
        _: u32,
        _: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Self::Error> {
        self.refuse_forwarding("a port");
        Ok(())
    }

    async fn tcpip_forward(
        &mut self,
        _: &str,
        _: &mut u32,
        _: &mut Session,
    ) -> Result<bool, Self::Error> {
        self.refuse_forwarding("a port");
        Ok(false)
    }

    async fn agent_request(&mut self, _: ChannelId, _: &mut Session) -> Result<bool, Self::Error> {
        self.refuse_forwarding("an agent");
        Ok(false)
    }

    async fn x11_request(
        &mut self,
        channel: ChannelId,
        _: bool,
        _: &str,
        _: &str,
        _: u32,
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        self.refuse_forwarding("X11");
        session.channel_failure(channel)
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

    async fn env_request(
        &mut self,
        channel: ChannelId,
        _: &str,
        _: &str,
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
        _: &str,
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_success(channel)
    }
}
