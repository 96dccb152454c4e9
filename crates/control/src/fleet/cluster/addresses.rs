//! The addresses of the cluster's machines, which neither a guest nor a build's pull may reach.

use std::collections::HashSet;
use std::net::IpAddr;

use warren_cluster::resolve;
use warren_gateway::host_addresses;
use warren_model::{Code, Result};

use super::Cluster;

impl Cluster {
    pub(super) fn addresses(&self) -> HashSet<IpAddr> {
        let of_nodes = self.reports().into_iter().flat_map(|report| report.addresses);
        of_nodes.chain(self.own_addresses.lock().clone()).collect()
    }

    pub(crate) async fn learn_addresses(&self) -> Result<()> {
        let local = host_addresses().map_err(|error| Code::Internal.because(error))?;
        *self.own_addresses.lock() = [local, resolve(&self.database).await].concat();
        self.gateway.set_cluster_addresses(self.addresses());
        Ok(())
    }
}
