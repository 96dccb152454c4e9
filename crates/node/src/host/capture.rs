//! Capture: from a VM to a durable checkpoint. Every checkpoint is written here.
//!
//! The guest is stopped only while its changes are set aside, in memory and by reflink. Comparing,
//! packing and syncing come after it runs again.

use std::fs::File;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::TryFutureExt;
use futures_util::future::{OptionFuture, maybe_done};
use jiff::Timestamp;
use parking_lot::Mutex;
use warren_model::{CheckpointId, Code, IdKind, Result, Size};
use warren_node_api::{Captured, Contents, OpenConnection, Platform};
use warren_protocol::Request;
use warren_store::{Checkpoint, Delta, Disk, Draft, Image, Manifest, Pages, Store};
use warren_vmm::{PendingSnapshot, Scratch, Since};

use super::machine::{RealMachine, VmMetadata, answered_within, unix_nanos};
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
/// Packing waits this long at most for the workload to run again, which it would slow down.
const THAW_HEAD_START: Duration = Duration::from_millis(100);

pub(super) async fn capture(
    machine: &mut RealMachine,
    id: &CheckpointId,
    contents: Contents,
    then: Then,
    on_stop: &(dyn Fn() + Sync),
) -> Result<Captured> {
    let (host, project) = (machine.host.clone(), machine.share.project());
    obtain_bases(machine).await?;
    let _no_trims = machine.disk.exclude_trims().await;
    let own_permit = host.admission.captures.own.take(&project).await;
    let prepared = prepare(machine, contents).await?;
    host.thawed().await;
    let _exemption = machine.share.exempt();

    let (own_permit, stopped) =
        own_permit.kept_for(PERMIT_TIMEOUT, stop(machine, contents, then)).await;
    let (mut for_thaw, stopped_at) = (None, Instant::now());
    let changes = async {
        for_thaw = stopped?;
        let permit = host.admission.captures.shared.take(&project).await;
        set_aside(machine, prepared).await.map(|changes| (changes, permit))
    };
    let changes = changes.await;
    changes.iter().for_each(|_| on_stop());
    let set_aside_ms = stopped_at.elapsed().as_millis() as u64;
    let runs_on = changes.is_err() || then != Then::End;
    let running_on = OptionFuture::from(runs_on.then(|| let_run(machine, for_thaw)));
    let mut running_on = pin!(maybe_done(running_on));
    let _ = tokio::time::timeout(THAW_HEAD_START, &mut running_on).await;
    let thawed_ms = stopped_at.elapsed().as_millis() as u64;
    tracing::debug!(
        set_aside_ms,
        thawed_ms,
        "a capture's stall, from the stop of the guest's CPUs"
    );
    let storing = async {
        let ((changes, _permit), _own_permit) = (changes?, own_permit);
        store(machine, id, changes, then).await
    };
    let ((), stored) = tokio::join!(running_on, storing);
    if stored.is_err() && !runs_on {
        let_run(machine, None).await;
    }
    stored
}

/// Reserves room for what the guest has changed, before any of it is packed.
pub(super) async fn promise(machine: &mut RealMachine, contents: Contents) -> Result<Captured> {
    let has_memory = contents == Contents::DiskAndMemory;
    let (store, controls) = (machine.host.store.clone(), machine.share.controls.clone());
    let written_bytes = machine.disk.measure().await?.0.written_bytes;
    let room = blocking(move || {
        let memory_bytes = controls.private_bytes().filter(|_| has_memory).unwrap_or(0);
        store.reserve(written_bytes + memory_bytes).explain()
    });
    let room = Arc::new(Mutex::new(Some(room.await?)));
    machine.room = Arc::downgrade(&room);
    let VmMetadata { size, identity, .. } = &machine.metadata;
    Ok(Captured {
        id: CheckpointId::generate(),
        size: *size,
        series: has_memory.then(|| Platform::of(identity).to_string()),
        stored_bytes: 0,
        holder: None,
        hold: Some(Box::new(room)),
    })
}

/// A failure is no reason to refuse a rollback, which may be the way out of a broken guest.
pub(super) async fn flush(machine: &RealMachine) {
    // A disk's unflushed writes are undone with it, but a volume's would be lost.
    let has_volumes = machine.metadata.had_volumes;
    let limit = if has_volumes { FREEZE_LIMIT } else { HURRIED_FREEZE_LIMIT };
    let freeze = Request::Freeze { limit_ms: limit.as_millis() as u64, unnoticed: !has_volumes };
    let _ = machine.tell_within(limit + HURRIED_FREEZE_LIMIT, freeze).await;
}

/// Only logs a failure: the checkpoint is good, and the sandbox's task notices a stuck guest.
fn let_run(
    machine: &RealMachine,
    for_thaw: Option<OpenConnection>,
) -> impl Future<Output = ()> + use<> {
    machine.proceeding(for_thaw).unwrap_or_else(|error| {
        tracing::warn!(%error, "the guest did not run on after a capture");
    })
}

/// What has been done before the guest is stopped, to keep that short.
struct Prepared {
    disk_changes: File,
    /// `None` for a capture without memory.
    since: Option<Since>,
}

struct Changes {
    disk: Pages,
    memory: Option<PendingSnapshot>,
    _room: Option<Reservation>,
}

/// A VM may run before its checkpoint has been downloaded, but nothing is built on that until it has.
async fn obtain_bases(machine: &mut RealMachine) -> Result<()> {
    let obtain = async |held: &Option<Checkpoint>, id: &CheckpointId| {
        match held {
        Some(held) if held.is_stored() => Ok(held.clone()),
        _ => machine.host.obtain(id).await.map_err(|error| match error.code {
            Code::CheckpointNotFound => Code::CheckpointDamaged.because(
                "a checkpoint that the sandbox started from is gone from the store; copy its files out",
            ),
            _ => error,
        }),
    }
    };
    let disk = obtain(&machine.disk_base, &machine.metadata.disk_base).await?;
    let memory = match &machine.metadata.memory_base {
        Some(id) => Some(obtain(&machine.memory_base, id).await?),
        None => None,
    };
    machine.rebase(Some(disk), memory);
    Ok(())
}

async fn prepare(machine: &mut RealMachine, contents: Contents) -> Result<Prepared> {
    let (store, disk) = (machine.host.store.clone(), machine.disk.files.clone());
    let new_shadow = machine.disk_base.clone().filter(|_| machine.metadata.shadow_in_doubt);
    let has_memory = contents == Contents::DiskAndMemory;
    let sampled = (has_memory && machine.working_set.is_none())
        .then(|| (machine.share.controls.clone(), u64::from(machine.size().memory_mib) << 20));
    let has_room = machine.room.upgrade().is_some_and(|room| room.lock().is_some());
    let (disk_changes, working_set) = blocking(move || {
        // Checked first, so that a full host is not asked to take the guest's flush.
        if !has_room {
            store.make_room(0).explain()?;
        }
        new_shadow.iter().try_for_each(|base| disk.reset_shadow(Some(base))).explain()?;
        disk.flush().explain()?;
        let working_set = sampled.map(|(controls, bytes)| controls.working_set(bytes));
        Ok((disk.file_for_changes().explain()?, working_set))
    })
    .await?;
    machine.metadata.shadow_in_doubt = false;
    machine.working_set = machine.working_set.take().or(working_set);
    let was_in_doubt = machine.metadata.memory_in_doubt;
    if has_memory {
        // Only a later server needs this yet. Here, nothing is in doubt until the snapshot.
        machine.metadata.memory_in_doubt = true;
        let saved = machine.save_metadata().await;
        machine.metadata.memory_in_doubt = was_in_doubt;
        saved?;
    }
    let since = if was_in_doubt { Since::Launch } else { Since::LastSnapshot };
    Ok(Prepared { disk_changes, since: has_memory.then_some(since) })
}

/// Has the guest flush its disk and stop its workload, and then stops its CPUs. Returns a
/// connection on which to let it go again.
async fn stop(
    machine: &mut RealMachine,
    contents: Contents,
    then: Then,
) -> Result<Option<OpenConnection>> {
    let (memory, has_memory) = (&machine.host.memory, contents == Contents::DiskAndMemory);
    let is_hurried = has_memory && (machine.disk.is_braked().await || !memory.has_to_spare(0));
    let limit = if is_hurried { HURRIED_FREEZE_LIMIT } else { FREEZE_LIMIT };
    // If only the disk is used again, its last write matters more than undisturbed system calls.
    // So it does on a volume, where every launch of the checkpoint would repeat it.
    let has_volumes = machine.metadata.had_volumes;
    let unnoticed = (has_memory || then == Then::Run) && !has_volumes;
    let freeze = Request::Freeze { limit_ms: limit.as_millis() as u64, unnoticed };
    machine.disk.enter(CaptureStage::Flushing).await?;
    machine.vm.monitor.run().await.explain()?;
    let freezing = answered_within(limit + REPLY_TIME, async {
        let for_thaw = if then == Then::End {
            // A rollback leaves the workload held, and a guest cannot flush during a hold.
            if !has_volumes {
                machine.agent.tell(&Request::Thaw { unix_nanos: unix_nanos() }).await?;
            }
            None
        } else {
            Some(machine.agent.open_ahead().await?)
        };
        machine.agent.tell(&freeze).await.map(|()| for_thaw)
    });
    let frozen = tokio::select! {
        frozen = machine.while_alive(freezing) => frozen,
        () = machine.growth_while_exhausted() => {
            Err(Code::GuestUnresponsive.because("the guest took the host's last memory"))
        }
    };
    // Memory holds whatever was not flushed, and a guest must not be able to refuse a pause. But
    // each launch of any other checkpoint would write that to a volume again, over newer data.
    let may_be_unflushed = has_memory && (then == Then::End || !has_volumes);
    let for_thaw = match frozen {
        Err(error)
            if may_be_unflushed && !matches!(error.code, Code::VmFailed | Code::NoCapacity) =>
        {
            tracing::warn!(%error, "capturing a guest that did not freeze");
            None
        }
        frozen => frozen?,
    };
    machine.halt().await.map(|()| for_thaw)
}

async fn set_aside(machine: &mut RealMachine, prepared: Prepared) -> Result<Changes> {
    let (mut memory, mut room) = (None, None);
    if let Some(since) = prepared.since {
        let whole = u64::from(machine.size().memory_mib) << 20;
        let bytes = match since {
            Since::Launch => whole,
            Since::LastSnapshot => machine.share.controls.private_bytes().unwrap_or(whole),
        };
        room = machine.host.memory.reserve(bytes);
        let scratch = if room.is_some() { Scratch::Memory } else { Scratch::Disk };
        if scratch == Scratch::Disk {
            let store = machine.host.store.clone();
            blocking(move || store.make_room(whole).explain()).await?;
        }
        machine.disk.enter(CaptureStage::Saving).await?;
        machine.metadata.memory_in_doubt = true;
        let began = Instant::now();
        memory = Some(machine.vm.monitor.snapshot(since, scratch).await.explain()?);
        tracing::debug!(ms = began.elapsed().as_millis() as u64, "the VMM took its snapshot");
    }
    let (disk, reflinks) = (machine.disk.files.clone(), machine.host.has_reflinks());
    let disk = blocking(move || disk.changes(prepared.disk_changes, reflinks).explain()).await?;
    Ok(Changes { disk, memory, _room: room })
}

async fn store(
    machine: &mut RealMachine,
    id: &CheckpointId,
    changes: Changes,
    then: Then,
) -> Result<Captured> {
    let Changes { disk: disk_changes, memory, _room } = changes;
    // The store's own check takes over from here.
    drop(machine.room.upgrade().and_then(|room| room.lock().take()));
    let (mut draft, disk) = (machine.host.store.draft(id), machine.disk.files.clone());
    let (disk_base, memory_base) = (machine.disk_base.clone(), machine.memory_base.clone());
    let mut manifest =
        Manifest { names: Some(machine.uplink.names()?), ..manifest(machine.size()) };
    if memory.is_some() {
        manifest.machine = Some(machine.metadata.identity.clone());
        manifest.had_volumes = machine.metadata.had_volumes;
        manifest.template = machine.metadata.sandbox.is_none();
        manifest.working_set =
            machine.working_set.clone().filter(|_| !manifest.template).unwrap_or_default();
    }
    let (captured, checkpoint, disk_changes) = blocking(move || {
        let (parent, compare_with) = (disk_base.as_ref(), Some(disk.shadow() as _));
        draft.add(Image::Disk, Delta { parent, pages: &disk_changes, compare_with }).explain()?;
        let mut device_state = Vec::new();
        if let Some(finish) = memory {
            let mut snapshot = finish().explain()?;
            snapshot.memory.put_first(&manifest.working_set);
            let parent = memory_base.as_ref();
            let earlier =
                parent.filter(|_| snapshot.repeats_pages).map(|it| it.image(Image::Memory));
            let earlier = earlier.transpose().explain()?;
            let compare_with = earlier.as_ref().map(|earlier| earlier as _);
            draft
                .add(Image::Memory, Delta { parent, pages: &snapshot.memory, compare_with })
                .explain()?;
            device_state = snapshot.device_state;
        }
        let (captured, checkpoint) = publish(draft, &manifest, &device_state)?;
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

/// For a checkpoint that is made now, without memory.
pub(super) fn manifest(size: Size) -> Manifest {
    Manifest { created_unix_ms: Timestamp::now().as_millisecond(), size, ..Manifest::default() }
}

pub(super) fn publish(
    draft: Draft,
    manifest: &Manifest,
    device_state: &[u8],
) -> Result<(Captured, Checkpoint)> {
    let (checkpoint, stored_bytes) = draft.publish(manifest, device_state).explain()?;
    Ok((Captured::new(checkpoint.clone(), manifest, stored_bytes), checkpoint))
}

/// Captures a dead VM's disk. Its notes may be lost, so the shadow is rebuilt and not trusted.
pub(super) fn salvage(
    store: &Arc<Store>,
    id: &CheckpointId,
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
    let (base, file) = (base.explain()?, disk.file_for_changes().explain()?);
    let pages = disk.changes(file, store.filesystem().has_reflinks()).explain()?;
    let mut draft = store.draft(id);
    let has_changed = draft
        .add(
            Image::Disk,
            Delta { parent: base.as_ref(), pages: &pages, compare_with: Some(disk.shadow()) },
        )
        .explain()?;
    Ok(Some(Salvaged { disk: publish(draft, &manifest(size), &[])?.0, has_changed }))
}

pub(super) fn copy(
    store: &Arc<Store>,
    original: &Checkpoint,
    contents: Contents,
) -> Result<Captured> {
    let (saved, mut device_state) = original.read().explain()?;
    let mut copy = Manifest { names: saved.names, ..manifest(saved.size) };
    let mut draft = store.draft(&IdKind::Checkpoint.generate());
    draft.add_unchanged(Image::Disk, original).explain()?;
    if saved.machine.is_some() && contents == Contents::DiskAndMemory {
        draft.add_unchanged(Image::Memory, original).explain()?;
        (copy.machine, copy.working_set) = (saved.machine, saved.working_set);
        (copy.imported, copy.had_volumes) = (saved.imported, saved.had_volumes);
    } else {
        device_state.clear();
    }
    Ok(publish(draft, &copy, &device_state)?.0)
}

/// Stores a disk image that the host made as a checkpoint.
pub(super) fn import(store: &Arc<Store>, id: &str, image: File) -> Result<Captured> {
    let mib = image.metadata().explain()?.len().div_ceil(1 << 20).max(1);
    store_disk(store, id, &Pages::in_sparse(image, mib << 20).explain()?)
}

pub(super) fn store_disk(store: &Arc<Store>, id: &str, pages: &Pages) -> Result<Captured> {
    let mut draft = store.draft(id);
    draft.add(Image::Disk, Delta { parent: None, pages, compare_with: None }).explain()?;
    let size = Size { disk_mib: (pages.image_bytes >> 20) as u32, ..Size::default() };
    Ok(publish(draft, &manifest(size), &[])?.0)
}
