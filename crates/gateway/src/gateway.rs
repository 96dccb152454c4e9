//! What all sandboxes share: the operator's settings.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use parking_lot::Mutex;

use crate::address;
use crate::authority::Authority;
use crate::config::Config;
use crate::proxy::{ConfigError, Proxy};
use crate::tls::Tls;

/// A server has one gateway. Clones share its state.
#[derive(Clone)]
pub struct Gateway(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub tls: Tls,
    pub allow_internal: Vec<IpNet>,
    pub proxy: Option<Proxy>,
    cluster: Mutex<HashSet<IpAddr>>,
}

impl Shared {
    /// The addresses of this machine, and of the others in its cluster.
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

    /// Replaces the addresses of the cluster's other machines, which count as internal.
    pub fn set_cluster_addresses(&self, addresses: HashSet<IpAddr>) {
        *self.0.cluster.lock() = addresses;
    }

    pub fn authority(&self) -> &Authority {
        &self.0.tls.authority
    }

    /// Whether `address` is internal. Fails closed if the host's addresses cannot be listed.
    pub fn is_internal(&self, address: IpAddr) -> bool {
        self.0.own_addresses().map_or(true, |own| address::is_internal(address, &own))
    }

    /// Whether the operator has opened `address` with `allow_internal`.
    pub fn is_opened(&self, address: IpAddr) -> bool {
        self.0.allow_internal.iter().any(|range| address::within(range, address))
    }
}
