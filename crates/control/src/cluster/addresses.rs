//! The addresses of the cluster's machines, which neither a guest nor a build's pull may reach.

use std::collections::HashSet;
use std::net::IpAddr;

use sqlx::postgres::PgConnectOptions;
use warren_cluster::resolve;
use warren_gateway::host_addresses;
use warren_model::Result;
use warren_node::Explain;

use super::Cluster;
use crate::Control;

pub(super) fn database_address(url: &str) -> String {
    let address =
        |options: PgConnectOptions| format!("{}:{}", options.get_host(), options.get_port());
    url.parse().map(address).unwrap_or_default()
}

impl Cluster {
    pub(super) fn addresses(&self) -> HashSet<IpAddr> {
        let of_nodes = self.reports().into_iter().flat_map(|report| report.addresses);
        of_nodes.chain(self.own_addresses.lock().clone()).collect()
    }
}

impl Control {
    pub(super) async fn learn_addresses(&self, cluster: &Cluster) -> Result<()> {
        let own = [host_addresses().explain()?, resolve(&cluster.database).await].concat();
        *cluster.own_addresses.lock() = own;
        self.gateway.set_cluster_addresses(cluster.addresses());
        Ok(())
    }
}
