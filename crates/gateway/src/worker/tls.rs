//! Both halves of terminated TLS. Sessions are never resumed, so sandboxes share no state here.

use std::io;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::{Acceptor, NoServerSessionStorage, WantsServerCert};
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, ServerConfig};
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::authority::{Authority, provider};
use crate::limits;
use crate::name::Host;
use crate::verdict::{Reason, Verdict};
use crate::worker::stream::Stream;

/// The name of an application protocol, as ALPN spells it.
pub(crate) type Protocol = Vec<u8>;

pub(crate) struct Tls {
    pub authority: Authority,
    client: ClientConfig,
    server: ConfigBuilder<ServerConfig, WantsServerCert>,
}

impl Tls {
    pub(crate) fn new(
        authority: Authority,
        roots: Vec<CertificateDer<'static>>,
    ) -> Result<Self, rustls::Error> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots);
        let provider = Arc::new(provider());
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(store)
            .with_no_client_auth();
        client.resumption = Resumption::disabled();
        let server = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth();
        Ok(Self { authority, client, server })
    }

    /// Verifies that `upstream` is `host`, and returns the ALPN protocol that it chose.
    pub(crate) async fn connect(
        &self,
        upstream: Stream,
        host: &Host,
        protocols: Vec<Protocol>,
    ) -> Result<(Stream, Option<Protocol>), Verdict> {
        let handshake = async {
            let name = ServerName::try_from(host.to_string()).map_err(io::Error::other)?;
            let mut config = self.client.clone();
            config.alpn_protocols = protocols;
            let connector = TlsConnector::from(Arc::new(config));
            timeout(limits::HANDSHAKE_TIME, connector.connect(name, upstream)).await?
        };
        let stream = handshake.await.map_err(|error| Verdict::new(Reason::UpstreamTls, error))?;
        let protocol = stream.get_ref().1.alpn_protocol().map(Vec::from);
        Ok((Stream::new(stream), protocol))
    }

    /// Answers the guest's handshake as `host`.
    pub(crate) async fn accept(
        &self,
        guest: Stream,
        host: &Host,
        protocols: Vec<Protocol>,
    ) -> Result<Stream, Verdict> {
        let leaf = self.authority.leaf(host);
        let leaf = leaf.map_err(|error| Verdict::new(Reason::InternalError, error))?;
        let resolver = Arc::new(SingleCertAndKey::from(leaf));
        let mut config = self.server.clone().with_cert_resolver(resolver);
        config.alpn_protocols = protocols;
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let handshake = async { timeout(limits::HANDSHAKE_TIME, acceptor.accept(guest)).await? };
        handshake.await.map(Stream::new).map_err(guest_failed)
    }
}

fn guest_failed(error: io::Error) -> Verdict {
    Verdict::new(Reason::GuestHandshake, error)
}

/// What a guest's ClientHello asks for.
pub(crate) struct Hello {
    pub host: Option<Host>,
    pub protocols: Vec<Protocol>,
}

impl Hello {
    /// Reads the ClientHello, however it is split, and leaves it in the stream.
    pub(crate) async fn peek(guest: &mut Stream) -> Result<Self, Verdict> {
        let read = async { timeout(limits::HANDSHAKE_TIME, Self::read(guest)).await? };
        read.await.map_err(guest_failed)
    }

    async fn read(guest: &mut Stream) -> io::Result<Self> {
        let (mut acceptor, mut fed) = (Acceptor::default(), 0);
        let accepted = loop {
            if fed > limits::HEAD_BYTES {
                return Err(io::Error::other("the ClientHello is too large"));
            }
            if fed == guest.peeked().len() && !guest.peek_more().await? {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            fed += acceptor.read_tls(&mut &guest.peeked()[fed..])?;
            if let Some(accepted) =
                acceptor.accept().map_err(|(error, _)| io::Error::other(error))?
            {
                break accepted;
            }
        };
        let hello = accepted.client_hello();
        Ok(Self {
            host: hello.server_name().map(str::parse).transpose().map_err(io::Error::other)?,
            protocols: hello.alpn().into_iter().flatten().map(Vec::from).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, empty, join, sink};

    use super::*;

    #[tokio::test]
    async fn a_client_hello_is_read_wherever_it_is_split_and_never_from_a_part() {
        let mut config = Tls::new(Authority::generate().unwrap(), Vec::new()).unwrap().client;
        config.alpn_protocols = vec![b"h2".to_vec()];
        let name = "Example.com".try_into().unwrap();
        let mut bytes = Vec::new();
        rustls::ClientConnection::new(Arc::new(config), name)
            .unwrap()
            .write_tls(&mut bytes)
            .unwrap();

        for split in 0..bytes.len() {
            let part = |bytes: &[u8]| io::Cursor::new(bytes.to_vec());
            let (head, tail) = bytes.split_at(split);
            let mut whole = Stream::new(join(part(head).chain(part(tail)), sink()));
            let hello = Hello::peek(&mut whole).await.unwrap();
            assert_eq!(hello.host, "example.com".parse().ok());
            assert_eq!(hello.protocols, [b"h2"]);
            assert_eq!(whole.peeked(), bytes);

            let mut cut = Stream::new(join(part(head).chain(empty()), sink()));
            assert!(Hello::peek(&mut cut).await.is_err());
        }
    }
}
