//! The gateway as PostgreSQL's client, up to the moment that the server accepts it.

use std::io;

use bytes::BytesMut;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::startup::Startup;
use super::{message, read_sized, send};
use crate::limits;
use crate::policy::Postgres;
use crate::secret::SecretValue;
use crate::verdict::{Reason, Verdict};
use crate::worker::admitted::Connection;
use crate::worker::scrub::Needles;
use crate::worker::stream::Stream;

struct Server {
    stream: Stream,
    is_verified: bool,
}

pub(super) async fn log_in(
    connection: &Connection,
    startup: &Startup,
    login: &Postgres,
    password: &SecretValue,
) -> Result<Stream, Verdict> {
    let mut server = Server::connect(connection).await?;
    let exchange = async {
        server.send(|out| frontend::startup_message(startup.parameters_for(login), out)).await?;
        server.authenticate(connection, &login.user, password.expose().as_bytes()).await
    };
    in_time(exchange).await.map_err(|error| {
        // The error has the server's text, which could echo the password.
        let text = format!("the login failed: {error}");
        let clean = Needles::new([password.expose()]).map(|needles| needles.scrub(text.as_bytes()));
        failed(String::from_utf8_lossy(&clean.unwrap_or_default()))
    })?;
    Ok(server.stream)
}

pub(super) async fn cancel(connection: &Connection, process: i32, key: i32) -> Result<(), Verdict> {
    let mut server = Server::connect(connection).await?;
    let mut request = BytesMut::new();
    frontend::cancel_request(process, key, &mut request);
    send(&mut server.stream, &request).await.map_err(failed)?;
    // The server acknowledges only by closing, and the guest must not continue before that.
    let _ = in_time(server.stream.read_u8()).await;
    Ok(())
}

async fn in_time<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(limits::HANDSHAKE_TIME, work).await?
}

fn failed(why: impl std::fmt::Display) -> Verdict {
    Verdict::new(Reason::UpstreamFailed, why)
}

impl Server {
    async fn connect(connection: &Connection) -> Result<Self, Verdict> {
        let (mut stream, is_internal) = connection.dial().await?;
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        send(&mut stream, &request).await.map_err(failed)?;
        match in_time(stream.read_u8()).await.map_err(failed)? {
            b'S' => {
                let (tls, host) = (&connection.sandbox.tls, &connection.target.host);
                let (stream, _) = tls.connect(stream, host, vec![b"postgresql".into()]).await?;
                Ok(Self { stream, is_verified: true })
            }
            b'N' if is_internal => Ok(Self { stream, is_verified: false }),
            _ => Err(Verdict::new(Reason::UpstreamTls, "the database does not offer TLS")),
        }
    }

    async fn authenticate(
        &mut self,
        connection: &Connection,
        user: &str,
        password: &[u8],
    ) -> io::Result<()> {
        match self.receive().await? {
            Message::AuthenticationOk => return Ok(()),
            Message::AuthenticationSasl(_) => self.scram(connection, password).await?,
            Message::AuthenticationCleartextPassword if self.is_verified => {
                self.send(|out| frontend::password_message(password, out)).await?;
            }
            Message::AuthenticationMd5Password(challenge) if self.is_verified => {
                let hash = md5_hash(user.as_bytes(), password, challenge.salt());
                self.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
            }
            _ => {
                return Err(io::Error::other(
                    "the server must offer SCRAM, or a password over TLS",
                ));
            }
        }
        let Message::AuthenticationOk = self.receive().await? else { return Err(out_of_turn()) };
        Ok(())
    }

    async fn scram(&mut self, connection: &Connection, password: &[u8]) -> io::Result<()> {
        let mut scram = ScramSha256::new(password, ChannelBinding::unsupported());
        self.send(|out| frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out))
            .await?;
        let Message::AuthenticationSaslContinue(challenge) = self.receive().await? else {
            return Err(out_of_turn());
        };
        let hash = move || scram.update(challenge.data()).map(|()| scram);
        let mut scram = connection.sandbox.threads.run(hash).await?;
        self.send(|out| frontend::sasl_response(scram.message(), out)).await?;
        let Message::AuthenticationSaslFinal(proof) = self.receive().await? else {
            return Err(out_of_turn());
        };
        scram.finish(proof.data())
    }

    async fn send(
        &mut self,
        write: impl FnOnce(&mut BytesMut) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut bytes = BytesMut::new();
        write(&mut bytes)?;
        send(&mut self.stream, &bytes).await
    }

    /// Reads exactly one message, so that what follows the login is left for the guest.
    async fn receive(&mut self) -> io::Result<Message> {
        let tag = self.stream.read_u8().await?;
        let body = read_sized(&mut self.stream).await?;
        if tag == b'E' {
            let text = body.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"M"));
            return Err(io::Error::other(String::from_utf8_lossy(text.unwrap_or_default())));
        }
        Message::parse(&mut BytesMut::from(&message(tag, &body)[..]))?.ok_or_else(out_of_turn)
    }
}

fn out_of_turn() -> io::Error {
    io::Error::other("the server sent an unexpected message")
}
