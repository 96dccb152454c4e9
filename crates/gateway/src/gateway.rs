//! What all sandboxes share: the operator's settings.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;

use crate::address;
use crate::authority::Authority;
use crate::network::Network;
use crate::proxy::Proxy;
use crate::secret::Secrets;
use crate::stand_in::{NameMap, NameStore};
use crate::tls::Tls;

pub struct Config {
    pub authority: Authority,
    /// Internal addresses that policies may reach all the same.
    pub allow_internal: Vec<IpNet>,
    pub proxy: Option<Proxy>,
    /// The authorities that upstream certificates are verified against.
    pub roots: Vec<CertificateDer<'static>>,
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    /// Does not quote the URL, which may hold a password.
    #[error("HTTPS_PROXY must have the form http://[USER:PASSWORD@]HOST[:PORT]")]
    Proxy,
    #[error("cannot read the host's trusted certificates: {0}")]
    Roots(rustls_native_certs::Error),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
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
        for error in found.errors {
            tracing::warn!(%error, "skipped some of the host's trusted certificates");
        }
        Ok(Self { authority, allow_internal, proxy: Proxy::from_env()?, roots: found.certs })
    }
}

/// One for each server. Clones share it.
#[derive(Clone)]
pub struct Gateway(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub tls: Tls,
    pub allow_internal: Vec<IpNet>,
    pub proxy: Option<Proxy>,
    cluster: Mutex<HashSet<IpAddr>>,
}

impl Shared {
    /// Those of this machine, and of the others in its cluster.
    pub(crate) fn own_addresses(&self) -> io::Result<Vec<IpAddr>> {
        Ok(host_addresses()?.into_iter().chain(self.cluster.lock().iter().copied()).collect())
    }
}

pub fn host_addresses() -> io::Result<Vec<IpAddr>> {
    Ok(if_addrs::get_if_addrs()?.iter().map(|it| it.ip()).collect())
}

impl Gateway {
    pub fn new(config: Config) -> Result<Self, ConfigError> {
        let Config { authority, allow_internal, proxy, roots } = config;
        let (tls, cluster) = (Tls::new(authority, roots)?, Mutex::default());
        Ok(Self(Arc::new(Shared { tls, allow_internal, proxy, cluster })))
    }

    /// These count as internal from now on, as the host's own do, in place of any given before.
    pub fn set_cluster_addresses(&self, addresses: HashSet<IpAddr>) {
        *self.0.cluster.lock() = addresses;
    }

    pub fn authority(&self) -> &Authority {
        &self.0.tls.authority
    }

    /// Whether `address` is not on the public internet. In doubt, it is not.
    pub fn is_internal(&self, address: IpAddr) -> bool {
        self.0.own_addresses().map_or(true, |own| address::is_internal(address, &own))
    }

    /// Whether the operator has opened `address` with `allow_internal`.
    pub fn is_opened(&self, address: IpAddr) -> bool {
        self.0.allow_internal.iter().any(|range| address::within(range, address))
    }

    /// A sandbox's network, which refuses everything until it is given a policy. `names` is the
    /// map that `store` last saved, or the default for a new sandbox.
    pub fn network(
        &self,
        secrets: Arc<dyn Secrets>,
        names: NameMap,
        store: Arc<dyn NameStore>,
    ) -> Network {
        Network::new(self.0.clone(), secrets, names, store)
    }
}
