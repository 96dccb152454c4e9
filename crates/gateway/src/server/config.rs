//! The operator's settings.

use ipnet::IpNet;
use rustls::pki_types::CertificateDer;

use crate::authority::Authority;
use crate::server::proxy::{ConfigError, Proxy};

pub struct Config {
    pub authority: Authority,
    /// Internal ranges that policies may reach, as an exception.
    pub allow_internal: Vec<IpNet>,
    pub proxy: Option<Proxy>,
    /// The authorities that upstream certificates are verified against.
    pub roots: Vec<CertificateDer<'static>>,
}

impl Config {
    /// Takes the proxy from `HTTPS_PROXY` and `NO_PROXY`, and the roots from `SSL_CERT_FILE` and
    /// `SSL_CERT_DIR` or else the host's store. Reads files, and so blocks.
    pub fn from_env(authority: Authority, allow_internal: Vec<IpNet>) -> Result<Self, ConfigError> {
        let mut found = rustls_native_certs::load_native_certs();
        if found.certs.is_empty()
            && let Some(error) = found.errors.pop()
        {
            return Err(ConfigError::Roots(error));
        }
        if found.certs.is_empty() {
            tracing::warn!(
                "the host trusts no certificate authority, so sandboxes' HTTPS will fail"
            );
        }
        for error in found.errors {
            tracing::warn!(%error, "skipped some of the host's trusted certificates");
        }
        Ok(Self { authority, allow_internal, proxy: Proxy::from_env()?, roots: found.certs })
    }
}
