//! A sandbox's network, as its task uses it: enforcing the policy and metering egress.

use std::sync::Arc;
use std::time::Duration;

use warren_gateway::{Network, Rules};
use warren_node_api::{Record, bytes_per_s};

use crate::networks::SandboxNetwork;

pub(super) struct Egress {
    shared: Arc<SandboxNetwork>,
    /// How many of the guest's sent bytes have been reported to the record store.
    pub reported_bytes: u64,
}

impl Egress {
    pub(super) fn new(shared: Arc<SandboxNetwork>) -> Self {
        Self { reported_bytes: shared.network.sent_bytes(), shared }
    }

    pub(super) fn network(&self) -> &Network {
        &self.shared.network
    }

    pub(super) fn enforce(&self, Record { network, settings, ceilings, .. }: &Record) {
        let rules = Rules::new(network.clone()).unwrap_or_else(|error| {
            tracing::error!(%error, "the stored network policy is not valid, so all is refused");
            Rules::default()
        });
        let rate = bytes_per_s(settings.network_mib_per_s, ceilings.network_mib_per_s);
        self.network().enforce(rules, rate);
    }

    /// Also saves the log, which a pause must do before the sandbox can move.
    pub(super) async fn unreported_bytes(&self) -> u64 {
        if let Err(error) = self.shared.log.settle(0, Duration::ZERO).await {
            tracing::warn!(%error, "the sandbox's newest decisions are not saved yet");
        }
        self.network().sent_bytes() - self.reported_bytes
    }
}
