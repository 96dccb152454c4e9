//! Logs in to PostgreSQL for a guest that has no password, and then relays the session.
//!
//! The server's certificate is verified. Only at an internal address that the operator opened
//! may a server do without TLS, and then only with SCRAM, which does not send the password.

mod login;
pub(crate) mod startup;

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use self::startup::{Packet, Startup};
use crate::limits;
use crate::verdict::Kind;
use crate::verdict::{Reason, Verdict};
use crate::worker::admitted::Connection;
use crate::worker::relay;
use crate::worker::stream::Stream;

pub(crate) async fn serve(connection: &Connection, mut guest: Stream) -> Result<(), Verdict> {
    // A client asks for GSS and for TLS at most once each, then sends its startup or cancel packet.
    for _ in 0..3 {
        match read_packet(&mut guest).await.map_err(guest_failed)? {
            Packet::Gss => send(&mut guest, b"N").await.map_err(guest_failed)?,
            Packet::Ssl => {
                send(&mut guest, b"S").await.map_err(guest_failed)?;
                let (tls, host) = (&connection.sandbox.tls, &connection.target.host);
                guest = tls.accept(guest, host, Vec::new()).await?;
            }
            Packet::Cancel { process, key } => {
                login::cancel(connection, process, key).await?;
                return guest.shutdown().await.map_err(guest_failed);
            }
            Packet::Startup(startup) => return run_session(connection, guest, &startup).await,
        }
    }
    Err(guest_failed(io::Error::other("it never started a session")))
}

async fn run_session(
    connection: &Connection,
    mut guest: Stream,
    startup: &Startup,
) -> Result<(), Verdict> {
    match log_in(connection, startup).await {
        Ok(upstream) => {
            send(&mut guest, &welcome(startup)).await.map_err(guest_failed)?;
            relay::plain(connection.uninspected(guest), upstream).await;
        }
        Err(verdict) => {
            connection.record(Kind::Connection, &verdict);
            // 08004: the server rejected the connection.
            let fields = format!("SFATAL\0VFATAL\0C08004\0Mthe sandbox's gateway: {verdict}\0\0");
            // A guest that has gone needs no explanation.
            let _ = send(&mut guest, &message(b'E', fields.as_bytes())).await;
            let _ = guest.shutdown().await;
        }
    }
    Ok(())
}

async fn log_in(connection: &Connection, startup: &Startup) -> Result<Stream, Verdict> {
    let Connection { sandbox, target, .. } = connection;
    let grant = sandbox.rules().decide(target)?;
    let rules = grant.injections.iter().filter(|rule| rule.is_for(target));
    let logins: Vec<_> = rules.filter_map(|rule| rule.postgres()).collect();
    let login = startup.choose(&logins).ok_or_else(|| {
        Verdict::new(Reason::UnsupportedRequest, "the policy has no login for this database")
    })?;
    let secret = sandbox.secret(&login.secret).await?.single_line(&login.secret)?;
    secret.check_target(&login.secret, target)?;

    let upstream = login::log_in(connection, startup, login, &secret.value).await?;
    let detail = format!("logged in to {} as {}", login.database, login.user);
    connection.record(Kind::Connection, &Verdict::new(Reason::Injected, detail).by(&grant.entry));
    Ok(upstream)
}

/// AuthenticationOk, after NegotiateProtocolVersion if the guest asked for more than 3.0.
fn welcome(startup: &Startup) -> Vec<u8> {
    let mut messages = Vec::new();
    let extensions = startup.extensions();
    if startup.version != startup::VERSION_3_0 || !extensions.is_empty() {
        let mut body =
            [startup::VERSION_3_0, extensions.len() as u32].map(u32::to_be_bytes).concat();
        body.extend(extensions.iter().flat_map(|name| name.bytes().chain([0])));
        messages = message(b'v', &body);
    }
    messages.extend(message(b'R', &[0; 4]));
    messages
}

fn message(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

async fn read_packet(guest: &mut Stream) -> io::Result<Packet> {
    let packet = timeout(limits::HANDSHAKE_TIME, read_sized(guest)).await??;
    startup::parse(&packet).ok_or_else(|| io::Error::other("it is not PostgreSQL's"))
}

/// Reads a length prefix that includes its own four bytes, and returns the body after it.
async fn read_sized(stream: &mut Stream) -> io::Result<Vec<u8>> {
    let length = stream.read_u32().await? as usize;
    if !(4..=startup::LONGEST).contains(&length) {
        return Err(io::Error::other("it is not PostgreSQL's"));
    }
    let mut body = vec![0; length - 4];
    stream.read_exact(&mut body).await?;
    Ok(body)
}

async fn send(stream: &mut Stream, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

fn guest_failed(error: io::Error) -> Verdict {
    Verdict::new(Reason::GuestHandshake, format!("the guest's opening failed: {error}"))
}
