//! Connections between control and nodes: mutual TLS, by a key that the join token gives.
//!
//! A connection carries one call at a time, as JSON behind its length, and may then turn into a
//! plain stream. Nothing is multiplexed, so a stalled stream holds up no other.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use futures_util::FutureExt;
use parking_lot::Mutex;
use rcgen::{CertificateParams, KeyPair, PKCS_ED25519};
use rustix::net::sockopt;
use rustls::pki_types::{PrivatePkcs8KeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::derive_key;

/// The key can be guessed at from outside, so the token must be too long for that.
const TOKEN_CHARS: usize = 32;
const NAME: &str = "warren";
/// PKCS #8 for an Ed25519 key, up to its seed (RFC 8410).
const KEY_PREFIX: [u8; 16] =
    [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];
const MESSAGE_BYTES: u32 = 32 << 20;
const CONNECTIONS: usize = 32_768;
const CONNECT_TIME: Duration = Duration::from_secs(5);
/// A caller gives up an idle connection well before its peer does.
const IDLE_TIME: Duration = Duration::from_secs(30);
const IDLE_KEPT: usize = 32;
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
const PROBES: u32 = 6;

#[derive(Clone)]
pub struct Link {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
}

impl Link {
    pub fn new(join_token: &str) -> anyhow::Result<Self> {
        ensure!(
            join_token.len() >= TOKEN_CHARS,
            "the join token must have at least {TOKEN_CHARS} characters; make one with `openssl rand -hex 32`"
        );
        let seed = derive_key(join_token.as_bytes(), "warren link 1");
        let key = PrivatePkcs8KeyDer::from([&KEY_PREFIX[..], &seed].concat());
        let pair = KeyPair::from_pkcs8_der_and_sign_algo(&key, &PKCS_ED25519)?;
        let certificate = CertificateParams::new([NAME.into()])?.self_signed(&pair)?.der().clone();
        let mut roots = RootCertStore::empty();
        roots.add(certificate.clone())?;

        #[allow(deprecated, reason = "ring has no post-quantum key exchange, as docs/api.md says")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let (roots, versions) = (Arc::new(roots), [&rustls::version::TLS13]);
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&versions)?
            .with_client_cert_verifier(verifier.build()?)
            .with_single_cert(vec![certificate.clone()], key.clone_key().into())?;
        let client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)?
            .with_root_certificates(roots)
            .with_client_auth_cert(vec![certificate], key.into())?;
        Ok(Self { acceptor: Arc::new(server).into(), connector: Arc::new(client).into() })
    }

    pub fn peer(&self, address: &str) -> Peer {
        Peer { connector: self.connector.clone(), address: address.into(), idle: Mutex::default() }
    }

    /// Never returns. `answer` gives the channel back if it is fit for another message.
    pub async fn serve<Message, Answering>(
        &self,
        listener: TcpListener,
        answer: impl Fn(Message, Channel) -> Answering + Clone + Send + 'static,
    ) where
        Message: DeserializeOwned + Send,
        Answering: Future<Output = io::Result<Option<Channel>>> + Send,
    {
        let places = Arc::new(Semaphore::new(CONNECTIONS));
        while let Ok(place) = places.clone().acquire_owned().await {
            let (stream, peer) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(250)).await;
                    continue;
                }
            };
            let (acceptor, answer) = (self.acceptor.clone(), answer.clone());
            let conversation = async move {
                let _place = place;
                let stream = timeout(CONNECT_TIME, acceptor.accept(tuned(stream)?)).await??;
                let mut next = Some(Channel(BufReader::new(stream.into())));
                while let Some(mut channel) = next {
                    let message = timeout(2 * IDLE_TIME, channel.receive()).await??;
                    let answering = answer(message, channel);
                    next = answering.await?;
                }
                io::Result::Ok(())
            };
            tokio::spawn(conversation.map(move |ended| match ended {
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    tracing::warn!(%peer, %error, "a peer has another join token, or is too new");
                }
                _ => {}
            }));
        }
    }
}

/// Probes find a peer that vanished while the connection was silent.
fn tuned(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(&stream, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(&stream, PROBES)?;
    Ok(stream)
}

pub struct Channel(BufReader<TlsStream<TcpStream>>);

impl Channel {
    pub async fn send(&mut self, message: &(impl Serialize + Sync)) -> io::Result<()> {
        let json = serde_json::to_vec(message)?;
        let length = u32::try_from(json.len()).ok().filter(|length| *length <= MESSAGE_BYTES);
        let length = length.ok_or_else(too_long)?.to_be_bytes();
        self.0.write_all(&[&length[..], &json].concat()).await?;
        self.0.flush().await
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let length = self.0.read_u32().await?;
        if length > MESSAGE_BYTES {
            return Err(too_long());
        }
        let mut json = vec![0; length as usize];
        self.0.read_exact(&mut json).await?;
        Ok(serde_json::from_slice(&json)?)
    }

    /// Sends the last word on a message, as [`Link::serve`] wants it.
    pub async fn reply<T: Serialize + Send + Sync>(
        mut self,
        reply: warren_model::Result<T>,
    ) -> io::Result<Option<Self>> {
        self.send(&reply).await.map(|()| Some(self))
    }

    /// Yields when a peer that has nothing to say hangs up.
    pub async fn closed(&mut self) {
        let _ = self.0.fill_buf().await;
    }

    pub fn local_address(&self) -> io::Result<SocketAddr> {
        self.0.get_ref().get_ref().0.local_addr()
    }

    pub(crate) fn stream(&mut self) -> Pin<&mut BufReader<TlsStream<TcpStream>>> {
        Pin::new(&mut self.0)
    }
}

fn too_long() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a message is too long")
}

/// The machine at one address.
pub struct Peer {
    connector: TlsConnector,
    address: String,
    idle: Mutex<Vec<(Channel, Instant)>>,
}

impl Peer {
    pub fn address(&self) -> &str {
        &self.address
    }

    /// After an error, nothing has been sent.
    pub async fn open(&self) -> io::Result<Channel> {
        loop {
            let Some((mut channel, since)) = self.idle.lock().pop() else { break };
            if since.elapsed() < IDLE_TIME && channel.closed().now_or_never().is_none() {
                return Ok(channel);
            }
        }
        let connecting = async {
            let stream = tuned(TcpStream::connect(&self.address).await?)?;
            let name = ServerName::try_from(NAME).map_err(io::Error::other)?;
            self.connector.connect(name, stream).await
        };
        Ok(Channel(BufReader::new(timeout(CONNECT_TIME, connecting).await??.into())))
    }

    /// Takes back a channel whose call has ended.
    pub fn release(&self, channel: Channel) {
        let mut idle = self.idle.lock();
        idle.retain(|(_, since)| since.elapsed() < IDLE_TIME);
        if idle.len() < IDLE_KEPT {
            idle.push((channel, Instant::now()));
        }
    }

    /// After a failure, since the others have likely failed too.
    pub fn forget_idle(&self) {
        self.idle.lock().clear();
    }

    /// One message and its reply.
    pub async fn call<T: DeserializeOwned>(
        &self,
        message: &(impl Serialize + Sync),
    ) -> io::Result<T> {
        let mut channel = self.open().await?;
        channel.send(message).await?;
        let reply = channel.receive().await?;
        self.release(channel);
        Ok(reply)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_holder_of_the_same_token_is_answered() {
        let [ours, theirs] = ["a", "b"].map(|letter| Link::new(&letter.repeat(32)).unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let server = ours.clone();
        tokio::spawn(async move {
            server.serve(listener, |number: u32, channel| channel.reply(Ok(number + 1))).await;
        });
        let ask =
            async |link: &Link| link.peer(&address).call::<warren_model::Result<u32>>(&1).await;
        assert_eq!(ask(&ours).await.unwrap(), Ok(2));
        assert_eq!(ask(&theirs).await.unwrap_err().kind(), io::ErrorKind::InvalidData);
        assert!(Link::new("short").is_err());
    }
}
