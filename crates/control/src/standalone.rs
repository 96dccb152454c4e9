//! Starting control on one machine, with SQLite and a node in the same process.

use std::sync::Arc;

use warren_gateway::{Gateway, IpNet};
use warren_model::Vmm;
use warren_node_api::{LocalNode, Progress, RecordStore};

use crate::control::ControlBuilder;
use crate::db::Pools;
use crate::fleet::Nodes;
use crate::fleet::choice::ChosenNode;
use crate::fleet::records::{NodeIdentity, NodeRecords, WritingNode};
use crate::installation::Installation;
use crate::tables::approvals::{self, Abandoned};
use crate::tables::sandboxes;
use crate::upkeep::Upkeep;
use crate::{Control, DataDir, Role};

/// Control that is waiting for its node.
pub struct Standalone(ControlBuilder);

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

impl Standalone {
    /// Sets up whatever the data directory lacks. It is safe to interrupt.
    pub async fn open(data_dir: DataDir, allow_internal: Vec<IpNet>) -> anyhow::Result<Self> {
        let lock = data_dir.lock()?;
        data_dir.adopt(Role::Alone)?;
        let installation = Installation::from_files(&data_dir)?;
        let db = Pools::open(&data_dir.database()).await?;
        ControlBuilder::new((data_dir, lock), db, &installation, allow_internal).await.map(Self)
    }

    pub fn gateway(&self) -> &Gateway {
        &self.0.gateway
    }

    /// Where the node keeps its sandboxes' states.
    pub fn record_store(&self, vmm: Vmm, capacity_mib: u64) -> Arc<dyn RecordStore> {
        let writer = WritingNode { name: host_name(), vmm, capacity_mib, takes_sandboxes: true };
        Arc::new(NodeRecords { db: self.0.db.clone(), identity: NodeIdentity::Local(writer) })
    }

    /// Takes over the VMs and operations that an earlier server left. Dropping the result leaves
    /// all VMs running.
    pub async fn start(
        self,
        node: Arc<dyn LocalNode>,
        progress: Progress,
    ) -> anyhow::Result<Arc<Control>> {
        let name = host_name();
        let place = ChosenNode::new(&name, &node.report(), node.clone());
        let control = self.0.build(Nodes::One(node.clone(), place));

        control.templates.ensure_base(Some(progress)).await?;
        control.operations.end_interrupted().await?;
        let mut tx = control.db.write().await?;
        sandboxes::give_all_to(&mut tx, &name).await?;
        approvals::close(&mut tx, Abandoned::OnNode(&name)).await?;
        let unsettled = sandboxes::unsettled(&mut tx, &name).await?;
        tx.commit().await?;
        let reconciled = node.reconcile(unsettled).await;
        let upkeep = Upkeep::new(control.clone());
        control.tasks.spawn_until_stopped(async move {
            tokio::join!(upkeep.run(), upkeep.keep_collecting(&*node, reconciled));
        });
        Ok(control)
    }
}
