//! Tests Firecracker with a trial guest. `/dev/kvm` may exist and still not run a stock kernel, or
//! lose a guest's state in a snapshot, so only a guest can tell.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use warren_model::{HOST_PROJECT, Size, random_bytes};
use warren_node_api::{
    Captured, CommandDefaults, Contents, Guest, GuestEndpoint, Progress, Target,
};

use super::config::OnFailure;
use super::machine::RealMachine;
use super::{Host, facts, launch};
use crate::machines::{Launch, Machine, Role, Then};

const SIZE: Size = Size { vcpus: 1, memory_mib: 256, disk_mib: 1024 };
/// On a tmpfs, so the file is in the guest's memory and not on its disk.
const FILE: &str = "/dev/shm/trial";
/// The first capture holds all of the guest's memory, and the second only what has changed.
const CAPTURES: usize = 2;
/// A guest on working KVM boots in about a second.
const HOPEFUL_LIMIT: Duration = Duration::from_secs(12);
const PATIENT_LIMIT: Duration = Duration::from_secs(180);

/// The last trial's result, valid until the host reboots or the VMM or the guest changes.
#[derive(Serialize, Deserialize)]
pub(super) struct Trial {
    boot_id: String,
    tried: String,
    pub failure: Option<String>,
}

impl Trial {
    fn path(guest_directory: &Path) -> PathBuf {
        guest_directory.join("trial.json")
    }

    pub(super) fn read(guest_directory: &Path) -> Option<Self> {
        let text = fs::read(Self::path(guest_directory)).ok()?;
        serde_json::from_slice(&text).ok().filter(|it: &Self| it.boot_id == facts::boot_id())
    }
}

pub(super) async fn try_out(
    host: &Arc<Host>,
    on_failure: OnFailure,
    progress: &Progress,
) -> Result<()> {
    let tried = format!("{} {}", host.vmm_version(), host.guest.fingerprint);
    let still_holds = |trial: &Trial| {
        trial.tried == tried && (trial.failure.is_none() || on_failure == OnFailure::Fallback)
    };
    let trial = match Trial::read(&host.guest_directory).filter(still_holds) {
        Some(trial) => trial,
        None => {
            progress("Trying Firecracker");
            let limit =
                if on_failure == OnFailure::Fallback { HOPEFUL_LIMIT } else { PATIENT_LIMIT };
            let mut made = Vec::new();
            let failure = run(host, limit, &mut made).await.err().map(|error| format!("{error:#}"));
            host.collect(made.drain(..).map(|checkpoint| checkpoint.id).collect()).await?;
            let trial = Trial { boot_id: facts::boot_id(), tried, failure };
            fs::write(Trial::path(&host.guest_directory), serde_json::to_vec(&trial)?)?;
            trial
        }
    };
    trial.failure.map_or(Ok(()), |failure| bail!(failure))
}

/// Each guest must find in its memory what the one before it left there.
async fn run(host: &Arc<Host>, limit: Duration, made: &mut Vec<Captured>) -> Result<()> {
    made.push(host.empty_disk().await?);
    let mut left = None;
    for round in 0..=CAPTURES {
        let step = if round == 0 { "boot" } else { "start from its checkpoint" };
        let (checkpoint, contents) = (made[round].id(), Contents::DiskAndMemory);
        let launch = Launch {
            project: HOST_PROJECT,
            checkpoint,
            contents,
            size: SIZE,
            role: Role::Inspection,
        };
        let launched = launch::launch_unless(host, launch, tokio::time::sleep(limit)).await;
        let mut machine = match launched {
            Err(error) if error.code == warren_model::Code::Cancelled => {
                bail!("a trial guest did not {step} in {} s", limit.as_secs())
            }
            launched => launched.with_context(|| format!("a trial guest did not {step}"))?,
        };
        let token = Bytes::from(hex::encode(random_bytes::<16>()));
        let visited = async {
            let swapping = tokio::time::timeout(limit, swap(&machine, left.take(), token.clone()));
            swapping.await.context("a trial guest gave no answer")??;
            if round < CAPTURES {
                let capturing = machine.capture(Contents::DiskAndMemory, Then::End);
                made.push(capturing.await.context("a trial guest could not be captured")?);
            }
            anyhow::Ok(())
        };
        let visited = visited.await;
        machine.end().await;
        visited?;
        left = Some(token);
    }
    Ok(())
}

async fn swap(machine: &RealMachine, expected: Option<Bytes>, token: Bytes) -> Result<()> {
    let endpoint =
        GuestEndpoint::new(machine.agent().fresh(), 0, machine.size(), CommandDefaults::default());
    let guest = Guest::ungated(endpoint, ());
    let file = || Target { path: FILE.into(), user: Some("0".into()) };
    if let Some(expected) = expected {
        let found: Vec<Bytes> = guest.read(file(), 0, Some(1024)).await?.1.try_collect().await?;
        ensure!(found.concat() == expected, "a trial guest's memory changed in its checkpoint");
    }
    guest.write(file(), None, stream::iter([Ok(token)])).await?;
    Ok(())
}
