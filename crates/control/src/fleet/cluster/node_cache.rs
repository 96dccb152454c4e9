//! This replica's copy of the `nodes` table, with a connection to each node. It is up to a second
//! old, so it is only a hint: the transaction that acts on a choice checks it again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use warren_cluster::{Link, Remote};

use crate::fleet::choice::ChosenNode;
use crate::tables::nodes::NodeRow;

pub(super) struct CachedNode {
    pub row: NodeRow,
    /// Includes what this replica has placed since the row was read.
    pub reserved_mib: AtomicU64,
    remote: Arc<Remote>,
}

impl CachedNode {
    pub(super) fn is_reachable(&self) -> bool {
        self.remote.is_reachable()
    }

    pub(super) fn is_ready(&self) -> bool {
        self.row.takes_sandboxes() && self.is_reachable()
    }

    pub(super) fn to_chosen(&self) -> ChosenNode {
        ChosenNode::new(self.row.name(), &self.row.report, self.remote.clone())
    }
}

type CachedNodes = Arc<BTreeMap<String, Arc<CachedNode>>>;

pub(super) struct NodeCache {
    link: Link,
    members: Mutex<CachedNodes>,
    /// Serialises refreshes, so that older rows never replace newer ones.
    pub reading: tokio::sync::Mutex<()>,
}

impl NodeCache {
    pub(super) fn new(link: Link) -> Self {
        Self { link, members: Mutex::default(), reading: Default::default() }
    }

    pub(super) fn all(&self) -> CachedNodes {
        self.members.lock().clone()
    }

    pub(super) fn get(&self, name: &str) -> Option<Arc<CachedNode>> {
        self.members.lock().get(name).cloned()
    }

    pub(super) fn replace(&self, rows: Vec<(NodeRow, u64)>) {
        let mut earlier = BTreeMap::clone(&self.all());
        let members = rows.into_iter().map(|(row, reserved_mib)| {
            let is_same = |old: &Arc<CachedNode>| {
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
                Arc::new(CachedNode { row, reserved_mib: reserved_mib.into(), remote }),
            )
        });
        *self.members.lock() = Arc::new(members.collect());
        earlier.values().for_each(|gone| gone.remote.give_up());
    }
}
