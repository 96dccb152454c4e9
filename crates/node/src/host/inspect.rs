//! Old files are read through a throwaway VM, since the host never mounts a disk that a guest wrote.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, oneshot};
use warren_model::{Code, Result, Size};

use super::Host;
use crate::guest::Line;
use crate::machines::{Launch, Machine, Machines, Role};
use crate::{Contents, Defaults, Guest};

const QUEUE_LIMIT: Duration = Duration::from_secs(60);
/// For a checkpoint whose disk must be booted. The disk's own size applies.
const BOOT_SIZE: Size = Size { vcpus: 1, memory_mib: 256, disk_mib: 0 };

impl Host {
    /// A guest with each checkpoint's files, its workload frozen and no way out. Each VM ends when
    /// its guest and that guest's streams are dropped.
    pub(crate) async fn inspect(
        self: &Arc<Self>,
        checkpoints: &[String],
        defaults: &Defaults,
    ) -> Result<Vec<Guest>> {
        // Taken together, or two callers could each hold one and wait for the other's.
        let turns = self.inspections.clone().acquire_many_owned(checkpoints.len() as u32);
        let waiting = tokio::time::timeout(QUEUE_LIMIT, turns);
        let busy = || {
            Code::TooManyRequests
                .because("too many old checkpoints are being read at once; try again")
        };
        let turn = Arc::new(waiting.await.ok().and_then(Result::ok).ok_or_else(busy)?);

        let launched = checkpoints.iter().map(|checkpoint| {
            let (reply, guest) = oneshot::channel();
            self.background.spawn(self.clone().serve_files(
                checkpoint.into(),
                defaults.clone(),
                reply,
                turn.clone(),
            ));
            guest
        });
        let mut guests = Vec::new();
        for guest in launched.collect::<Vec<_>>() {
            guests.push(guest.await.map_err(|error| Code::Internal.because(error))??);
        }
        Ok(guests)
    }

    /// In a task of its own, so that a caller who hangs up leaves no VM behind.
    async fn serve_files(
        self: Arc<Self>,
        checkpoint: String,
        defaults: Defaults,
        reply: oneshot::Sender<Result<Guest>>,
        _turn: Arc<OwnedSemaphorePermit>,
    ) {
        let machine = match self.launch_for_files(&checkpoint).await {
            Ok(machine) => machine,
            Err(error) => return drop(reply.send(Err(error))),
        };
        let agent = machine.agent().fresh();
        let finished = self.closing.child_token();
        let line = Line::new(agent.clone(), 0, machine.size(), defaults);
        let _ = reply.send(Ok(Guest::throwaway(line, finished.clone().drop_guard())));
        finished.run_until_cancelled(machine.exited()).await;
        agent.interrupt(warren_model::Interruption::Lost);
        machine.kill().await;
        self.discard(machine.id()).await;
    }

    /// Files are never stranded by memory that cannot be loaded.
    async fn launch_for_files(self: &Arc<Self>, checkpoint: &str) -> Result<Box<dyn Machine>> {
        let launch = Launch {
            checkpoint,
            contents: Contents::DiskAndMemory,
            size: BOOT_SIZE,
            role: Role::Inspection,
        };
        match self.launch(launch).await {
            Err(error) if error.code != Code::NoCapacity => {
                self.launch(Launch { contents: Contents::DiskOnly, ..launch }).await
            }
            launched => launched,
        }
    }
}
