//! A real node on simulated machines, so that control and the API can be tested in one process
//! without VMs. It has the lifecycle, but no guests: commands and files fail.

mod world;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use warren_gateway::Gateway;
use warren_model::{CheckpointId, Code, Decision, Error, ProjectId, Result, SandboxId, Size, Vmm};
use warren_node_api::{
    BuildNetwork, BuildVm, ByteStream, Captured, CheckpointSource, CommandDefaults, Contents,
    Guest, GuestEndpoint, ImportedCheckpoint, LocalNode, NodeApi, Pending, Progress, RecordStore,
    Report, Request, Submission, Tenant, Unsettled, Waking,
};

pub use self::world::World;
use crate::Node;
use crate::machines::Machines;

pub struct SimulatedNode {
    node: Arc<Node>,
    world: World,
}

impl SimulatedNode {
    pub const CAPACITY_MIB: u64 = 1 << 20;

    pub fn new(world: &World, records: Arc<dyn RecordStore>, gateway: Gateway) -> Arc<Self> {
        let node = Node::new(Arc::new(world.clone()), records, gateway);
        Arc::new(Self { node, world: world.clone() })
    }
}

fn no_guest() -> Error {
    Code::GuestError.because("a simulated machine has no guest")
}

#[async_trait]
impl NodeApi for SimulatedNode {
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

    async fn settle_log(&self, _: &SandboxId, _: u64, _: Duration) -> Result<()> {
        Err(no_guest())
    }

    async fn decide_approval(&self, _: &str, _: bool) -> Result<()> {
        Err(no_guest())
    }

    async fn create_volume(&self, _: &str) -> Result<()> {
        Err(no_guest())
    }

    async fn remove_volume(&self, _: &str) -> Result<()> {
        Err(no_guest())
    }

    async fn open_volume(&self, _: &ProjectId, _: &warren_model::Volume) -> Result<Guest> {
        Err(no_guest())
    }

    async fn inspect(
        &self,
        _: &ProjectId,
        _: &[CheckpointId],
        _: &CommandDefaults,
    ) -> Result<Vec<Guest>> {
        Err(no_guest())
    }

    async fn build_vm(
        &self,
        _: Tenant,
        _: &CheckpointId,
        size: Size,
        _: Option<BuildNetwork>,
    ) -> Result<Box<dyn BuildVm>> {
        let endpoint =
            GuestEndpoint::new(world::absent_agent(), 0, size, CommandDefaults::default());
        let guest = Guest::ungated(endpoint, ());
        Ok(Box::new(SimulatedBuildVm { world: self.world.clone(), guest }))
    }

    async fn obtain_checkpoint(
        &self,
        source: CheckpointSource,
        _: Option<Progress>,
    ) -> Result<Captured> {
        match source {
            CheckpointSource::Existing(id) => Ok(self.world.facts().hold(id)),
            CheckpointSource::CopyOf(id, contents) => self.world.copy(&id, contents).await,
            _ => Ok(Captured { series: None, ..self.world.facts().save(0) }),
        }
    }

    async fn export(
        &self,
        _: &ProjectId,
        _: &CheckpointId,
        _: Contents,
        _: serde_json::Value,
    ) -> Result<ByteStream> {
        Err(no_guest())
    }

    async fn import(&self, _: Tenant, _: Contents, _: ByteStream) -> Result<ImportedCheckpoint> {
        Err(no_guest())
    }
}

#[async_trait]
impl LocalNode for SimulatedNode {
    fn report(&self) -> Report {
        Report {
            vmm: Vmm::Qemu,
            vmm_version: String::new(),
            cpu: String::new(),
            series: String::new(),
            formats: Vec::new(),
            fingerprint: "simulated".into(),
            memory_mib: Self::CAPACITY_MIB,
            capacity_mib: Self::CAPACITY_MIB,
            reflinks: true,
            has_room: true,
            object_store_fails: false,
            vms: 0,
            store_free_bytes: u64::MAX,
            standbys: Default::default(),
            cached: Vec::new(),
            damaged_layers: 0,
            waiting: Vec::new(),
            addresses: Vec::new(),
        }
    }

    fn check_fits(&self, _: Size) -> Result<()> {
        Ok(())
    }

    fn check_room(&self) -> Result<()> {
        Ok(())
    }

    async fn reconcile(&self, sandboxes: Unsettled) -> BoxFuture<'static, ()> {
        self.node.reconcile(sandboxes).await.boxed()
    }

    async fn shut_down(&self) -> Result<()> {
        self.node.pause_all(Request::Shutdown).await
    }

    async fn close(&self) {}

    fn unheld_checkpoints(&self) -> (Vec<CheckpointId>, Vec<CheckpointId>) {
        let facts = self.world.facts();
        facts.checkpoints.keys().cloned().partition(|id| !facts.is_held(id))
    }

    async fn end_standbys_of(&self, _: &[CheckpointId]) {}

    async fn collect(&self, garbage: Vec<CheckpointId>) -> Result<HashMap<CheckpointId, u64>> {
        self.world.facts().checkpoints.retain(|id, _| !garbage.contains(id));
        Ok(HashMap::new())
    }

    fn layers(&self) -> Vec<warren_node_api::LayerUse> {
        Vec::new()
    }

    fn damaged_checkpoints(&self) -> Vec<CheckpointId> {
        Vec::new()
    }
}

struct SimulatedBuildVm {
    world: World,
    guest: Guest,
}

#[async_trait]
impl BuildVm for SimulatedBuildVm {
    fn guest(&self) -> &Guest {
        &self.guest
    }

    async fn capture(&self, _: Contents) -> Result<Captured> {
        Ok(self.world.facts().save(0))
    }

    async fn refusals(&self) -> Result<Vec<Decision>> {
        Ok(Vec::new())
    }
}
