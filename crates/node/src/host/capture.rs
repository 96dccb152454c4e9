//! Capture: from a VM to a durable checkpoint. Every checkpoint is written here.
//!
//! The guest is stopped only while its changes are set aside, in memory and by reflink. Comparing,
//! packing and syncing come after it runs again.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::OptionFuture;
use jiff::Timestamp;
use warren_model::{Code, IdKind, Result, Size};
use warren_node_api::{Captured, Contents};
use warren_protocol::Request;
use warren_store::{Checkpoint, Delta, Disk, Draft, Image, Manifest, Pages, Store};
use warren_vmm::{Scratch, Since, Snapshot};

use super::machine::RealMachine;
use crate::admission::live_disk::CaptureStage;
use crate::admission::memory::Reservation;
use crate::errors::{Explain, blocking};
use crate::machines::{Machine, Salvaged, Then};

/// For the guest to flush its file system and stop its workload.
const FREEZE_LIMIT: Duration = Duration::from_secs(30);
/// The same, for a guest whose disk is throttled, or whose host is short of memory.
const HURRIED_FREEZE_LIMIT: Duration = Duration::from_secs(1);
/// Extra time, beyond either limit, for the agent's reply to arrive.
const REPLY_TIME: Duration = Duration::from_secs(10);
/// A guest that takes longer than this to stop loses its permit to the project's next capture.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) async fn capture(
    machine: &mut RealMachine,
    contents: Contents,
    then: Then,
) -> Result<Captured> {
    let (host, project) = (machine.host.clone(), machine.share.project());
    let _no_trims = machine.disk.exclude_trims().await;
    let own_permit = host.admission.captures.own.take(&project).await;
    prepare(machine).await?;
    host.thawed().await;
    let _exemption = machine.share.exempt();

    let (own_permit, stopped) =
        own_permit.kept_for(PERMIT_TIMEOUT, stop(machine, contents, then)).await;
    let changes = async {
        stopped?;
        let permit = host.admission.captures.shared.take(&project).await;
        set_aside(machine, contents).await.map(|changes| (changes, permit))
    };
    let changes = changes.await;
    let running_on = (changes.is_err() || then != Then::End).then(|| let_run(machine));
    let storing = async {
        let ((changes, _permit), _own_permit) = (changes?, own_permit);
        store(machine, changes, then).await
    };
    let (ran_on, stored) = tokio::join!(OptionFuture::from(running_on), storing);
    if stored.is_err() && ran_on.is_none() {
        let_run(machine).await;
    }
    stored
}

/// Only logs a failure: the checkpoint is good, and the sandbox's task notices a stuck guest.
fn let_run(machine: &RealMachine) -> impl Future<Output = ()> + use<> {
    machine.proceeding().unwrap_or_else(|error| {
        tracing::warn!(%error, "the guest did not run on after a capture");
    })
}

struct Changes {
    disk: Pages,
    memory: Option<Snapshot>,
    _room: Option<Reservation>,
}

async fn prepare(machine: &mut RealMachine) -> Result<()> {
    let lost_base = || {
        Code::CheckpointDamaged.because(
            "a checkpoint that the sandbox started from is gone from the store; copy its files out",
        )
    };
    if machine.memory_base.is_some() != machine.metadata.memory_base.is_some() {
        return Err(lost_base());
    }
    let (store, disk, base) = (
        machine.host.store.clone(),
        machine.disk.files.clone(),
        machine.disk_base.clone().ok_or_else(lost_base)?,
    );
    let shadow_in_doubt = machine.metadata.shadow_in_doubt;
    blocking(move || {
        // Checked first, so that a full host is not asked to take the guest's flush.
        store.make_room(0).explain()?;
        if shadow_in_doubt { disk.reset_shadow(Some(&base)).explain() } else { Ok(()) }
    })
    .await?;
    machine.metadata.shadow_in_doubt = false;
    Ok(())
}

/// Has the guest flush its disk and stop its workload, and then stops its CPUs.
async fn stop(machine: &mut RealMachine, contents: Contents, then: Then) -> Result<()> {
    let (memory, has_memory) = (&machine.host.memory, contents == Contents::DiskAndMemory);
    let is_hurried = has_memory && (machine.disk.is_braked().await || !memory.has_to_spare(0));
    let limit = if is_hurried { HURRIED_FREEZE_LIMIT } else { FREEZE_LIMIT };
    // If only the disk is used again, its last write matters more than undisturbed system calls.
    let unnoticed = has_memory || then == Then::Run;
    let freeze = Request::Freeze { limit_ms: limit.as_millis() as u64, unnoticed };
    machine.disk.enter(CaptureStage::Flushing).await?;
    machine.vm.monitor.run().await.explain()?;
    let frozen = tokio::select! {
        frozen = machine.tell_within(limit + REPLY_TIME, freeze) => frozen,
        () = machine.growth_while_exhausted() => {
            Err(Code::GuestUnresponsive.because("the guest took the host's last memory"))
        }
    };
    match frozen {
        // Memory holds whatever was not flushed, and a guest must not be able to refuse a pause.
        Err(error) if has_memory && !matches!(error.code, Code::VmFailed | Code::NoCapacity) => {
            tracing::warn!(%error, "capturing a guest that did not freeze");
            machine.halt().await?;
        }
        frozen => frozen?,
    }
    let disk = machine.disk.files.clone();
    blocking(move || disk.flush().explain()).await?;
    machine.halt().await
}

async fn set_aside(machine: &mut RealMachine, contents: Contents) -> Result<Changes> {
    let (mut memory, mut room) = (None, None);
    if contents == Contents::DiskAndMemory {
        let whole = u64::from(machine.size().memory_mib) << 20;
        let (since, bytes) = match machine.metadata.memory_in_doubt {
            true => (Since::Launch, whole),
            false => (Since::LastSnapshot, machine.share.controls.private_bytes().unwrap_or(whole)),
        };
        room = machine.host.memory.reserve(bytes);
        let scratch = if room.is_some() { Scratch::Memory } else { Scratch::Disk };
        if scratch == Scratch::Disk {
            let store = machine.host.store.clone();
            blocking(move || store.make_room(whole).explain()).await?;
        }
        machine.disk.enter(CaptureStage::Saving).await?;
        machine.metadata.memory_in_doubt = true;
        machine.save_metadata().await?;
        memory = Some(machine.vm.monitor.snapshot(since, scratch).await.explain()?);
    }
    let (disk, reflinks) = (machine.disk.files.clone(), machine.host.has_reflinks());
    let disk = blocking(move || disk.changes(reflinks).explain()).await?;
    Ok(Changes { disk, memory, _room: room })
}

async fn store(machine: &mut RealMachine, changes: Changes, then: Then) -> Result<Captured> {
    let Changes { disk: disk_changes, memory, _room } = changes;
    let (store, disk) = (machine.host.store.clone(), machine.disk.files.clone());
    let (disk_base, memory_base) = (machine.disk_base.clone(), machine.memory_base.clone());
    let (size, identity) = (machine.metadata.size, machine.metadata.identity.clone());
    let (template, names) = (machine.metadata.sandbox.is_none(), machine.uplink.names()?);
    let (captured, checkpoint, disk_changes) = blocking(move || {
        let mut draft = store.draft(&IdKind::Checkpoint.generate());
        draft
            .add(
                Image::Disk,
                Delta {
                    parent: disk_base.as_ref(),
                    pages: &disk_changes,
                    compare_with: Some(disk.shadow()),
                },
            )
            .explain()?;
        if let Some(snapshot) = &memory {
            let earlier = memory_base
                .as_ref()
                .filter(|_| snapshot.repeats_pages)
                .map(|base| base.flat(Image::Memory))
                .transpose()
                .explain()?;
            let compare_with = earlier.as_ref().map(|(file, _)| file);
            draft
                .add(
                    Image::Memory,
                    Delta { parent: memory_base.as_ref(), pages: &snapshot.memory, compare_with },
                )
                .explain()?;
        }
        let (captured, checkpoint) = publish(
            draft,
            size,
            Some(names),
            memory.map(|snapshot| Memory {
                identity,
                device_state: snapshot.device_state,
                template,
            }),
        )?;
        Ok((captured, checkpoint, disk_changes))
    })
    .await?;

    // The notes on disk must never name a base that the collector may delete, nor trust a
    // half-updated shadow. Until they are saved, the old bases stay held and in force.
    let before = machine.metadata.clone();
    machine.metadata.disk_base = captured.id.clone();
    machine.metadata.shadow_in_doubt = true;
    if captured.has_memory() {
        (machine.metadata.memory_base, machine.metadata.memory_in_doubt) =
            (Some(captured.id.clone()), false);
    }
    machine.save_metadata().await.inspect_err(|_| machine.metadata = before)?;
    machine.disk_base = Some(checkpoint.clone());
    if captured.has_memory() {
        machine.memory_base = Some(checkpoint.clone());
    }

    let disk = machine.disk.files.clone();
    let settling = blocking(move || {
        disk.settle(&disk_changes).explain()?;
        if then == Then::Run { Ok(()) } else { disk.cache_shadow_as(&checkpoint).explain() }
    });
    // The checkpoint is whole either way. A failure here only slows the next capture.
    machine.metadata.shadow_in_doubt = settling.await.is_err();
    machine.disk.rebase(machine.disk_base.clone());
    let _ = machine.save_metadata().await;
    Ok(captured)
}

/// What a manifest says of a checkpoint's memory.
struct Memory {
    identity: warren_store::SnapshotOrigin,
    device_state: Vec<u8>,
    template: bool,
}

fn publish(
    draft: Draft,
    size: Size,
    names: Option<serde_json::Value>,
    memory: Option<Memory>,
) -> Result<(Captured, Checkpoint)> {
    let template = memory.as_ref().is_some_and(|memory| memory.template);
    let (machine, device_state) =
        memory.map(|memory| (memory.identity, memory.device_state)).unzip();
    let manifest = Manifest {
        created_unix_ms: Timestamp::now().as_millisecond(),
        size,
        machine,
        template,
        names,
    };
    let (checkpoint, stored_bytes) =
        draft.publish(&manifest, &device_state.unwrap_or_default()).explain()?;
    Ok((Captured::new(checkpoint.clone(), &manifest, stored_bytes), checkpoint))
}

/// Captures a dead VM's disk. Its notes may be lost, so the shadow is rebuilt and not trusted.
pub(super) fn salvage(
    store: &Arc<Store>,
    directory: &Path,
    base: Option<Checkpoint>,
    size: Size,
) -> Result<Option<Salvaged>> {
    let bytes = u64::from(size.disk_mib) << 20;
    match std::fs::metadata(directory.join(Disk::LIVE)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        metadata if metadata.as_ref().is_ok_and(|metadata| metadata.len() != bytes) => {
            return Ok(None);
        }
        metadata => metadata.map(drop).explain()?,
    }
    let disk = Disk::open(directory, bytes).explain()?;
    let base = match disk.reset_shadow(base.as_ref()) {
        Err(warren_store::Error::Damaged { .. }) => disk.reset_shadow(None).map(|()| None),
        reset => reset.map(|()| base),
    };
    let (base, pages) =
        (base.explain()?, disk.changes(store.filesystem().has_reflinks()).explain()?);
    let mut draft = store.draft(&IdKind::Checkpoint.generate());
    let has_changed = draft
        .add(
            Image::Disk,
            Delta { parent: base.as_ref(), pages: &pages, compare_with: Some(disk.shadow()) },
        )
        .explain()?;
    Ok(Some(Salvaged { disk: publish(draft, size, None, None)?.0, has_changed }))
}

pub(super) fn copy(
    store: &Arc<Store>,
    original: &Checkpoint,
    contents: Contents,
) -> Result<Captured> {
    let (manifest, device_state) = original.read().explain()?;
    let machine = manifest.machine.filter(|_| contents == Contents::DiskAndMemory);
    let mut draft = store.draft(&IdKind::Checkpoint.generate());
    draft.add_unchanged(Image::Disk, original).explain()?;
    if machine.is_some() {
        draft.add_unchanged(Image::Memory, original).explain()?;
    }
    Ok(publish(
        draft,
        manifest.size,
        manifest.names,
        machine.map(|identity| Memory { identity, device_state, template: false }),
    )?
    .0)
}

/// Stores a disk image that the host made as a checkpoint.
pub(super) fn import(store: &Arc<Store>, id: &str, image: File) -> Result<Captured> {
    let mib = image.metadata().explain()?.len().div_ceil(1 << 20).max(1);
    let pages = Pages::in_sparse(image, mib << 20).explain()?;
    let mut draft = store.draft(id);
    draft.add(Image::Disk, Delta { parent: None, pages: &pages, compare_with: None }).explain()?;
    Ok(publish(draft, Size { disk_mib: mib as u32, ..Size::default() }, None, None)?.0)
}
