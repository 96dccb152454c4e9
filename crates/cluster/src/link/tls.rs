//! Mutual TLS, by a key that both ends derive from the join token.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use rcgen::{CertificateParams, KeyPair, PKCS_ED25519};
use rustix::net::sockopt;
use rustls::pki_types::{PrivatePkcs8KeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use crate::derive_key;

/// An outsider can test guesses at the key, so the token must be too long to brute-force.
const TOKEN_CHARS: usize = 32;
const NAME: &str = "warren";
/// PKCS #8 for an Ed25519 key, up to its seed (RFC 8410).
const KEY_PREFIX: [u8; 16] =
    [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
const PROBES: u32 = 6;

#[derive(Clone)]
pub(super) struct Tls {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
}

impl Tls {
    pub(super) fn new(join_token: &str) -> anyhow::Result<Self> {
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

    pub(super) async fn accept(
        &self,
        stream: TcpStream,
    ) -> io::Result<server::TlsStream<TcpStream>> {
        self.acceptor.accept(tuned(stream)?).await
    }

    pub(super) async fn connect(&self, address: &str) -> io::Result<client::TlsStream<TcpStream>> {
        let stream = tuned(TcpStream::connect(address).await?)?;
        self.connector.connect(ServerName::try_from(NAME).map_err(io::Error::other)?, stream).await
    }
}

/// TCP keepalive detects a peer that vanished while the connection was silent.
fn tuned(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(&stream, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(&stream, PROBES)?;
    // Keepalive waits while data is unacknowledged, which by default is for 15 minutes.
    sockopt::set_tcp_user_timeout(&stream, (PROBE_INTERVAL * (PROBES + 1)).as_millis() as u32)?;
    Ok(stream)
}
