//! The cluster's nodes, as an operator sees and drains them.

use std::sync::atomic::Ordering::Relaxed;

use warren_model::{Actor, EventType, NodeInfo, NodeState, Result, Vmm};
use warren_node_api::Report;

use super::Cluster;
use crate::db::{Lock, Sql, within_limit};
use crate::fleet::choice::describe;
use crate::tables::{nodes, replication};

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

    pub(crate) fn has_ready_node(&self) -> bool {
        self.node_cache.all().values().any(|member| member.is_ready())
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
            } else if reserved_mib > 0 || replication::holds_any(&mut db, name).await? {
                NodeState::Draining
            } else {
                NodeState::Drained
            };
            nodes.push(describe(name, state, row.report.clone(), reserved_mib));
        }
        Ok(nodes)
    }

    pub(crate) async fn cordon(&self, name: &str, cordoned: bool, actor: &Actor) -> Result<()> {
        // Locked, so that no sandbox is still being placed there when this returns.
        let mut tx = self.db.write_with(&[Lock::Capacity(name)]).await?;
        if nodes::cordon(&mut tx, name, cordoned).await? {
            let kind = if cordoned { EventType::NodeDraining } else { EventType::NodeUndrained };
            nodes::event(kind, name).record(&mut tx, actor).await?;
        }
        tx.commit().await.sql()
    }
}
