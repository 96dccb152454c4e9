//! Failure detection for nodes and replicas.
//!
//! Each replica times leases on its own clock, and only while it can see the database and some node
//! can reach control. So after an outage of either, everyone has a whole lease in which to return.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use warren_model::{EventType, Result, Trigger};

use super::Cluster;
use crate::db::Lock;
use crate::tables::nodes::{self, NodeRow};
use crate::tables::{replicas, replication};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// Each node's or replica's heartbeat count, and when that last changed.
#[derive(Default)]
struct Silences(HashMap<String, (i64, Instant)>);

impl Silences {
    /// Records the counts. Returns whether any already known member has sent a new heartbeat.
    fn note(&mut self, beats: impl IntoIterator<Item = (String, i64)>, now: Instant) -> bool {
        let (earlier, mut heard) = (std::mem::take(&mut self.0), false);
        for (name, beats) in beats {
            let last = earlier.get(&name);
            heard |= last.is_some_and(|(before, _)| *before != beats);
            self.0.insert(
                name,
                last.copied().filter(|(before, _)| *before == beats).unwrap_or((beats, now)),
            );
        }
        heard
    }

    fn start_again(&mut self, now: Instant) {
        self.0.values_mut().for_each(|(_, since)| *since = now);
    }

    fn exceeds(&self, name: &str, lease: Duration, now: Instant) -> bool {
        self.0.get(name).is_some_and(|(_, since)| now - *since > lease)
    }
}

struct Watch {
    nodes: Silences,
    replicas: Silences,
    last_look: Instant,
    last_heard_a_node: Instant,
}

impl Cluster {
    /// Never returns.
    pub(crate) async fn watch_leases(self: Arc<Self>, replica: String) {
        let now = Instant::now();
        let (nodes, replicas) = Default::default();
        let mut watch = Watch { nodes, replicas, last_look: now, last_heard_a_node: now };
        loop {
            if let Ok(Err(error)) =
                timeout(self.settings.lease, self.look(&mut watch, &replica)).await
            {
                tracing::warn!(%error, "cannot look at the leases");
            }
            sleep(LOOK_INTERVAL.min(self.settings.lease / 12)).await;
        }
    }

    async fn look(&self, watch: &mut Watch, own_id: &str) -> Result<()> {
        let (lease, db) = (self.settings.lease, &self.db);
        replicas::beat(&mut *db.autocommit().await?, own_id).await?;
        let replicas = replicas::all(&mut *db.read().await?).await?;
        self.refresh().await?;
        let members = self.node_cache.all();
        self.is_leader.store(replicas.first().is_some_and(|(first, _)| first == own_id), Relaxed);

        let now = Instant::now();
        watch.replicas.note(replicas.clone(), now);
        let beats = members.iter().map(|(name, member)| (name.clone(), member.row.beats));
        let heard_a_node = watch.nodes.note(beats, now) | self.join_attempted.swap(false, Relaxed);
        if now - std::mem::replace(&mut watch.last_look, now) > lease / 3 {
            watch.replicas.start_again(now);
            watch.nodes.start_again(now);
        }
        // A node keeps the lease that it joined with.
        let living = members.values().filter(|member| !member.row.is_lost());
        let longest = living.map(|member| member.row.lease).max().unwrap_or(lease);
        if now - watch.last_heard_a_node > longest / 2 {
            watch.nodes.start_again(now);
        }
        if heard_a_node {
            watch.last_heard_a_node = now;
        }

        for (id, _) in replicas.iter().filter(|(id, _)| watch.replicas.exceeds(id, lease, now)) {
            tracing::warn!(replica = id, "a control replica is lost");
            replicas::remove(&mut *db.autocommit().await?, id).await?;
        }
        for (name, member) in members.iter().filter(|(_, member)| !member.row.is_lost()) {
            if watch.nodes.exceeds(name, member.row.lease, now) {
                self.lose(&member.row).await?;
            }
        }
        Ok(())
    }

    async fn lose(&self, node: &NodeRow) -> Result<()> {
        // The lock fences the node: each of its writes either commits before this or is rejected.
        let mut tx =
            self.db.write_with(&[Lock::MembershipExclusive(node.name()), Lock::Templates]).await?;
        if nodes::lose(&mut tx, node).await? {
            let event = nodes::event(EventType::NodeLost, node.name());
            event.record(&mut tx, &Trigger::Expiry.into()).await?;
            replication::forget_remakeable(&mut tx, node.name()).await?;
            self.db.prune_and_commit(tx).await?;
            tracing::warn!(node = node.name(), "a node's lease has ended");
        }
        Ok(())
    }
}
