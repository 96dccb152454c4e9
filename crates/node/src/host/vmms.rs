//! A host's VMMs: the current one, which boots guests, and older ones for older snapshots.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use warren_guest_image::{Progress, Release};
use warren_model::{Code, Vmm as Kind};
use warren_node_api::Platform;
use warren_programs::Need;
use warren_store::SnapshotOrigin;
use warren_vmm::Vmm;
use warren_vmm::{Firecracker, Qemu};

use super::{HostConfig, facts};
use crate::errors::blocking;

pub(super) const QEMU: &str = "qemu-system-x86_64";
/// The snapshot version of the only Firecracker that Warren 0.1 downloaded.
const SNAPSHOT_10: &str = "10.0.0";

pub(super) struct Vmms {
    pub current: Arc<dyn Vmm>,
    /// This host's part of each VM's identity. [`Self::identity`] fills in the VMM's part.
    here: SnapshotOrigin,
    older: Mutex<Vec<Arc<dyn Vmm>>>,
    guest: PathBuf,
}

/// The Firecracker that would boot guests, unless it must be downloaded. Changes nothing.
pub(super) fn find_firecracker(
    config: &HostConfig,
    passed_over: Progress,
) -> Result<Option<Firecracker>> {
    if let Some(named) = &config.firecracker {
        return open(&warren_guest_image::Firecracker::at(named)?).map(Some);
    }
    for binary in warren_programs::find_all("firecracker") {
        match warren_guest_image::Firecracker::at(&binary).and_then(|found| open(&found)) {
            Ok(firecracker) => return Ok(Some(firecracker)),
            Err(error) => passed_over(&format!("Passing over a Firecracker: {error:#}")),
        }
    }
    Release::CURRENT.installed(&config.guest).as_ref().map(open).transpose()
}

pub(super) fn download_firecracker(config: &HostConfig, progress: Progress) -> Result<Firecracker> {
    open(&Release::CURRENT.install(&config.guest, progress)?)
}

fn open(files: &warren_guest_image::Firecracker) -> Result<Firecracker> {
    if super::mounts::options_at(&files.binary).iter().any(|option| option == "noexec") {
        anyhow::bail!("{} is on a noexec mount; remount that with exec", files.binary.display());
    }
    Ok(Firecracker::new(&files.binary, &files.jailer)?)
}

impl Vmms {
    pub(super) fn firecracker(mut current: Firecracker, config: &HostConfig) -> Result<Self> {
        if let Err(error) = current.share_from(&config.store.join("firecracker")) {
            tracing::warn!(%error, "each launch will copy Firecracker");
        }
        let files = warren_guest_image::Firecracker {
            binary: current.binary().into(),
            jailer: current.jailer().into(),
        };
        files
            .keep(&config.guest, current.version())
            .context("cannot keep a copy of Firecracker")?;
        let folders = [config.guest.clone()].into_iter().chain(warren_programs::bundle());
        let kept = folders.flat_map(|folder| warren_guest_image::Firecracker::all_in(&folder));
        let older = kept.filter_map(|files| usable(open(&files))).collect();
        Self::new(Arc::new(current), older, config)
    }

    pub(super) fn qemu(config: &HostConfig, progress: Progress) -> Result<Self> {
        warren_programs::provide(Need::Emulate, progress)?;
        let open = |binary: &Path| Ok(Qemu::new(binary, &config.store.join("qemu"))?);
        let current: Qemu = open(&warren_programs::require(QEMU)?)?;
        let others = warren_programs::find_all(QEMU).into_iter().skip(1);
        let older = others.filter_map(|binary| usable(open(&binary))).collect();
        Self::new(Arc::new(current), older, config)
    }

    fn new(current: Arc<dyn Vmm>, older: Vec<Arc<dyn Vmm>>, config: &HostConfig) -> Result<Self> {
        // An emulated CPU is the same on every host.
        let has_kvm = current.kind() == Kind::Firecracker;
        let here = SnapshotOrigin {
            vmm: current.kind(),
            vmm_version: String::new(),
            snapshot_version: None,
            balloon: false,
            cpu: facts::cpu()?,
            cpu_features: if has_kvm { facts::cpu_features()? } else { Default::default() },
            host_kernel: facts::kernel_version().filter(|_| has_kvm),
            modules: String::new(),
        };
        Ok(Self { current, here, older: Mutex::new(older), guest: config.guest.clone() })
    }

    pub(super) fn cpu(&self) -> &str {
        &self.here.cpu
    }

    /// What a checkpoint records about a guest that `vmm` boots on this host.
    pub(super) fn identity(&self, vmm: &dyn Vmm, modules: &str) -> SnapshotOrigin {
        SnapshotOrigin {
            vmm_version: vmm.version().into(),
            snapshot_version: vmm.snapshot_version().map(str::to_owned),
            balloon: vmm.boots_with_balloon(),
            modules: modules.into(),
            ..self.here.clone()
        }
    }

    pub(super) fn platform(&self) -> Platform {
        Platform::of(&self.identity(&*self.current, ""))
    }

    /// Each [`Platform::format`] that [`Self::reader_of`] may find a VMM for.
    pub(super) fn formats(&self) -> Vec<String> {
        let mut readers = Vec::from_iter(self.all().iter().map(|vmm| self.identity(&**vmm, "")));
        if self.current.kind() == Kind::Firecracker {
            readers.push(SnapshotOrigin {
                vmm_version: Release::FOR_SNAPSHOT_10.version.into(),
                snapshot_version: Some(SNAPSHOT_10.into()),
                ..self.here.clone()
            });
        }
        let by_release =
            readers.iter().map(|it| SnapshotOrigin { snapshot_version: None, ..it.clone() });
        let formats = by_release.chain(readers.clone()).map(|it| Platform::of(&it).format);
        std::collections::BTreeSet::from_iter(formats).into_iter().collect()
    }

    /// Finds a VMM that can load the memory that `saved` describes. It may have to be downloaded.
    pub(super) async fn reader_of(
        &self,
        saved: &SnapshotOrigin,
    ) -> warren_model::Result<Arc<dyn Vmm>> {
        let refusal = |why: &str| {
            Code::MemoryIncompatible.because(format!(
                "the checkpoint's memory {why}; resume with `\"memory\": false` or `--no-memory`, to boot its disk"
            ))
        };
        let (saved_on, here) = (Platform::of(saved), self.platform());
        let unread = || {
            let saver = format!("{} {}", warren_model::word(&saved.vmm), saved.vmm_version);
            format!("was saved by {saver}, whose snapshots no VMM on this host reads")
        };
        if saved.vmm != self.current.kind() {
            return Err(refusal(&unread()));
        }
        if let Some(obstacle) = saved_on.obstacle_on(&here) {
            return Err(refusal(&obstacle));
        }
        if let Some(vmm) =
            self.all().into_iter().find(|vmm| reads(&self.identity(&**vmm, ""), saved))
        {
            return Ok(vmm);
        }
        if snapshot_version(saved) != Some(SNAPSHOT_10) {
            return Err(refusal(&unread()));
        }
        let guest = self.guest.clone();
        let downloading = blocking(move || {
            let files = Release::FOR_SNAPSHOT_10.install(&guest, &|step| tracing::info!("{step}"));
            Ok(files.and_then(|files| open(&files)))
        });
        let vmm: Arc<dyn Vmm> = match downloading.await? {
            Ok(vmm) => Arc::new(vmm),
            Err(error) => return Err(refusal(&format!("{}: {error:#}", unread()))),
        };
        self.older.lock().push(vmm.clone());
        Ok(vmm)
    }

    fn all(&self) -> Vec<Arc<dyn Vmm>> {
        [self.current.clone()].into_iter().chain(self.older.lock().clone()).collect()
    }
}

fn usable(vmm: Result<impl Vmm + 'static>) -> Option<Arc<dyn Vmm>> {
    let vmm = vmm.inspect_err(|error| tracing::warn!("an older VMM cannot be used: {error:#}"));
    Some(Arc::new(vmm.ok()?))
}

/// Warren 0.1 recorded only the release, so the version is known only for those that it downloaded.
fn snapshot_version(machine: &SnapshotOrigin) -> Option<&str> {
    let is_10 =
        machine.vmm == Kind::Firecracker && ["1.16.0", "1.16.1"].contains(&&*machine.vmm_version);
    machine.snapshot_version.as_deref().or(is_10.then_some(SNAPSHOT_10))
}

/// Firecracker has changed its format even in a patch release. QEMU keeps one for a release series.
fn reads(reader: &SnapshotOrigin, saved: &SnapshotOrigin) -> bool {
    match (saved.vmm, snapshot_version(saved)) {
        (Kind::Firecracker, Some(version)) => snapshot_version(reader) == Some(version),
        (Kind::Firecracker, None) => reader.vmm_version == saved.vmm_version,
        (Kind::Qemu, _) => Platform::of(reader).format == Platform::of(saved).format,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(vmm: &str, version: &str, snapshots: Option<&str>) -> SnapshotOrigin {
        let fields = serde_json::json!({"vmm": vmm, "vmm_version": version,
            "snapshot_version": snapshots, "cpu": "", "modules": ""});
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn firecrackers_memory_is_judged_by_snapshot_version_and_not_by_release() {
        let firecracker = |version, snapshots| machine("firecracker", version, snapshots);
        let reader = firecracker("1.16.2", Some("11.0.0"));
        assert!(reads(&reader, &firecracker("1.17.0", Some("11.0.0"))));
        assert!(!reads(&reader, &firecracker("1.16.1", Some("10.0.0"))));
        assert!(!reads(&reader, &firecracker("1.16.1", None)));
        assert!(reads(&reader, &firecracker("1.16.2", None)));
        assert!(reads(&firecracker("1.16.1", Some("10.0.0")), &firecracker("1.16.0", None)));
    }

    #[test]
    fn qemus_memory_loads_across_a_patch_release_and_no_further() {
        let qemu = |version| machine("qemu", version, None);
        assert!(reads(&qemu("7.2.22"), &qemu("7.2.0")));
        assert!(!reads(&qemu("10.0.2"), &qemu("7.2.0")));
    }
}
