//! What all networks share: the operator's settings, and the worker.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::config::Config;
use crate::address;
use crate::authority::Authority;

/// A server has one gateway. Clones share its state. Guests are offline until it is started.
#[derive(Clone)]
pub struct Gateway {
    pub(super) config: Arc<Config>,
    pub(super) supervisor: Arc<super::supervisor::Supervisor>,
    cluster: Arc<Mutex<HashSet<IpAddr>>>,
}

pub fn host_addresses() -> io::Result<Vec<IpAddr>> {
    Ok(if_addrs::get_if_addrs()?.iter().map(|it| it.ip()).collect())
}

impl Gateway {
    pub fn new(config: Config) -> Self {
        Self { config: Arc::new(config), supervisor: Arc::default(), cluster: Arc::default() }
    }

    /// Starts the worker, and again whenever it dies. Given `arguments`, this program must call
    /// [`run_worker`](crate::run_worker).
    pub async fn start(&self, arguments: &'static [&'static str]) -> io::Result<()> {
        let started = self.supervisor.start(arguments, &self.config).await;
        started.map_err(|error| io::Error::other(format!("cannot start the gateway: {error}")))
    }

    /// Replaces the addresses of the cluster's other machines, which count as internal.
    pub fn set_cluster_addresses(&self, addresses: HashSet<IpAddr>) {
        *self.cluster.lock() = addresses;
    }

    pub fn authority(&self) -> &Authority {
        &self.config.authority
    }

    /// The addresses of this machine, and of the others in its cluster.
    pub(super) fn own_addresses(&self) -> io::Result<Vec<IpAddr>> {
        Ok(host_addresses()?.into_iter().chain(self.cluster.lock().iter().copied()).collect())
    }

    /// Whether `address` is internal. Fails closed if the host's addresses cannot be listed.
    pub fn is_internal(&self, address: IpAddr) -> bool {
        self.own_addresses().map_or(true, |own| address::is_internal(address, &own))
    }

    /// Whether the operator has opened `address` with `allow_internal`.
    pub fn is_opened(&self, address: IpAddr) -> bool {
        self.config.allow_internal.iter().any(|range| address::within(range, address))
    }
}
