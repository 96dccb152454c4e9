//! A real VM, and its notes (`vm.json`), which let a later server adopt it.

use std::io;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use warren_model::{CheckpointId, Code, ProjectId, Result, SandboxId, Size, VmId};
use warren_node_api::{Agent, AgentConnector, ConnectionPurpose, Counters, OpenConnection, Stream};
use warren_protocol::{AGENT_PORT, Request};
use warren_store::{Checkpoint, Disk, Room};
use warren_vmm::{Controls, Network, Process, ProcessId, Vm};

use super::Host;
use super::uplink::Uplink;
use crate::admission::live_disk::{CaptureStage, LiveDisk};
use crate::admission::memory::SAMPLE_INTERVAL;
use crate::admission::shares::Share;
use crate::errors::{Explain, blocking};

const NOTES: &str = "vm.json";
const WARM_LIMIT: Duration = Duration::from_secs(120);
/// Shorter than the time after which the agent gives up holding its workload unnoticed.
const HELD_WARM_LIMIT: Duration = Duration::from_secs(25);
/// Programs to warm, since most commands start with one. An image need not have them all.
pub(super) const COMMON_PROGRAMS: &[&[&str]] =
    &[&["python3", "-c", "pass"], &["bash", "-lc", "true"], &["true"]];
const EXHAUSTED_GROWTH_BYTES: u64 = 32 << 20;
const THAW_LIMIT: Duration = Duration::from_secs(20);

/// The contents of `vm.json`. It is never synced: after a power cut there is no VM to adopt.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct VmMetadata {
    /// These three fields are for operators and tools. Adoption finds the VMM by its cgroup.
    pub sandbox: Option<SandboxId>,
    pub standby: bool,
    pub pid: i32,
    pub uid: u32,
    pub size: Size,
    pub identity: warren_store::SnapshotOrigin,
    /// The pager that serves the guest's memory, if one does.
    #[serde(default)]
    pub pager: Option<ProcessId>,
    /// The checkpoints against which changes are being tracked.
    pub disk_base: CheckpointId,
    pub memory_base: Option<CheckpointId>,
    /// Each flag is set while a capture may have reset change tracking without updating the base.
    /// The next capture then compares contents instead.
    pub shadow_in_doubt: bool,
    pub memory_in_doubt: bool,
    /// As in the manifest.
    #[serde(default)]
    pub had_volumes: bool,
}

pub(super) struct RealMachine {
    pub host: Arc<Host>,
    pub vm: Vm,
    pub disk: Arc<LiveDisk>,
    pub share: Arc<Share>,
    pub metadata: VmMetadata,
    /// Holds on the bases that `metadata` names. `None` if the store lacks that checkpoint.
    pub disk_base: Option<Checkpoint>,
    pub memory_base: Option<Checkpoint>,
    /// Whether the VM was launched from a template's booted checkpoint.
    pub of_template: bool,
    pub of_import: bool,
    /// The VM dies with it.
    pub pager: Option<Process>,
    /// The pages that the guest touched between its launch and its first capture.
    pub working_set: Option<Vec<(u32, u32)>>,
    /// The room that was promised to the next capture.
    pub room: Weak<Mutex<Option<Room>>>,
    pub uplink: Uplink,
    /// Outlasts the uplink, so that a VM that a rollback has left can still flush.
    pub volumes: Option<warren_volume::Serving>,
    pub id: VmId,
    pub agent: Agent,
}

impl RealMachine {
    pub(super) fn new(
        host: &Arc<Host>,
        project: &ProjectId,
        id: &VmId,
        vm: Vm,
        disk: Disk,
        metadata: VmMetadata,
    ) -> Self {
        let agent =
            Agent::new(Arc::new(Tap { network: vm.network.clone(), controls: vm.controls() }));
        let (monitor, is_full) = (vm.monitor.another(), host.is_full.subscribe());
        let disk = LiveDisk::new(disk, host.has_reflinks(), agent.clone(), monitor, is_full);
        Self {
            host: host.clone(),
            of_template: false,
            of_import: false,
            pager: None,
            working_set: None,
            room: Weak::new(),
            uplink: Uplink::default(),
            volumes: None,
            id: id.clone(),
            agent,
            share: host.shares.add(project, vm.controls()),
            disk_base: None,
            memory_base: None,
            disk: Arc::new(disk),
            vm,
            metadata,
        }
    }

    pub(super) fn rebase(&mut self, disk: Option<Checkpoint>, memory: Option<Checkpoint>) {
        self.disk.rebase(disk.clone());
        (self.disk_base, self.memory_base) = (disk, memory);
    }

    pub(super) fn adopt(host: &Arc<Host>, id: &VmId, project: &ProjectId) -> Result<Option<Self>> {
        let directory = host.vms.join(id.as_str());
        let Some(metadata) = read_notes(&directory).explain()? else { return Ok(None) };
        let vm =
            Vm::adopt(metadata.identity.vmm, host.cgroups, &directory, metadata.size, metadata.uid)
                .explain()?;
        let Some(vm) = vm else { return Ok(None) };
        let disk = Disk::open(&directory, u64::from(metadata.size.disk_mib) << 20).explain()?;
        let hold = |id: &CheckpointId| host.store.hold(id).ok();
        let bases = (hold(&metadata.disk_base), metadata.memory_base.as_ref().and_then(hold));
        let pager = metadata.pager.map(ProcessId::find).transpose().explain()?.flatten();
        let mut machine = Self::new(host, project, id, vm, disk, metadata);
        machine.rebase(bases.0, bases.1);
        machine.pager = pager;
        Ok(Some(machine))
    }

    pub(super) async fn save_metadata(&self) -> Result<()> {
        let path = self.host.vms.join(self.id.as_str()).join(NOTES);
        let partial = path.with_extension("partial");
        let text =
            serde_json::to_vec(&self.metadata).map_err(|error| Code::Internal.because(error))?;
        let write =
            move || std::fs::write(&partial, text).and_then(|()| std::fs::rename(partial, path));
        blocking(move || write().explain()).await
    }

    /// Faults in the pages that first commands need and, under emulation, translates their code.
    pub(super) async fn warm(&self, programs: &[&[&str]]) -> Result<()> {
        let rehearsing = async {
            for argv in programs {
                self.agent.rehearse(argv).await?;
            }
            // An older agent does not know the request.
            let _ = self.agent.activity(false).await;
            Ok(())
        };
        self.while_alive(answered_within(WARM_LIMIT, rehearsing)).await
    }

    /// As `warm`, for a guest whose state must stay as it is.
    pub(super) async fn warm_harmlessly(&self) -> Result<()> {
        let rehearsing = async {
            // An older agent cannot confine a program. Failing to start one warms its own path.
            if self.agent.rehearse_confined(&["true"]).await.is_err() {
                self.agent.rehearse(&["/dev/null/nothing"]).await?;
            }
            Ok(())
        };
        self.while_alive(answered_within(HELD_WARM_LIMIT, rehearsing)).await
    }

    /// Resolves if the guest keeps taking memory while the host's is exhausted.
    pub(super) async fn growth_while_exhausted(&self) {
        self.host.memory.exhausted_for(Duration::ZERO).await;
        let before =
            self.share.controls.private_bytes().map(|bytes| bytes + EXHAUSTED_GROWTH_BYTES);
        while self.share.controls.private_bytes() <= before {
            tokio::time::sleep(SAMPLE_INTERVAL).await;
        }
    }

    /// Like `Machine::proceed`, but the future does not borrow the machine. A connection that was
    /// opened ahead lets the workload go sooner.
    pub(super) fn proceeding(
        &self,
        open: Option<OpenConnection>,
    ) -> impl Future<Output = Result<()>> + use<> {
        let (monitor, agent) = (self.vm.monitor.another(), self.agent.clone());
        let (process, disk) = (self.vm.process.clone(), self.disk.clone());
        async move {
            disk.enter(CaptureStage::Running).await.and(monitor.run().await.explain())?;
            let thaw = || Request::Thaw { unix_nanos: unix_nanos() };
            let thawing = async {
                if let Some(open) = open
                    && open.tell(&thaw()).await.is_ok()
                {
                    return Ok(());
                }
                agent.tell(&thaw()).await
            };
            tokio::select! {
                thawed = answered_within(THAW_LIMIT, thawing) => thawed,
                () = process.exited() => Err(Code::VmFailed.because("its VMM exited")),
            }
        }
    }

    /// Gives up on a guest that does not answer, and at once on a VMM that has gone.
    pub(super) async fn tell_within(&self, limit: Duration, request: Request) -> Result<()> {
        self.while_alive(answered_within(limit, self.agent.tell(&request))).await
    }

    pub(super) async fn exit_reason(&self) -> String {
        let pager_exited = OptionFuture::from(self.pager.as_ref().map(Process::exited));
        tokio::select! {
            biased;
            Some(()) = pager_exited => {
                // The guest could run on until it touches a page that nobody can give it.
                self.vm.process.kill().await;
                "the pager that served its memory exited".into()
            }
            () = self.vm.process.exited() => format!("its VMM exited{}", self.vm.last_words()),
        }
    }

    /// Kills the VM, and removes its cgroup and directory.
    pub(super) async fn end(self) {
        self.vm.process.kill().await;
        self.host.discard(&self.id).await;
    }

    pub(super) async fn while_alive<T>(
        &self,
        exchange: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            outcome = exchange => outcome,
            why = self.exit_reason() => Err(Code::VmFailed.because(why)),
        }
    }
}

pub(super) async fn answered_within<T>(
    limit: Duration,
    exchange: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::time::timeout(limit, exchange).await.map_err(|_| {
        let seconds = limit.as_secs();
        Code::GuestUnresponsive
            .because(format!("the agent in the sandbox gave no answer in {seconds} s"))
    })?
}

/// `None` if the file is missing or corrupt, as after a power cut.
fn read_notes(directory: &Path) -> io::Result<Option<VmMetadata>> {
    match std::fs::read(directory.join(NOTES)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        text => Ok(serde_json::from_slice(&text?).ok()),
    }
}

pub(super) fn unix_nanos() -> u64 {
    jiff::Timestamp::now().as_nanosecond() as u64
}

struct Tap {
    network: Arc<Network>,
    controls: Controls,
}

#[async_trait]
impl AgentConnector for Tap {
    async fn connect(&self, _: ConnectionPurpose) -> io::Result<Box<dyn Stream>> {
        Ok(Box::new(self.network.connect(AGENT_PORT).await?))
    }

    fn counters(&self) -> Counters {
        let (sent_bytes, received_bytes) = self.network.traffic().unwrap_or_default();
        Counters { cpu: self.controls.cpu_time().unwrap_or_default(), sent_bytes, received_bytes }
    }
}
