//! Finding the node for a piece of work. This is all that differs between one machine and many.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::oneshot;
use warren_model::{Code, NodeInfo, NodeState, Result, Size, Vmm};
use warren_node::Local;
use warren_node_api::{NodeApi, Report, Request, Submission};

use crate::cluster::{Cluster, Intent};
use crate::db::Connection;
use crate::tables::nodes;
use crate::{Caller, Control, quotas};

const PLACEMENT_TRIES: usize = 3;

pub(crate) enum Fleet {
    One(Arc<Local>, ChosenNode),
    Many(Arc<Cluster>),
}

/// A node that has been chosen.
#[derive(Clone)]
pub(crate) struct ChosenNode {
    pub name: String,
    pub vmm: Vmm,
    pub fingerprint: String,
    pub capacity_mib: u64,
    pub api: Arc<dyn NodeApi>,
}

impl ChosenNode {
    pub(crate) fn new(name: &str, report: &Report, api: Arc<dyn NodeApi>) -> Self {
        let (vmm, fingerprint) = (report.vmm, report.fingerprint.clone());
        Self { name: name.into(), vmm, fingerprint, capacity_mib: report.capacity_mib, api }
    }
}

/// What some work asks of a node.
#[derive(Default)]
pub(crate) struct PlacementRequest {
    /// That of each sandbox. `None` for work that reserves no memory.
    pub size: Option<Size>,
    /// A checkpoint whose memory is to be loaded, if it has any.
    pub loads: Option<String>,
    /// Others that it would be well for the node to have already.
    pub reads: Vec<String>,
    /// The node that is about to make the checkpoint to be loaded.
    pub beside: Option<String>,
}

impl PlacementRequest {
    pub(crate) fn to_read(checkpoints: &[String]) -> Self {
        Self { reads: checkpoints.into(), ..Self::default() }
    }
}

impl Control {
    pub(crate) fn cluster(&self) -> Option<&Cluster> {
        match &self.fleet {
            Fleet::One(..) => None,
            Fleet::Many(cluster) => Some(cluster),
        }
    }

    /// A node for each of `count` sandboxes.
    pub(crate) async fn place_many(
        &self,
        placement: &PlacementRequest,
        count: usize,
    ) -> Result<Vec<ChosenNode>> {
        match &self.fleet {
            Fleet::One(local, place) => {
                if let Some(size) = placement.size {
                    local.host.check_fits(size)?;
                    local.host.check_room()?;
                }
                Ok(vec![place.clone(); count])
            }
            Fleet::Many(cluster) => cluster.place(placement, count).await,
        }
    }

    pub(crate) async fn place(&self, placement: &PlacementRequest) -> Result<ChosenNode> {
        let chosen = self.place_many(placement, 1).await?.pop();
        chosen.ok_or_else(|| Code::Internal.because("no node was chosen"))
    }

    /// For the transaction that has written the sandboxes' rows: the choice may have been outdated.
    pub(crate) async fn confirm(&self, db: &mut Connection, places: &[ChosenNode]) -> Result<()> {
        for (name, place) in BTreeMap::from_iter(places.iter().map(|place| (&place.name, place))) {
            if self.cluster().is_none() {
                return quotas::check_capacity(db, name, place.capacity_mib).await;
            }
            let node = nodes::get(db, name).await?.filter(|node| node.takes_sandboxes());
            let capacity_mib = node.map_or(0, |node| node.report.capacity_mib);
            quotas::check_capacity(db, name, capacity_mib).await.map_err(|error| {
                match error.code {
                    Code::NoCapacity => Code::NodeUnavailable
                        .because(format!("node {name} has no room after all; try again")),
                    _ => error,
                }
            })?;
        }
        Ok(())
    }

    /// Begins again if [`Control::confirm`] refuses.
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
    pub(crate) async fn reach<T, Calling: Future<Output = Result<T>>>(
        &self,
        sandbox: &str,
        intent: Intent<'_>,
        call: impl Fn(Arc<dyn NodeApi>) -> Calling,
    ) -> Result<T> {
        match &self.fleet {
            Fleet::One(_, place) => call(place.api.clone()).await,
            Fleet::Many(cluster) => cluster.reach(sandbox, intent, call).await,
        }
    }

    pub(crate) async fn submit(&self, sandbox: &str, submission: Submission) -> Result<()> {
        self.submit_and_tell(sandbox, submission, oneshot::channel().0).await
    }

    /// Drops `queued` once the submission has its place in the sandbox's queue.
    pub(crate) async fn submit_and_tell(
        &self,
        sandbox: &str,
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
            (_, request) => match self.reach(sandbox, Intent::Submission(request), submit).await {
                // It is paused as asked, and its next task reads its settings.
                Err(error) if error.code == Code::SandboxPaused => Ok(()),
                outcome => outcome,
            },
        }
    }

    /// Of each node that is not lost.
    pub(crate) fn reports(&self) -> Vec<Report> {
        match &self.fleet {
            Fleet::One(local, _) => vec![local.report()],
            Fleet::Many(cluster) => cluster.reports(),
        }
    }

    /// In a cluster, QEMU if any node has it, as that is the weaker boundary.
    pub fn vmm(&self) -> Vmm {
        match &self.fleet {
            Fleet::One(_, place) => place.vmm,
            Fleet::Many(cluster) if cluster.has_node_on(Vmm::Qemu) => Vmm::Qemu,
            Fleet::Many(_) => Vmm::Firecracker,
        }
    }

    pub async fn nodes(&self) -> Result<Vec<NodeInfo>> {
        match &self.fleet {
            Fleet::One(local, place) => {
                let reserved =
                    quotas::reserved_mib(&mut *self.db.read().await?, &place.name).await?;
                Ok(vec![describe(&place.name, NodeState::Ready, local.report(), reserved)])
            }
            Fleet::Many(cluster) => cluster.nodes().await,
        }
    }

    /// Starts moving the node's sandboxes to others, or lets it take sandboxes again.
    pub async fn set_draining(
        &self,
        caller: &Caller,
        name: &str,
        draining: bool,
    ) -> Result<NodeInfo> {
        caller.require_admin()?;
        let find = async || {
            let found = self.nodes().await?.into_iter().find(|node| node.name == name);
            found.ok_or_else(|| Code::NotFound.because(format!("there is no node {name:?}")))
        };
        find().await?;
        match self.cluster() {
            Some(cluster) => cluster.cordon(name, draining).await?,
            None if draining => {
                return Err(Code::InUse.because("this is the only machine, so its sandboxes have nowhere to go; `warren down` pauses them"));
            }
            None => {}
        }
        find().await
    }
}

pub(crate) fn describe(
    name: &str,
    state: NodeState,
    report: Report,
    reserved_mib: u64,
) -> NodeInfo {
    NodeInfo {
        name: name.into(),
        state,
        vmm: report.vmm,
        vmm_version: report.vmm_version,
        cpu: report.cpu,
        vms: report.vms,
        memory_reserved_mib: reserved_mib,
        memory_capacity_mib: report.capacity_mib,
        reflinks: report.reflinks,
        standbys: report.standbys.ready,
        standbys_starting: report.standbys.starting,
        standby_hits: report.standbys.hits,
        standby_misses: report.standbys.misses,
    }
}
