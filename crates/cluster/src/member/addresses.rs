//! Learns the cluster's addresses, so that the gateway blocks guests from the other machines too.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Member;

/// How long an address stays blocked, since a replica that does not answer may still be there.
const REMEMBERED: Duration = Duration::from_secs(24 * 3600);
/// Polling slows by one heartbeat interval for every this many addresses, to limit control's load.
const ADDRESSES_PER_BEAT: usize = 100;

/// When each address was last reported.
pub(super) type Addresses = HashMap<IpAddr, Instant>;

impl Member {
    pub(super) async fn learn_addresses(&self, known: &mut Addresses) {
        let heard = self.control.cluster_addresses(self.beat_interval()).await;
        known.extend(heard.into_iter().map(|address| (address, Instant::now())));
        known.retain(|_, when| when.elapsed() < REMEMBERED);
        self.gateway.set_cluster_addresses(known.keys().copied().collect());
    }

    /// Never returns.
    pub(super) async fn keep_learning_addresses(&self, mut known: Addresses) {
        loop {
            sleep(self.beat_interval() * (1 + known.len() / ADDRESSES_PER_BEAT) as u32).await;
            self.learn_addresses(&mut known).await;
        }
    }
}
