//! Finding the node for a piece of work. This is all that differs between one machine and many.

pub(crate) mod choice;
pub(crate) mod cluster;
pub(crate) mod intent;
pub(crate) mod records;

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::oneshot;
use warren_model::{Code, NodeInfo, NodeState, ProjectId, Result, SandboxId, Vmm};
use warren_node_api::{LayerUse, LocalNode, NodeApi, Report, Request, Submission};

use self::choice::{ChosenNode, PlacementRequest, describe};
use self::cluster::Cluster;
use self::intent::Intent;
use crate::Caller;
use crate::database::Database;
use crate::db::Connection;
use crate::tables::{objects, quotas};

const PLACEMENT_TRIES: usize = 3;

pub struct Fleet {
    db: Arc<Database>,
    nodes: Nodes,
}

pub(crate) enum Nodes {
    One(Arc<dyn LocalNode>, ChosenNode),
    Many(Arc<Cluster>),
}

impl Fleet {
    pub(crate) fn new(db: Arc<Database>, nodes: Nodes) -> Self {
        Self { db, nodes }
    }

    pub(crate) fn local(&self) -> Option<&dyn LocalNode> {
        match &self.nodes {
            Nodes::One(local, _) => Some(&**local),
            Nodes::Many(_) => None,
        }
    }

    pub(crate) fn cluster(&self) -> Option<&Cluster> {
        match &self.nodes {
            Nodes::One(..) => None,
            Nodes::Many(cluster) => Some(cluster),
        }
    }

    /// A node for each of `count` sandboxes.
    pub(crate) async fn place_many(
        &self,
        placement: &PlacementRequest,
        count: usize,
    ) -> Result<Vec<ChosenNode>> {
        match &self.nodes {
            Nodes::One(local, place) => {
                if let Some(size) = placement.size {
                    local.check_fits(size)?;
                    local.check_room()?;
                }
                Ok(vec![place.clone(); count])
            }
            Nodes::Many(cluster) => cluster.place(placement, count).await,
        }
    }

    pub(crate) async fn place(&self, placement: &PlacementRequest) -> Result<ChosenNode> {
        let chosen = self.place_many(placement, 1).await?.pop();
        chosen.ok_or_else(|| Code::Internal.because("no node was chosen"))
    }

    /// Checks capacity again, in the transaction that wrote the sandboxes' rows: placement used a
    /// cache.
    pub(crate) async fn confirm(&self, db: &mut Connection, places: &[ChosenNode]) -> Result<()> {
        for (name, place) in BTreeMap::from_iter(places.iter().map(|place| (&place.name, place))) {
            match self.cluster() {
                Some(cluster) => cluster.confirm(db, name).await?,
                None => quotas::check_capacity(db, name, place.capacity_mib).await?,
            }
        }
        Ok(())
    }

    /// Runs `work`, and retries it a few times if [`Fleet::confirm`] rejects its placement.
    pub(crate) async fn placing<T, Work: Future<Output = Result<T>>>(
        &self,
        work: impl Fn() -> Work,
    ) -> Result<T> {
        let mut tries = 1..PLACEMENT_TRIES;
        loop {
            match (work().await, self.cluster()) {
                (Err(error), Some(cluster))
                    if error.code == Code::NodeUnavailable && tries.next().is_some() =>
                {
                    cluster.refresh().await?;
                }
                (outcome, _) => return outcome,
            }
        }
    }

    /// Calls the sandbox's node. In a cluster the sandbox is first moved if need be, and `call` is
    /// made again for as long as it fails with `NodeUnavailable`, up to a limit.
    pub(crate) async fn call_node<T, Calling: Future<Output = Result<T>>>(
        &self,
        sandbox: &SandboxId,
        intent: Intent<'_>,
        call: impl Fn(Arc<dyn NodeApi>) -> Calling,
    ) -> Result<T> {
        match &self.nodes {
            Nodes::One(_, place) => call(place.api.clone()).await,
            Nodes::Many(cluster) => cluster.call_node(sandbox, intent, call).await,
        }
    }

    pub(crate) async fn submit(&self, sandbox: &SandboxId, submission: Submission) -> Result<()> {
        self.submit_and_tell(sandbox, submission, oneshot::channel().0).await
    }

    /// Drops `queued` once the submission is in the sandbox's queue.
    pub(crate) async fn submit_and_tell(
        &self,
        sandbox: &SandboxId,
        submission: Submission,
        queued: oneshot::Sender<()>,
    ) -> Result<()> {
        let queued = parking_lot::Mutex::new(Some(queued));
        let submit = |api: Arc<dyn NodeApi>| {
            let (submission, queued) = (submission.clone(), &queued);
            async move {
                let pending = api.submit(sandbox, submission).await?;
                queued.lock().take();
                pending.await.map(drop)
            }
        };
        match (self.cluster(), &submission.request) {
            (Some(cluster), Request::Delete(purge)) => {
                cluster.delete(sandbox, *purge, &submission, submit).await
            }
            (_, request) => {
                match self.call_node(sandbox, Intent::Submission(request), submit).await {
                    // The sandbox is paused already, and its task reads the new settings when it next
                    // starts.
                    Err(error) if error.code == Code::SandboxPaused => Ok(()),
                    outcome => outcome,
                }
            }
        }
    }

    /// The latest report of each node that is not lost.
    pub(crate) fn reports(&self) -> Vec<Report> {
        match &self.nodes {
            Nodes::One(local, _) => vec![local.report()],
            Nodes::Many(cluster) => cluster.reports(),
        }
    }

    /// At least the layers that the project's checkpoints need. In a cluster, the replicated ones.
    pub(crate) async fn layers(
        &self,
        db: &mut Connection,
        project: &ProjectId,
    ) -> Result<Vec<LayerUse>> {
        match self.local() {
            Some(local) => Ok(local.layers()),
            None => objects::of_project(db, project).await,
        }
    }

    /// In a cluster, QEMU if any node has it, as that is the weaker boundary.
    pub fn vmm(&self) -> Vmm {
        match &self.nodes {
            Nodes::One(_, place) => place.vmm,
            Nodes::Many(cluster) if cluster.has_node_on(Vmm::Qemu) => Vmm::Qemu,
            Nodes::Many(_) => Vmm::Firecracker,
        }
    }

    pub async fn nodes(&self) -> Result<Vec<NodeInfo>> {
        match &self.nodes {
            Nodes::One(local, place) => {
                let reserved =
                    quotas::reserved_mib(&mut *self.db.read().await?, &place.name).await?;
                Ok(vec![describe(&place.name, NodeState::Ready, local.report(), reserved)])
            }
            Nodes::Many(cluster) => cluster.nodes().await,
        }
    }

    /// Starts moving the node's sandboxes to others, or lets it take sandboxes again.
    pub async fn set_draining(
        &self,
        caller: &Caller,
        name: &str,
        draining: bool,
    ) -> Result<NodeInfo> {
        let find = async || {
            let found = self.nodes().await?.into_iter().find(|node| node.name == name);
            found.ok_or_else(|| Code::NotFound.because(format!("there is no node {name:?}")))
        };
        find().await?;
        match self.cluster() {
            Some(cluster) => cluster.cordon(name, draining, &caller.actor()).await?,
            None if draining => {
                return Err(Code::InUse.because("this is the only machine, so its sandboxes have nowhere to go; `warren down` pauses them"));
            }
            None => {}
        }
        find().await
    }
}
