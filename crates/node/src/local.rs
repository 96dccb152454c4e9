//! The node in this process, behind the calls that control makes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use warren_gateway::{Gateway, Rules};
use warren_model::{CheckpointId, Code, ProjectId, Result, SandboxId, Size};
use warren_node_api::{
    BuildNetwork, BuildVm, ByteStream, Captured, CheckpointSource, CommandDefaults, Contents,
    Guest, ImportedCheckpoint, LocalNode, NodeApi, Pending, Progress, RecordStore, Report, Request,
    Submission, Tenant, Unsettled, Waking, bytes_per_s,
};

use crate::host::RealMachines;
use crate::machines::Machines;
use crate::{Host, Node};

/// Sandboxes share their template's memory and seldom touch all of their own, so their sizes may
/// add up to this many times the host's.
const DEFAULT_OVERCOMMIT: u64 = 5;
/// How many recently used checkpoints a node lists in its report.
const CACHED_REPORTED: usize = 32;

pub struct Local {
    pub node: Arc<Node>,
    pub host: Arc<Host>,
    machines: Arc<RealMachines>,
    capacity_mib: u64,
}

impl Local {
    pub fn capacity_mib(host: &Host, chosen: Option<u64>) -> u64 {
        chosen.unwrap_or(host.memory_mib() * DEFAULT_OVERCOMMIT)
    }

    /// This program must run the gateway's worker when it is given the argument `gateway`.
    pub async fn start(
        host: Arc<Host>,
        records: Arc<dyn RecordStore>,
        gateway: Gateway,
        capacity_mib: u64,
    ) -> std::io::Result<Arc<Self>> {
        gateway.start(&["gateway"]).await?;
        let machines = Arc::new(RealMachines::new(host.clone()));
        let node = Node::new(machines.clone(), records, gateway);
        host.until_closed(node.clone().relieve_memory());
        Ok(Arc::new(Self { node, host, machines, capacity_mib }))
    }

    async fn build_base(&self, progress: Option<Progress>) -> Result<Captured> {
        let to_log = move |step: &str| tracing::info!("{step}");
        let building = self.host.build_base(progress.unwrap_or(Arc::new(to_log)));
        building.await.map_err(|error| Code::BuildFailed.because(format!("{error:#}")))
    }
}

#[async_trait]
impl NodeApi for Local {
    async fn submit(&self, sandbox: &SandboxId, submission: Submission) -> Result<Pending> {
        Ok(self.node.submit(sandbox, submission).boxed())
    }

    async fn guest(
        &self,
        sandbox: &SandboxId,
        waking: Waking,
        key_id: Option<&str>,
    ) -> Result<Guest> {
        self.node.guest(sandbox, waking, key_id).await
    }

    async fn settle_steps(&self, sandbox: &SandboxId, wait: Duration) -> Result<()> {
        self.node.settle_steps(sandbox, wait).await;
        Ok(())
    }

    async fn settle_log(&self, sandbox: &SandboxId, after: u64, wait: Duration) -> Result<()> {
        self.node.services.networks.of(sandbox).await?.log.settle(after, wait).await
    }

    async fn decide_approval(&self, approval: &str, is_approved: bool) -> Result<()> {
        self.node.services.networks.decide(approval, is_approved);
        Ok(())
    }

    async fn inspect(
        &self,
        project: &ProjectId,
        checkpoints: &[CheckpointId],
        defaults: &CommandDefaults,
    ) -> Result<Vec<Guest>> {
        self.host.inspect(project, checkpoints, defaults).await
    }

    async fn build_vm(
        &self,
        tenant: Tenant,
        disk: &CheckpointId,
        size: Size,
        build_network: Option<BuildNetwork>,
    ) -> Result<Box<dyn BuildVm>> {
        let network = build_network.map(|BuildNetwork { policy, ticket }| {
            let network = self.node.services.networks.for_build(ticket);
            // Control has validated the policy. If it is invalid anyway, deny all traffic.
            let rate = bytes_per_s(0, tenant.ceilings.network_mib_per_s);
            network.enforce(Rules::new(policy).unwrap_or_default(), rate);
            network
        });
        Ok(Box::new(self.host.build_vm(tenant, disk, size, network).await?))
    }

    async fn obtain_checkpoint(
        &self,
        wanted: CheckpointSource,
        progress: Option<Progress>,
    ) -> Result<Captured> {
        match wanted {
            CheckpointSource::Existing(id) => self.host.hold(&id).await,
            CheckpointSource::CopyOf(id, contents) => self.machines.copy(&id, contents).await,
            CheckpointSource::EmptyDisk => self.host.empty_disk().await,
            CheckpointSource::BaseDisk => self.build_base(progress).await,
        }
    }

    async fn create_volume(&self, id: &str) -> Result<()> {
        self.host.volumes.create(id).await
    }

    async fn remove_volume(&self, id: &str) -> Result<()> {
        self.host.volumes.remove(id).await
    }

    async fn open_volume(
        &self,
        project: &ProjectId,
        volume: &warren_model::Volume,
    ) -> Result<Guest> {
        self.host.volumes.open(project, volume)
    }

    async fn export(
        &self,
        project: &ProjectId,
        checkpoint: &CheckpointId,
        contents: Contents,
        details: serde_json::Value,
    ) -> Result<ByteStream> {
        self.host.export(project, checkpoint, contents, details).await
    }

    async fn import(
        &self,
        tenant: Tenant,
        contents: Contents,
        file: ByteStream,
    ) -> Result<ImportedCheckpoint> {
        self.host.import(tenant, contents, file).await
    }
}

#[async_trait]
impl LocalNode for Local {
    fn report(&self) -> Report {
        let (host, mut standbys) = (&self.host, self.machines.standbys.counts());
        standbys.starting += u64::from(host.is_making_spares());
        Report {
            vmm: host.vmm(),
            vmm_version: host.vmm_version().into(),
            cpu: host.cpu().into(),
            series: host.series(),
            formats: host.formats(),
            fingerprint: host.fingerprint().into(),
            memory_mib: host.memory_mib(),
            capacity_mib: self.capacity_mib,
            reflinks: host.has_reflinks(),
            has_room: host.check_room().is_ok(),
            object_store_fails: false,
            vms: host.vm_count(),
            store_free_bytes: host.store_free_bytes(),
            standbys,
            cached: host.recently_used().into_iter().take(CACHED_REPORTED).collect(),
            damaged_layers: host.store().damaged_layers() as u64,
            addresses: Vec::new(),
            waiting: host.admission.waiting().map(|(queue, count)| (queue.into(), count)).into(),
        }
    }

    fn check_fits(&self, size: Size) -> Result<()> {
        self.host.check_fits(size)
    }

    fn check_room(&self) -> Result<()> {
        self.host.check_room()
    }

    async fn reconcile(&self, sandboxes: Unsettled) -> BoxFuture<'static, ()> {
        self.node.reconcile(sandboxes).await.boxed()
    }

    async fn shut_down(&self) -> Result<()> {
        self.node.pause_all(Request::Shutdown).await
    }

    async fn close(&self) {
        self.machines.close().await;
    }

    fn unheld_checkpoints(&self) -> (Vec<CheckpointId>, Vec<CheckpointId>) {
        self.host.unheld_checkpoints()
    }

    async fn end_standbys_of(&self, checkpoints: &[CheckpointId]) {
        self.machines.standbys.end_of(checkpoints).await;
    }

    async fn collect(&self, garbage: Vec<CheckpointId>) -> Result<HashMap<CheckpointId, u64>> {
        self.host.collect(garbage).await
    }

    fn damaged_checkpoints(&self) -> Vec<CheckpointId> {
        self.host.damaged_checkpoints()
    }

    fn layers(&self) -> Vec<warren_node_api::LayerUse> {
        self.host.store().layers()
    }
}
