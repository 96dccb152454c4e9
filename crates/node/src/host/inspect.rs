//! Reads a checkpoint's files through a throwaway VM, since the host never mounts a guest's disk.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};
use warren_admission::Permit;
use warren_model::{CheckpointId, Code, ProjectId, Result, Size};
use warren_node_api::{Agent, CommandDefaults, Contents, Guest, GuestEndpoint};

use super::Host;
use super::launch::launch_afresh;
use super::machine::RealMachine;
use crate::machines::{Launch, Machine, Role};

const QUEUE_LIMIT: Duration = Duration::from_secs(60);
const STALL_LIMIT: Duration = Duration::from_secs(15 * 60);
/// Replaces `STALL_LIMIT` while another of the project's requests waits for a permit.
const CONTENDED_STALL_LIMIT: Duration = Duration::from_secs(30);
const STALL_POLL: Duration = Duration::from_secs(1);
const PROGRESS_BYTES: u64 = 4096;
/// For a checkpoint whose disk must be booted. The disk's own size applies.
const BOOT_SIZE: Size = Size { vcpus: 1, memory_mib: 256, disk_mib: 0 };

impl Host {
    /// Launches a VM for each checkpoint, with no network and its workload frozen. Each VM ends
    /// when its guest and that guest's streams are dropped.
    pub(crate) async fn inspect(
        self: &Arc<Self>,
        project: &ProjectId,
        checkpoints: &[CheckpointId],
        defaults: &CommandDefaults,
    ) -> Result<Vec<Guest>> {
        // Take the permits together, or two callers could each hold one and deadlock.
        let admission = self.admission.inspections.take_many(project, checkpoints.len() as u64);
        let waiting = tokio::time::timeout(QUEUE_LIMIT, admission);
        let busy = || {
            Code::TooManyRequests
                .because("the project is reading too many old checkpoints at once; try again")
        };
        let permit = Arc::new(waiting.await.ok().ok_or_else(busy)?);

        let launched = checkpoints.iter().map(|checkpoint| {
            let (reply, guest) = oneshot::channel();
            self.background.spawn(self.clone().serve_files(
                project.clone(),
                checkpoint.clone(),
                defaults.clone(),
                reply,
                permit.clone(),
            ));
            guest
        });
        let mut guests = Vec::new();
        for guest in launched.collect::<Vec<_>>() {
            guests.push(guest.await.map_err(|error| Code::Internal.because(error))??);
        }
        Ok(guests)
    }

    /// Owns the VM. It runs in its own task, so that a caller who hangs up leaves no VM behind.
    async fn serve_files(
        self: Arc<Self>,
        project: ProjectId,
        checkpoint: CheckpointId,
        defaults: CommandDefaults,
        reply: oneshot::Sender<Result<Guest>>,
        _permit: Arc<Permit>,
    ) {
        let machine = match self.launch_for_files(&project, &checkpoint).await {
            Ok(machine) => machine,
            Err(error) => return drop(reply.send(Err(error))),
        };
        let agent = machine.agent().fresh();
        let finished = self.closing.child_token();
        let endpoint = GuestEndpoint::new(agent.clone(), 0, machine.size(), defaults);
        let _ = reply.send(Ok(Guest::ungated(endpoint, finished.clone().drop_guard())));
        tokio::select! {
            () = finished.cancelled() => {}
            _ = machine.exited() => {}
            () = self.stall(&project, &agent) => {}
        }
        agent.interrupt(warren_model::Interruption::Lost);
        machine.end().await;
    }

    /// Resolves once the client has read nothing for too long.
    async fn stall(&self, project: &ProjectId, agent: &Agent) {
        let (mut sent, mut since) = (0, Instant::now());
        loop {
            sleep(STALL_POLL).await;
            let now = agent.counters().sent_bytes;
            // A connection that is only kept open sends a little too.
            if now > sent + PROGRESS_BYTES {
                (sent, since) = (now, Instant::now());
            }
            let is_wanted = self.admission.inspections.is_waited_for_by(project);
            if since.elapsed() > if is_wanted { CONTENDED_STALL_LIMIT } else { STALL_LIMIT } {
                return;
            }
        }
    }

    /// Falls back to booting the disk, so that files stay readable if the memory does not load.
    async fn launch_for_files(
        self: &Arc<Self>,
        project: &ProjectId,
        checkpoint: &CheckpointId,
    ) -> Result<RealMachine> {
        let launch = Launch {
            project,
            checkpoint,
            contents: Contents::DiskAndMemory,
            size: BOOT_SIZE,
            role: Role::Inspection,
        };
        match launch_afresh(self, launch).await {
            Err(error) if error.code != Code::NoCapacity => {
                launch_afresh(self, Launch { contents: Contents::DiskOnly, ..launch }).await
            }
            launched => launched,
        }
    }
}
