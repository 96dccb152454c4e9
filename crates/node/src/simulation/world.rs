//! Machines and a record store that live in memory, outlive any one server, and fail at random.

#![allow(clippy::expect_used, reason = "only tests use it, and a broken rule should fail them")]

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;
use warren_gateway::{NameMap, Network};
use warren_model::{
    CheckpointId, Code, Decision, OperationId, ProjectId, Result, SandboxId, Size, VmId,
};
use warren_node_api::{
    Agent, AgentConnector, Captured, ConnectionPurpose, Contents, Counters, DiskUse, NewApproval,
    Owner, PlainSecret, Purge, RecentSteps, Record, RecordStore, StateUpdate, StepRecord, Stream,
    Used,
};
use warren_protocol::Status;

use crate::machines::{Launch, Machine, Machines, Salvaged, Then};

#[derive(Clone, Default)]
pub struct World(Arc<Mutex<Facts>>);

#[derive(Default)]
pub struct Facts {
    pub records: HashMap<SandboxId, Record>,
    pub completed: HashSet<OperationId>,
    /// The work that each checkpoint holds.
    pub checkpoints: BTreeMap<CheckpointId, u64>,
    pub vms: BTreeMap<VmId, Vm>,
    pub failure_percent: u64,
    pub seed: u64,
    pub commits: u64,
    ids: u64,
    holds: Vec<(CheckpointId, Weak<()>)>,
}

pub struct Vm {
    pub work: u64,
    pub stopped: bool,
    pub dead: CancellationToken,
}

impl Facts {
    fn random(&mut self, below: u64) -> u64 {
        self.seed = self.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.seed >> 33) % below
    }

    fn id<Id: From<String>>(&mut self, kind: &str) -> Id {
        self.ids += 1;
        format!("{kind}{}", self.ids).into()
    }

    pub(super) fn save(&mut self, work: u64) -> Captured {
        let id = self.id("cp");
        self.save_as(id, work)
    }

    fn save_as(&mut self, id: CheckpointId, work: u64) -> Captured {
        self.checkpoints.insert(id.clone(), work);
        self.hold(id)
    }

    pub(super) fn hold(&mut self, id: CheckpointId) -> Captured {
        let (size, series, hold) = (Size::default(), Some(String::new()), Arc::new(()));
        self.holds.push((id.clone(), Arc::downgrade(&hold)));
        Captured { id, size, series, stored_bytes: 0, holder: None, hold: Some(Box::new(hold)) }
    }

    pub(super) fn is_held(&self, id: &CheckpointId) -> bool {
        self.holds.iter().any(|(held, hold)| held == id && hold.strong_count() > 0)
    }

    fn living(&mut self, vm: &VmId) -> Result<&mut Vm> {
        self.vms
            .get_mut(vm)
            .filter(|vm| !vm.dead.is_cancelled())
            .ok_or_else(|| Code::VmFailed.because("dead"))
    }
}

impl World {
    pub fn facts(&self) -> MutexGuard<'_, Facts> {
        self.0.lock()
    }

    /// Yields before and after the effect, so that other tasks may run or the server may die there.
    async fn act<T>(&self, effect: impl FnOnce(&mut Facts) -> T) -> T {
        self.dawdle().await;
        let outcome = effect(&mut self.facts());
        self.dawdle().await;
        outcome
    }

    async fn attempt<T>(&self, effect: impl FnOnce(&mut Facts) -> Result<T>) -> Result<T> {
        let failing = |facts: &mut Facts| facts.random(100) < facts.failure_percent;
        self.act(|facts| {
            if failing(facts) { Err(Code::HostDiskFull.because("injected")) } else { effect(facts) }
        })
        .await
    }

    async fn dawdle(&self) {
        let turns = self.facts().random(3);
        for _ in 0..turns {
            tokio::task::yield_now().await;
        }
    }

    fn machine(&self, id: VmId) -> Box<dyn Machine> {
        let dead = self.facts().vms[&id].dead.clone();
        Box::new(FakeMachine { world: self.clone(), id, dead, agent: absent_agent() })
    }
}

#[async_trait]
impl RecordStore for World {
    async fn read(&self, sandbox: &SandboxId) -> Result<Record> {
        self.attempt(|facts| {
            facts.records.get(sandbox).cloned().ok_or_else(|| Code::SandboxNotFound.because("gone"))
        })
        .await
    }

    async fn recent_steps(&self, _: &SandboxId) -> Result<RecentSteps> {
        Ok(RecentSteps::default())
    }

    async fn save_steps(&self, _: &SandboxId, _: Vec<StepRecord>) -> Result<()> {
        Ok(())
    }

    async fn names(&self, _: &SandboxId) -> Result<NameMap> {
        self.attempt(|_| Ok(NameMap::default())).await
    }

    async fn save_names(&self, _: &SandboxId, _: NameMap) -> Result<()> {
        Ok(())
    }

    async fn save_decisions(&self, _: &SandboxId, _: u64, _: Vec<Decision>) -> Result<u64> {
        Ok(0)
    }

    async fn open_approval(&self, _: &SandboxId, _: NewApproval) -> Result<()> {
        Ok(())
    }

    async fn close_approval(&self, _: &SandboxId, _: &str) -> Result<()> {
        Ok(())
    }

    async fn secret(&self, _: &Owner, _: &str) -> Result<Option<PlainSecret>> {
        Ok(None)
    }

    async fn write(&self, update: StateUpdate) -> Result<()> {
        self.write_all(vec![update]).await
    }

    async fn write_all(&self, updates: Vec<StateUpdate>) -> Result<()> {
        self.attempt(|facts| {
            facts.commits += 1;
            for update in updates {
                let record =
                    facts.records.get_mut(&update.sandbox).expect("a deleted sandbox was written");
                assert!(update.state.generation >= record.state.generation);
                assert!(facts.checkpoints.contains_key(&update.state.checkpoint));
                assert!(update.revision > record.revision);
                (record.state, record.revision) = (update.state, update.revision);
                facts.completed.extend(update.completes);
            }
            Ok(())
        })
        .await
    }

    async fn remove(
        &self,
        sandbox: &SandboxId,
        _: Purge,
        completes: Option<&OperationId>,
        _: &warren_model::Actor,
    ) -> Result<()> {
        self.attempt(|facts| {
            facts.records.remove(sandbox);
            facts.completed.extend(completes.cloned());
            Ok(())
        })
        .await
    }

    async fn admit_checkpoint(&self, _: &SandboxId) -> Result<()> {
        self.attempt(|_| Ok(())).await
    }

    async fn report_disk(&self, _: &SandboxId, _: &VmId, _: DiskUse) -> Result<u64> {
        Ok(0)
    }

    async fn add_usage(&self, _: &SandboxId, _: Used) -> Result<()> {
        self.attempt(|_| Ok(())).await
    }
}

#[async_trait]
impl Machines for World {
    async fn launch(&self, launch: Launch<'_>) -> Result<Box<dyn Machine>> {
        let launching = self.attempt(|facts| {
            let (id, work) = (facts.id::<VmId>("vm"), facts.checkpoints[launch.checkpoint]);
            facts
                .vms
                .insert(id.clone(), Vm { work, stopped: false, dead: CancellationToken::new() });
            Ok(id)
        });
        Ok(self.machine(launching.await?))
    }

    async fn adopt(&self, vm: &VmId, _: &ProjectId) -> Result<Option<Box<dyn Machine>>> {
        Ok(self
            .attempt(|facts| Ok(facts.living(vm).is_ok()))
            .await?
            .then(|| self.machine(vm.clone())))
    }

    async fn salvage(
        &self,
        id: &CheckpointId,
        vm: &VmId,
        base: &CheckpointId,
        _: Size,
    ) -> Result<Option<Salvaged>> {
        self.attempt(|facts| {
            assert!(facts.living(vm).is_err(), "a living VM's disk was salvaged");
            let work = facts.vms.get(vm).expect("a crashed disk was discarded unsaved").work;
            let has_changed = Some(&work) != facts.checkpoints.get(base);
            Ok(Some(Salvaged { disk: facts.save_as(id.clone(), work), has_changed }))
        })
        .await
    }

    async fn find(&self, checkpoint: &CheckpointId) -> Result<Option<Captured>> {
        self.attempt(|facts| {
            Ok(facts.checkpoints.contains_key(checkpoint).then(|| facts.hold(checkpoint.clone())))
        })
        .await
    }

    async fn copy(&self, checkpoint: &CheckpointId, _: Contents) -> Result<Captured> {
        self.attempt(|facts| Ok(facts.save(facts.checkpoints[checkpoint]))).await
    }

    async fn created_at(&self, _: &CheckpointId) -> Option<Timestamp> {
        None
    }

    async fn discard(&self, vm: &VmId) {
        self.act(|facts| facts.vms.remove(vm).map(|vm| vm.dead.cancel())).await;
    }

    async fn expect_rollback(&self, _: &ProjectId, _: &SandboxId, _: &CheckpointId) {}

    async fn expect_no_rollback(&self, _: &SandboxId) {}

    async fn discard_all_but(&self, wanted: &HashSet<VmId>) {
        self.facts().vms.retain(|id, _| wanted.contains(id));
    }
}

struct FakeMachine {
    world: World,
    id: VmId,
    dead: CancellationToken,
    agent: Agent,
}

#[async_trait]
impl Machine for FakeMachine {
    fn id(&self) -> &VmId {
        &self.id
    }

    fn size(&self) -> Size {
        Size::default()
    }

    fn agent(&self) -> &Agent {
        &self.agent
    }

    fn has_just_booted(&self) -> bool {
        false
    }

    async fn status(&self) -> Result<Status> {
        self.world.attempt(|facts| facts.living(&self.id).map(|_| Status::default())).await
    }

    async fn promise_capture(&mut self, _: Contents) -> Result<Captured> {
        self.world.attempt(|facts| Ok(facts.hold(CheckpointId::generate()))).await
    }

    async fn capture_as(
        &mut self,
        id: &CheckpointId,
        _: Contents,
        then: Then,
        stopped: &(dyn Fn() + Sync),
    ) -> Result<Captured> {
        self.world.act(|facts| facts.living(&self.id).map(|vm| vm.stopped = true)).await?;
        stopped();
        let saving = self.world.attempt(|facts| {
            facts.living(&self.id).map(|vm| vm.work).map(|work| facts.save_as(id.clone(), work))
        });
        let captured = saving.await;
        if captured.is_err() || then != Then::End {
            let _ = self.proceed().await;
        }
        captured
    }

    async fn halt(&self) -> Result<()> {
        self.world.attempt(|facts| facts.living(&self.id).map(|vm| vm.stopped = true)).await
    }

    async fn proceed(&self) -> Result<()> {
        self.world.act(|facts| facts.living(&self.id).map(|vm| vm.stopped = false)).await
    }

    async fn go_online(&mut self, _: &Network, _: &[warren_node_api::MountedVolume]) -> Result<()> {
        Ok(())
    }

    fn go_offline(&mut self) {}

    async fn exited(&self) -> String {
        self.dead.cancelled().await;
        "killed".into()
    }

    async fn kill(&self) {
        self.world.act(|_| self.dead.cancel()).await;
    }
}

pub(super) fn absent_agent() -> Agent {
    Agent::new(Arc::new(NoConnector))
}

struct NoConnector;

#[async_trait]
impl AgentConnector for NoConnector {
    async fn connect(&self, _: ConnectionPurpose) -> std::io::Result<Box<dyn Stream>> {
        Err(std::io::ErrorKind::ConnectionRefused.into())
    }

    fn counters(&self) -> Counters {
        Counters::default()
    }
}
