//! Launch: from a checkpoint to a VM whose agent has answered. Every VM starts here, also those
//! that are started ahead of need and wait as standbys.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use warren_model::{Code, Result, Size, VmId, Vmm, random_bytes};
use warren_node_api::Contents;
use warren_protocol::{AGENT_PORT, Purpose, Request, Wake};
use warren_store::{Checkpoint, Disk};
use warren_vmm::{Plan, Start, Vm};

use super::Host;
use super::machine::{RealMachine, VmMetadata, unix_nanos};
use super::uplink::{self, Uplink};
use crate::errors::{Explain, blocking};
use crate::machines::{Launch, Machine, Role};

/// Long enough for a busy host that emulates, or a journal that needs replaying.
const BOOT_LIMIT: Duration = Duration::from_secs(300);
const BOOT_POLL: Duration = Duration::from_millis(50);
const WAKE_LIMIT: Duration = Duration::from_secs(120);
/// A guest that takes longer than this to wake loses its permit to the project's next launch.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn launch_afresh(host: &Arc<Host>, launch: Launch<'_>) -> Result<RealMachine> {
    launch_unless(host, launch, pending()).await
}

/// Gives up once `unwanted` resolves, and leaves nothing behind. A download is finished first.
pub(super) async fn launch_unless(
    host: &Arc<Host>,
    launch: Launch<'_>,
    unwanted: impl Future<Output = ()>,
) -> Result<RealMachine> {
    let mut unwanted = pin!(unwanted);
    // Before the permit, since a download may take long.
    let checkpoint = host.obtain(launch.checkpoint).await?;
    let waiting = async {
        host.thawed().await;
        let own_permit = host.admission.launches.own.take(launch.project).await;
        make_room(host, &checkpoint, launch).await?;
        Ok((own_permit, host.admission.launches.shared.take(launch.project).await))
    };
    let (own_permit, shared_permit) = unless(&mut unwanted, waiting).await?;
    let id = VmId::generate();
    let started = start(host, &id, checkpoint, launch).await;
    drop(shared_permit);
    let mut machine = match started {
        Ok(machine) => machine,
        Err(error) => {
            host.discard(&id).await;
            return Err(error);
        }
    };
    let woken = async {
        if machine.memory_base.is_none() {
            machine.while_alive(wait_for_boot(&machine)).await?;
            if !matches!(launch.role, Role::Inspection) {
                let trust = Request::Trust { certificate: host.authority.clone() };
                machine.tell_within(WAKE_LIMIT, trust).await?;
            }
        }
        let purpose = match launch.role {
            Role::Sandbox(..) | Role::Template => Purpose::Run,
            Role::Standby(_) => Purpose::Standby,
            Role::Inspection => Purpose::Inspect,
        };
        wake(&mut machine, launch.role, purpose).await
    };
    if let (_, Err(error)) = own_permit.kept_for(PERMIT_TIMEOUT, unless(unwanted, woken)).await {
        machine.end().await;
        return Err(error);
    }
    Ok(machine)
}

async fn make_room(host: &Host, checkpoint: &Checkpoint, launch: Launch<'_>) -> Result<()> {
    // QEMU holds the whole image in memory, where Firecracker reads a file as the guest needs it.
    let is_loaded = host.vmm() == Vmm::Qemu && launch.contents == Contents::DiskAndMemory;
    let bytes = if is_loaded { checkpoint.memory_bytes() } else { 0 };
    match launch.role {
        Role::Standby(_) if !host.memory.has_to_spare(bytes) => Err(host.memory.refusal()),
        _ => host.memory.make_room(bytes).await,
    }
}

async fn unless<T>(unwanted: impl Future, step: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        _ = unwanted => Err(Code::Cancelled.because("the VM is no longer wanted")),
        done = step => done,
    }
}

/// Returns with the VMM started, and the guest's workload still frozen.
async fn start(
    host: &Arc<Host>,
    id: &VmId,
    checkpoint: Checkpoint,
    launch: Launch<'_>,
) -> Result<RealMachine> {
    let held = checkpoint.clone();
    let (manifest, device_state) = blocking(move || held.read().explain()).await?;
    let saved = manifest.machine.filter(|_| launch.contents == Contents::DiskAndMemory);
    let (vmm, size, modules, start) = match &saved {
        Some(saved) => (
            host.vmms.reader_of(saved).await?,
            manifest.size,
            host.obtain(&saved.modules).await?,
            Start::Load { checkpoint: checkpoint.clone(), device_state, balloon: saved.balloon },
        ),
        None => {
            let size =
                Size { disk_mib: launch.size.disk_mib.max(manifest.size.disk_mib), ..launch.size };
            let (kernel, initramfs) = (host.guest.kernel.clone(), host.guest.initramfs.clone());
            (
                host.vmms.current.clone(),
                size,
                host.modules.clone(),
                Start::Boot { kernel, initramfs },
            )
        }
    };

    let directory = host.vms.join(id.as_str());
    let (own_host, own_directory, base) = (host.clone(), directory.clone(), checkpoint.clone());
    let disk = blocking(move || {
        own_host.store.make_room(0).explain()?;
        std::fs::create_dir(&own_directory).explain()?;
        Disk::create(&own_directory, &base, u64::from(size.disk_mib) << 20).explain()
    })
    .await?;

    let mut identity = host.vmms.identity(&*vmm, modules.id());
    if let Some(saved) = &saved {
        identity.balloon = saved.balloon;
    }
    let plan = Plan { size, disk: directory.join(Disk::LIVE), modules, start };
    let vm = Vm::start(&*vmm, host.cgroups, &directory, plan).await.explain()?;
    let listeners = match launch.role {
        Role::Sandbox(..) | Role::Standby(_) => Some(uplink::listen(vm.network.namespace()).await?),
        Role::Template | Role::Inspection => None,
    };
    let metadata = VmMetadata {
        sandbox: None,
        standby: false,
        pid: vm.process.pid(),
        uid: vm.uid,
        size,
        identity,
        disk_base: checkpoint.id().into(),
        memory_base: saved.is_some().then(|| checkpoint.id().into()),
        shadow_in_doubt: false,
        memory_in_doubt: false,
    };
    let mut machine = RealMachine::new(host, launch.project, id, vm, disk, metadata);
    machine.of_template = manifest.template;
    machine.uplink = Uplink::new(listeners, manifest.names)?;
    Ok(machine)
}

/// Polls the agent's port, which opens last in a boot. Until the guest has a network, connections
/// get no answer at all, so each attempt has a timeout.
async fn wait_for_boot(machine: &RealMachine) -> Result<()> {
    let listening = async {
        loop {
            let next_try = tokio::time::Instant::now() + BOOT_POLL;
            let connecting =
                tokio::time::timeout(20 * BOOT_POLL, machine.vm.network.connect(AGENT_PORT));
            if matches!(connecting.await, Ok(Ok(_))) {
                return;
            }
            tokio::time::sleep_until(next_try).await;
        }
    };
    let late = |_| {
        Code::VmFailed.because(format!(
            "the guest did not boot in {} s{}",
            BOOT_LIMIT.as_secs(),
            machine.vm.last_words()
        ))
    };
    tokio::time::timeout(BOOT_LIMIT, listening).await.map_err(late)
}

pub(super) async fn wake(
    machine: &mut RealMachine,
    role: Role<'_>,
    purpose: Purpose,
) -> Result<()> {
    let mut sandbox = None;
    if let Role::Sandbox(id, network) = role {
        // Before the workload thaws, so that its first packet is served.
        machine.go_online(network).await?;
        sandbox = Some(id);
    }
    (machine.metadata.sandbox, machine.metadata.standby) =
        (sandbox.cloned(), matches!(role, Role::Standby(_)));
    let hostname = match role {
        Role::Sandbox(name, _) | Role::Standby(name) => name,
        Role::Template | Role::Inspection => "warren",
    };
    // The machine id comes from the id's random tail, so it survives pauses and rollbacks.
    let tail = &hostname.as_bytes()[hostname.len().saturating_sub(16)..];
    let wake = Wake {
        unix_nanos: unix_nanos(),
        entropy: random_bytes(),
        hostname: hostname.into(),
        machine_id: format!("{:0>32}", hex::encode(tail)),
        purpose,
    };
    machine.save_metadata().await?;
    machine.tell_within(WAKE_LIMIT, Request::Wake(wake)).await
}
