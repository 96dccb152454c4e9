//! The server's certificate.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

#[derive(Clone)]
pub struct Tls(Arc<ServerConfig>);

impl Tls {
    /// `cert_pem` holds the server's certificate, then any intermediate ones.
    pub fn load(cert_pem: &Path, key_pem: &Path) -> anyhow::Result<Self> {
        let (cert_name, key_name) = (cert_pem.display(), key_pem.display());
        let chain: Vec<_> = CertificateDer::pem_file_iter(cert_pem)
            .and_then(Iterator::collect)
            .with_context(|| format!("cannot read a certificate from {cert_name}"))?;
        ensure!(!chain.is_empty(), "{cert_name} holds no certificate in PEM form");
        let key = PrivateKeyDer::from_pem_file(key_pem)
            .with_context(|| format!("cannot read a private key in PEM form from {key_name}"))?;

        #[allow(deprecated, reason = "ring has no post-quantum key exchange, as docs/api.md says")]
        let provider = rustls::crypto::ring::default_provider();
        let mut config = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .with_context(|| {
                format!("cannot use the key in {key_name} with the certificate in {cert_name}")
            })?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self(config.into()))
    }

    pub(super) fn acceptor(&self) -> TlsAcceptor {
        self.0.clone().into()
    }
}
