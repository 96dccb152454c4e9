//! The measurements. Each group alternates samples of Warren and of its baseline, and most begin
//! with a warm-up round that is not counted.

mod checkpoint;
mod create;
mod exec;
mod file_size;
mod fork;
mod https;
mod memory;
mod neighbours;
mod relay;
mod resume;
mod rollback;
mod soak;
mod steps;
mod stored;
mod volume;

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use clap::ValueEnum;
use warren_model::{NodeInfo, Vmm};

use crate::counts::Counts;
use crate::report::{Launches, Row, millis};
use crate::server::{Server, Standbys};

/// In the order in which they run. `Stored` leaves its sandboxes behind, so it is last.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Group {
    /// Create from a standby, against runc and runsc
    Create,
    /// Checkpoint and roll back, against runc and runsc
    Rollback,
    /// A command through the API, against the same call straight to the agent
    Exec,
    /// Steps of which a quarter write, with undo on against off
    Steps,
    /// Create with no standby, against the floor
    CreateMiss,
    /// Resume with a 64 MiB heap, against the floor
    Resume,
    /// Resume with a 1 GiB heap, against 64 MiB
    ResumeLarge,
    /// What a checkpoint stores for a file, against the file
    FileSize,
    /// The guest's stall in a checkpoint, against Firecracker's bare diff snapshot
    Stall,
    /// A late checkpoint against an early one, on Firecracker
    Generations,
    /// A checkpoint of a 4 GiB guest against one of 512 MiB, on Firecracker
    Size,
    /// Fork, against as many floors
    Fork,
    /// Host memory for forks that each read a shared heap, against the heap, on Firecracker
    ForkMemory,
    /// Host memory for each idle sandbox, against the floor's
    Memory,
    /// The gateway's throughput, against socat's
    Relay,
    /// An HTTPS request that the gateway checks and adds a header to, against a direct one
    Https,
    /// A guest's reading of a volume, against its reading through the gateway
    Volume,
    /// Create, exec and checkpoint beside a project that misbehaves, against a quiet host
    Neighbours,
    /// Many sandboxes at once, then many short-lived ones: errors and growth
    Soak,
    /// List and create among many paused sandboxes, against 100
    Stored,
}

impl Group {
    pub(crate) fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    fn standbys(self) -> Standbys {
        match self {
            Self::Create
            | Self::Rollback
            | Self::Exec
            | Self::Neighbours
            | Self::Soak
            | Self::Stored => Standbys::On,
            _ => Standbys::Off,
        }
    }
}

pub(crate) struct Run<'a> {
    pub server: Server,
    scratch: &'a Path,
    counts: Counts,
}

impl<'a> Run<'a> {
    pub(crate) fn new(server: Server, scratch: &'a Path, counts: Counts) -> Self {
        Self { server, scratch, counts }
    }

    pub(crate) async fn measure(&mut self, group: Group) -> Result<Vec<Row>> {
        self.server.start(group.standbys()).await?;
        self.server.api.delete_all().await?;
        self.server.settle().await?;
        let on_qemu = self.server.api.node().await?.vmm == Vmm::Qemu;
        match group {
            Group::Stall | Group::Generations | Group::Size | Group::ForkMemory if on_qemu => {
                Ok(vec![Row::skipped(&group.name(), "it needs Firecracker")])
            }
            Group::Create => create::from_standbys(self).await,
            Group::Rollback => rollback::measure(self).await,
            Group::Exec => exec::measure(self).await,
            Group::Steps => steps::measure(self).await,
            Group::CreateMiss => create::without_standbys(self).await,
            Group::Resume => resume::measure(self).await,
            Group::ResumeLarge => resume::large_heap(self).await,
            Group::FileSize => file_size::measure(self).await,
            Group::ForkMemory => memory::of_forks(self).await,
            Group::Stall => checkpoint::stall(self).await,
            Group::Generations => checkpoint::generations(self).await,
            Group::Size => checkpoint::size(self).await,
            Group::Fork => fork::measure(self).await,
            Group::Memory => memory::measure(self).await,
            Group::Relay => relay::measure(self.counts.samples).await,
            Group::Https => https::measure(self.counts.samples).await,
            Group::Volume => volume::measure(self).await,
            Group::Neighbours => neighbours::measure(self).await,
            Group::Soak => soak::measure(self).await,
            Group::Stored => stored::measure(self).await,
        }
    }
}

/// The milliseconds that `work` takes, and its result.
async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<(f64, T)> {
    let began = Instant::now();
    let result = work.await?;
    Ok((millis(began.elapsed()), result))
}

async fn launches_since(server: &Server, before: &NodeInfo) -> Result<Launches> {
    let now = server.api.node().await?;
    Ok(Launches {
        hits: now.standby_hits - before.standby_hits,
        misses: now.standby_misses - before.standby_misses,
    })
}
