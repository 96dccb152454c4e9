//! This replica's copy of the `nodes` table, with a connection to each. It is up to a second old,
//! so it only guides: the transaction that acts on a choice checks it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use warren_cluster::{Link, Remote};
use warren_model::{Code, NodeInfo, NodeState, Result, Vmm};
use warren_node_api::Report;

use super::Cluster;
use crate::db::{Sql, within_limit};
use crate::fleet::{ChosenNode, describe};
use crate::tables::nodes::{self, NodeRow};
use crate::tables::replication;

pub(super) struct Member {
    pub row: NodeRow,
    /// With what this replica has placed since it was read.
    pub reserved_mib: AtomicU64,
    remote: Arc<Remote>,
}

impl Member {
    pub(super) fn is_reachable(&self) -> bool {
        self.remote.is_reachable()
    }

    pub(super) fn is_ready(&self) -> bool {
        self.row.takes_sandboxes() && self.is_reachable()
    }

    pub(super) fn place(&self) -> ChosenNode {
        ChosenNode::new(self.row.name(), &self.row.report, self.remote.clone())
    }
}

type Members = Arc<BTreeMap<String, Arc<Member>>>;

pub(super) struct NodeCache {
    link: Link,
    members: Mutex<Members>,
    /// So that an older reading never replaces a newer.
    reading: tokio::sync::Mutex<()>,
}

impl NodeCache {
    pub(super) fn new(link: Link) -> Self {
        Self { link, members: Mutex::default(), reading: Default::default() }
    }

    pub(super) fn all(&self) -> Members {
        self.members.lock().clone()
    }

    pub(super) fn get(&self, name: &str) -> Option<Arc<Member>> {
        self.members.lock().get(name).cloned()
    }

    fn replace(&self, rows: Vec<(NodeRow, u64)>) {
        let mut earlier = BTreeMap::clone(&self.all());
        let members = rows.into_iter().map(|(row, reserved_mib)| {
            let is_same = |old: &Arc<Member>| {
                old.row.address == row.address
                    && old.row.credentials.pass == row.credentials.pass
                    && old.row.is_lost() == row.is_lost()
            };
            let kept =
                earlier.get(row.name()).is_some_and(is_same).then(|| earlier.remove(row.name()));
            let remote = kept.flatten().map(|old| old.remote.clone()).unwrap_or_else(|| {
                Arc::new(Remote::new(self.link.peer(&row.address), row.credentials.clone()))
            });
            if row.is_lost() {
                remote.give_up();
            }
            (
                row.name().to_owned(),
                Arc::new(Member { row, reserved_mib: reserved_mib.into(), remote }),
            )
        });
        *self.members.lock() = Arc::new(members.collect());
        earlier.values().for_each(|gone| gone.remote.give_up());
    }
}

impl Cluster {
    pub(crate) async fn refresh(&self) -> Result<()> {
        let _permit = self.node_cache.reading.lock().await;
        let reading = async { nodes::all(&mut *self.db.read().await?).await };
        self.node_cache.replace(within_limit(reading).await?);
        Ok(())
    }

    pub(crate) fn reports(&self) -> Vec<Report> {
        let members = self.node_cache.all();
        members.values().filter(|it| !it.row.is_lost()).map(|it| it.row.report.clone()).collect()
    }

    pub(crate) fn has_node_on(&self, vmm: Vmm) -> bool {
        self.node_cache.all().values().any(|it| !it.row.is_lost() && it.row.report.vmm == vmm)
    }

    pub(crate) async fn nodes(&self) -> Result<Vec<NodeInfo>> {
        self.refresh().await?;
        let (members, mut nodes) = (self.node_cache.all(), Vec::new());
        let mut db = self.db.read().await?;
        for (name, member) in members.iter() {
            let (row, reserved_mib) = (&member.row, member.reserved_mib.load(Relaxed));
            let state = if row.is_lost() {
                NodeState::Lost
            } else if row.takes_sandboxes() {
                NodeState::Ready
            } else if reserved_mib > 0 || !replication::held_by(&mut db, name, 1).await?.is_empty()
            {
                NodeState::Draining
            } else {
                NodeState::Drained
            };
            nodes.push(describe(name, state, row.report.clone(), reserved_mib));
        }
        Ok(nodes)
    }

    pub(crate) async fn cordon(&self, name: &str, cordoned: bool) -> Result<()> {
        // Alone, so that no sandbox is still being placed there when this returns.
        let mut tx = self.db.write().await?;
        if !nodes::cordon(&mut tx, name, cordoned).await? {
            return Err(Code::NotFound.because(format!("there is no node {name:?}")));
        }
        tx.commit().await.sql()
    }
}
