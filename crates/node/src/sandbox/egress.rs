//! A sandbox's network, as its task uses it: enforcing the policy and metering egress.

use std::sync::Arc;

use warren_gateway::{Network, Rules};
use warren_node_api::{Record, bytes_per_s};

pub(super) struct Egress {
    pub network: Arc<Network>,
    /// How many of the guest's sent bytes have been reported to the record store.
    pub reported_bytes: u64,
}

impl Egress {
    pub(super) fn enforce(&self, Record { network, settings, ceilings, .. }: &Record) {
        self.network.set_rate(bytes_per_s(settings.network_mib_per_s, ceilings.network_mib_per_s));
        self.network.set_policy(Rules::new(network.clone()).unwrap_or_else(|error| {
            tracing::error!(%error, "the stored network policy is not valid, so all is refused");
            Rules::default()
        }));
    }

    pub(super) fn unreported_bytes(&self) -> u64 {
        self.network.traffic().sent - self.reported_bytes
    }
}
