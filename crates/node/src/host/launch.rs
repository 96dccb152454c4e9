//! Launch: from a checkpoint to a VM whose agent has answered. Every VM starts here, also those
//! that are started ahead of need and wait as standbys.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use warren_gateway::Listeners;
use warren_model::{Code, Result, Size, VmId, Vmm, random_bytes};
use warren_node_api::{Contents, Record};
use warren_protocol::{
    AGENT_PORT, FIRST_VERSION_WITH_VOLUMES, Purpose, Request, VolumeMount, Wake,
};
use warren_store::{Checkpoint, Disk, Manifest};
use warren_vmm::{Jail, Memory, Plan, Process, Start, Vm};

use super::Host;
use super::machine::{RealMachine, VmMetadata, unix_nanos};
use super::spare_pool::Spare;
use super::spares;
use super::uplink::Uplink;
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

/// Gives up once `unwanted` resolves, and leaves nothing behind. A download is not cut short.
pub(super) async fn launch_unless(
    host: &Arc<Host>,
    launch: Launch<'_>,
    unwanted: impl Future<Output = ()>,
) -> Result<RealMachine> {
    let mut unwanted = pin!(unwanted);
    // Before the permit, since a download may take long.
    let origin = LaunchOrigin::read(host, launch).await?;
    let waiting = async {
        host.thawed().await;
        let own_permit = host.admission.launches.own.take(launch.project).await;
        make_room(host, &origin, launch).await?;
        Ok((own_permit, host.admission.launches.shared.take(launch.project).await))
    };
    let (own_permit, shared_permit) = unless(&mut unwanted, waiting).await?;
    let is_paged = origin.is_paged;
    let started = start(host, origin, launch).await;
    drop(shared_permit);
    let launched = async {
        let mut machine = started?;
        let waking = unless(unwanted, first_wake(host, &mut machine, launch));
        if let (_, Err(error)) = own_permit.kept_for(PERMIT_TIMEOUT, waking).await {
            machine.end().await;
            return Err(error);
        }
        Ok(machine)
    };
    let launched = launched.await;
    if matches!(launch.role, Role::Sandbox(..)) {
        host.refill_spares();
    }
    match launched {
        // The pager kills a VMM that reaches a damaged page.
        Err(error) if is_paged && matches!(error.code, Code::VmFailed | Code::GuestError) => {
            Err(host.damage_in(launch.checkpoint).await.unwrap_or(error))
        }
        launched => launched,
    }
}

/// The checkpoint that a launch starts from, and the VMM that will run it.
struct LaunchOrigin {
    checkpoint: Checkpoint,
    /// Its `machine` is `None` if the disk is to be booted.
    manifest: Manifest,
    device_state: Vec<u8>,
    vmm: Arc<dyn warren_vmm::Vmm>,
    modules: Checkpoint,
    is_paged: bool,
}

impl LaunchOrigin {
    async fn read(host: &Host, launch: Launch<'_>) -> Result<Self> {
        let mut checkpoint = host.obtain_to_read(launch.checkpoint).await?;
        host.note_use(launch.checkpoint);
        let (held, contents) = (checkpoint.clone(), launch.contents);
        let (manifest, device_state, is_indexed) = blocking(move || {
            let (mut manifest, device_state) = held.read().explain()?;
            manifest.machine.take_if(|_| contents == Contents::DiskOnly);
            // Damage that is known already is not left for the guest to find.
            if manifest.machine.is_some() && held.is_damaged() {
                held.verify_memory().explain()?;
            }
            Ok((manifest, device_state, held.is_indexed()))
        })
        .await?;
        let (vmm, modules) = match &manifest.machine {
            Some(saved) => (host.vmms.reader_of(saved).await?, host.obtain(&saved.modules).await?),
            None => (host.vmms.current.clone(), host.modules.clone()),
        };
        // A template's memory is unpacked whole, once. It is small, it is shared among projects,
        // and its sandboxes then need no pager.
        let can_page = manifest.machine.as_ref().map(|saved| vmm.can_page(saved.balloon));
        let is_paged = can_page == Some(true) && is_indexed && !manifest.template;
        if can_page.is_some() && !is_paged {
            checkpoint = host.obtain(launch.checkpoint).await?;
        }
        Ok(Self { checkpoint, manifest, device_state, vmm, modules, is_paged })
    }
}

async fn make_room(host: &Host, origin: &LaunchOrigin, launch: Launch<'_>) -> Result<()> {
    // QEMU holds a whole image in memory. Any other is in the page cache, which can be reclaimed.
    let is_held = host.vmm() == Vmm::Qemu && origin.manifest.machine.is_some() && !origin.is_paged;
    let bytes = if is_held { origin.checkpoint.memory_bytes() } else { 0 };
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

/// Returns with the VMM started, and the guest's workload still frozen. A failure leaves nothing
/// behind.
async fn start(host: &Arc<Host>, origin: LaunchOrigin, launch: Launch<'_>) -> Result<RealMachine> {
    let spare = match launch.role {
        Role::Sandbox(..) if Arc::ptr_eq(&origin.vmm, &host.vmms.current) => host.take_jail().await,
        Role::Sandbox(..) | Role::Standby(_) => host.make_jail(&*origin.vmm, true).await,
        Role::Template | Role::Inspection => host.make_jail(&*origin.vmm, false).await,
    };
    let Spare { id, jail, listeners } = spare?;
    match start_in(host, &id, jail.clone(), listeners, origin, launch).await {
        Err(error) => {
            host.end_spare(Spare { id, jail, listeners: None }).await;
            Err(error)
        }
        started => started,
    }
}

async fn start_in(
    host: &Arc<Host>,
    id: &VmId,
    jail: Jail,
    listeners: Option<Listeners>,
    origin: LaunchOrigin,
    launch: Launch<'_>,
) -> Result<RealMachine> {
    let LaunchOrigin { checkpoint, manifest, device_state, vmm, modules, is_paged } = origin;
    let size = match manifest.machine {
        Some(_) => manifest.size,
        None => Size { disk_mib: launch.size.disk_mib.max(manifest.size.disk_mib), ..launch.size },
    };
    let directory = host.vms.join(id.as_str());
    let (own_host, own_directory, base) = (host.clone(), directory.clone(), checkpoint.clone());
    let (paged, disk, manifest) = blocking(move || {
        // First, so that its working set is read while the rest is done.
        let paged = if is_paged { own_host.page(&base, &manifest)? } else { None };
        let _ = std::fs::remove_file(own_directory.join(spares::MARKER));
        let disk = Disk::create(&own_directory, &base, u64::from(size.disk_mib) << 20).explain()?;
        Ok((paged, disk, manifest))
    })
    .await?;

    let mut identity = host.vmms.identity(&*vmm, modules.id());
    let pager = paged.as_ref().map(|paged| paged.pager.process.clone());
    let start = match &manifest.machine {
        Some(saved) => {
            identity.balloon = saved.balloon;
            let memory = paged.map_or_else(|| Memory::Whole(checkpoint.clone()), Memory::Paged);
            Start::Load { memory, device_state, balloon: saved.balloon }
        }
        None => Start::Boot {
            kernel: host.guest.kernel.clone(),
            initramfs: host.guest.initramfs.clone(),
        },
    };
    let uplink = Uplink::new(listeners, manifest.names)?;
    let pager_id = pager.as_ref().map(Process::id).transpose().explain()?;
    let plan = Plan { size, disk: directory.join(Disk::LIVE), modules, start };
    let vm = Vm::start(&*vmm, jail, plan).await.explain()?;
    let memory_base = manifest.machine.is_some().then(|| checkpoint.clone());
    let metadata = VmMetadata {
        sandbox: None,
        standby: false,
        pid: vm.process.pid(),
        uid: vm.uid,
        size,
        identity,
        pager: pager_id,
        disk_base: checkpoint.id().into(),
        memory_base: memory_base.as_ref().map(|base| base.id().into()),
        shadow_in_doubt: false,
        memory_in_doubt: false,
        had_volumes: manifest.had_volumes && manifest.machine.is_some(),
    };
    let mut machine = RealMachine::new(host, launch.project, id, vm, disk, metadata);
    machine.rebase(Some(checkpoint), memory_base);
    (machine.pager, machine.uplink) = (pager, uplink);
    (machine.of_template, machine.of_import) = (manifest.template, manifest.imported);
    Ok(machine)
}

async fn first_wake(host: &Host, machine: &mut RealMachine, launch: Launch<'_>) -> Result<()> {
    if machine.memory_base.is_none() {
        machine.while_alive(wait_for_boot(machine)).await?;
        if !matches!(launch.role, Role::Inspection) {
            trust_gateway(host, machine).await?;
        }
    }
    let purpose = match launch.role {
        Role::Sandbox(..) | Role::Template => Purpose::Run,
        Role::Standby(_) => Purpose::Standby,
        Role::Inspection => Purpose::Inspect,
    };
    wake(machine, launch.role, purpose).await
}

async fn trust_gateway(host: &Host, machine: &RealMachine) -> Result<()> {
    let (certificate, known_host) = (host.authority.clone(), Some(host.known_host.clone()));
    machine.tell_within(WAKE_LIMIT, Request::Trust { certificate, known_host }).await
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
    let (mut sandbox, mut volumes) = (None, Vec::new());
    if let Role::Sandbox(id, network, record) = role {
        // Before the workload thaws, so that its first packet is served.
        machine.go_online(network, &record.volumes).await?;
        (sandbox, volumes) = (Some(id), mounts_for(machine, record).await?);
    }
    (machine.metadata.sandbox, machine.metadata.standby) =
        (sandbox.cloned(), matches!(role, Role::Standby(_)));
    let hostname = match role {
        Role::Sandbox(name, ..) | Role::Standby(name) => name,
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
        volumes,
    };
    machine.save_metadata().await?;
    machine.tell_within(WAKE_LIMIT, Request::Wake(wake)).await?;
    // After the wake, since a held workload may have a lock that writing the files needs.
    if machine.of_import && machine.memory_base.is_some() && sandbox.is_some() {
        trust_gateway(&machine.host, machine).await?;
    }
    Ok(())
}

async fn mounts_for(machine: &RealMachine, record: &Record) -> Result<Vec<VolumeMount>> {
    if !record.volumes.is_empty() && machine.status().await?.version < FIRST_VERSION_WITH_VOLUMES {
        return Err(Code::InvalidRequest.because(
            "this memory is from an older Warren, and cannot mount volumes; start from a checkpoint without memory",
        ));
    }
    let mounts = record.volumes.iter().map(|volume| VolumeMount {
        id: volume.id.clone(),
        path: volume.mount.path.clone(),
        read_only: volume.mount.read_only,
        user: record.defaults.user.clone(),
    });
    Ok(mounts.collect())
}
