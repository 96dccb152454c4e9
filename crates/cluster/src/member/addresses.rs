//! Keeps guests from the cluster's other machines, as the gateway keeps them from this one.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Member;

/// A replica that does not answer may still be there.
const REMEMBERED: Duration = Duration::from_secs(24 * 3600);
/// Each so many addresses add a beat to the wait between rounds, to spare control.
const ADDRESSES_PER_BEAT: usize = 100;

/// When each was last heard of.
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
