//! The VMs in which templates are built and booted. They belong to no sandbox.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::{mpsc, oneshot};
use warren_gateway::Network;
use warren_model::{CheckpointId, Code, Decision, Error, Interruption, ProjectId, Result, Size};
use warren_node_api::{
    BuildVm, Captured, CommandDefaults, Contents, DiskUse, Guest, GuestEndpoint, Tenant,
    bytes_per_s,
};

use super::machine::{COMMON_PROGRAMS, RealMachine};
use super::{Host, launch};
use crate::admission::disk_guard::{DiskLimits, Guard, Overflow, Quota};
use crate::machines::{Launch, Machine, Role, Then};

/// How long memory may be exhausted before a build VM is ended. Sandboxes get paused meanwhile.
const EXHAUSTION_LIMIT: Duration = Duration::from_secs(60);

type CaptureRequest = (Contents, oneshot::Sender<Result<Captured>>);

pub(crate) struct RealBuildVm {
    guest: Guest,
    network: Option<Network>,
    capture_requests: mpsc::Sender<CaptureRequest>,
}

#[async_trait]
impl BuildVm for RealBuildVm {
    fn guest(&self) -> &Guest {
        &self.guest
    }

    async fn capture(&self, contents: Contents) -> Result<Captured> {
        let (reply, captured) = oneshot::channel();
        self.capture_requests.send((contents, reply)).await.map_err(lost)?;
        captured.await.map_err(lost)?
    }

    async fn refusals(&self) -> Result<Vec<Decision>> {
        let Some(network) = &self.network else { return Ok(Vec::new()) };
        network.flush().await;
        let decisions = network.log().page(0, usize::MAX).decisions.into_iter();
        Ok(decisions.filter(|decision| !decision.allowed).collect())
    }
}

/// The project's storage quota in MiB. Its existing usage is counted when the step is stored.
struct StepQuota(u32);

#[async_trait]
impl Quota for StepQuota {
    async fn report(&self, used: DiskUse) -> Result<u64> {
        Ok(used.written_bytes.saturating_sub(u64::from(self.0) << 20))
    }
}

fn lost<Cause>(_: Cause) -> Error {
    Code::VmFailed.because("the template's VM was lost")
}

impl Host {
    /// Boots a checkpoint's disk.
    pub(crate) async fn build_vm(
        self: &Arc<Self>,
        tenant: Tenant,
        disk: &CheckpointId,
        size: Size,
        network: Option<Network>,
    ) -> Result<RealBuildVm> {
        let (reply, build_vm) = oneshot::channel();
        self.background.spawn(self.clone().keep_build_vm(
            tenant,
            disk.clone(),
            size,
            network,
            reply,
        ));
        build_vm.await.map_err(lost)?
    }

    /// Owns the VM. It runs in its own task, so that a cancelled caller leaves no VM behind.
    async fn keep_build_vm(
        self: Arc<Self>,
        Tenant { project, ceilings }: Tenant,
        disk: CheckpointId,
        size: Size,
        network: Option<Network>,
        mut reply: oneshot::Sender<Result<RealBuildVm>>,
    ) {
        let launching = self.launch_online(&project, &disk, size, network.as_ref(), reply.closed());
        let mut machine = match launching.await {
            Ok(machine) => machine,
            Err(error) => return drop(reply.send(Err(error))),
        };
        let (agent, defaults) = (machine.agent().fresh(), CommandDefaults::default());
        let endpoint = GuestEndpoint::new(agent.clone(), 0, machine.size(), defaults);
        let (capture_requests, mut queue) = mpsc::channel(1);
        let _ = reply.send(Ok(RealBuildVm {
            guest: Guest::ungated(endpoint, ()),
            network,
            capture_requests,
        }));
        let bytes_per_s = bytes_per_s(0, ceilings.disk_mib_per_s);
        let limits = DiskLimits { bytes_per_s, has_quota: ceilings.storage_mib.is_some() };
        let mut guard = Guard::new(
            machine.disk.clone(),
            limits,
            StepQuota(ceilings.storage_mib.unwrap_or_default()),
        );
        // A build VM cannot be paused as a sandbox would be, so it is ended.
        let end_for = |why: &str| {
            agent.interrupt_with(
                Code::BuildFailed.because(format!("the template's VM was ended, since {why}")),
            );
            None
        };
        let last = loop {
            let request = tokio::select! {
                request = queue.recv() => request,
                _ = machine.exited() => None,
                Ok(()) = guard.overflow.changed() => match *guard.overflow.borrow() {
                    Some(Overflow::Quota) => end_for("it wrote more than the project's storage quota"),
                    _ => end_for("the host's disk is nearly full"),
                },
                () = self.memory.exhausted_for(EXHAUSTION_LIMIT) => end_for("the host is out of memory"),
                () = self.closing.cancelled() => None,
            };
            match request {
                Some((Contents::DiskOnly, reply)) => {
                    let _ =
                        reply.send(machine.capture(Contents::DiskOnly, Then::RunAndLaunch).await);
                }
                Some((contents, reply)) => {
                    let captured = async {
                        machine.warm(COMMON_PROGRAMS).await?;
                        machine.capture(contents, Then::End).await
                    };
                    break Some((reply, captured.await));
                }
                None => break None,
            }
        };
        agent.interrupt(Interruption::Lost);
        machine.end().await;
        if let Some((reply, captured)) = last {
            let _ = reply.send(captured);
        }
    }

    async fn launch_online(
        self: &Arc<Self>,
        project: &ProjectId,
        checkpoint: &CheckpointId,
        size: Size,
        network: Option<&Network>,
        unwanted: impl Future<Output = ()>,
    ) -> Result<RealMachine> {
        let launch = Launch {
            project,
            checkpoint,
            contents: Contents::DiskOnly,
            size,
            role: Role::Template,
        };
        let mut machine = launch::launch_unless(self, launch, unwanted).await?;
        if let Some(network) = network
            && let Err(error) = machine.go_online(network, &[]).await
        {
            machine.end().await;
            return Err(error);
        }
        Ok(machine)
    }
}
