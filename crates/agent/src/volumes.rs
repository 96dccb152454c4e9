//! The sandbox's volumes, which the host serves over NFSv3. That protocol keeps no state, so a
//! mount and its open files outlive any one connection, VM or server.

use std::ffi::CString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{
    Advice, AtFlags, CWD, FileType, FlockOperation, StatxFlags, fadvise, fcntl_lock, flock, statx,
};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount};
use warren_files::failure::{Context, Result, failure};
use warren_files::users::User;
use warren_protocol::{FailureKind, HOST_ADDRESS, VOLUMES_PORT, VolumeMount};

use crate::{spawn_thread, tolerate};

/// `hard` waits for a server that is away. `nolock` keeps locks within the guest. Names that are
/// missing are not cached, so what another sandbox makes is found at once.
const OPTIONS: &str = "vers=3,proto=tcp,mountproto=tcp,sec=sys,hard,nolock,noacl,nosharecache,\
                       actimeo=1,lookupcache=positive";
/// The kernel's 128 KiB would keep each read to an eighth of the size that the host takes.
const READ_AHEAD_KIB: &str = "8192";

#[derive(Default)]
pub(crate) struct Volumes(Mutex<Vec<Mounted>>);

struct Mounted {
    spec: VolumeMount,
    device: (u32, u32),
}

impl Volumes {
    pub(crate) fn any(&self) -> bool {
        !self.0.lock().is_empty()
    }

    /// Makes the mounts match `wanted`, and distrusts all that is cached: the volumes have moved on
    /// since this memory was saved. The workload must be frozen.
    pub(crate) fn reconcile(&self, wanted: &[VolumeMount]) -> Result<()> {
        let mut mounted = self.0.lock();
        let devices = Vec::from_iter(mounted.iter().map(|old| old.device));
        mounted.retain(|old| {
            let spec =
                wanted.iter().find(|it| (&it.id, &it.path) == (&old.spec.id, &old.spec.path));
            let Some(spec) = spec.filter(|_| old.is_in_place()) else {
                old.detach();
                return false;
            };
            // A remount drops unused names. It cannot make open files read-only, but the host
            // refuses their writes.
            tolerate(mount_remount(&spec.path, flags(spec), options()).context(&spec.path));
            true
        });
        // The kernel checks its cache of any other file when that is opened.
        for link in in_use(&devices) {
            let file = open_if_regular(&link, AtFlags::STATX_FORCE_SYNC);
            tolerate(file.map_or(Ok(()), |file| drop_cache(&file)).context(link.display()));
        }
        for spec in wanted {
            if !mounted.iter().any(|old| old.spec.id == spec.id) {
                mounted.push(attach(spec)?);
            }
        }
        Ok(())
    }

    /// For a VM that the host serves nothing.
    pub(crate) fn detach_all(&self) {
        self.0.lock().drain(..).for_each(|old| old.detach());
    }

    /// Sends the host all that has been written. A failed write is its writer's to hear of.
    pub(crate) fn flush(&self, limit: Duration) -> Result<()> {
        let mounts = |it: &Mounted| (it.spec.path.clone(), it.device);
        let (paths, devices): (Vec<_>, Vec<_>) = self.0.lock().iter().map(mounts).unzip();
        if paths.is_empty() {
            return Ok(());
        }
        let (done, outcome) = mpsc::channel();
        spawn_thread(move || {
            for root in paths.iter().flat_map(File::open) {
                let _ = rustix::fs::syncfs(root);
            }
            // `syncfs` does not wait for the host to commit the writes. A checkpoint that still
            // waited for that would send them again at each launch.
            for link in in_use(&devices) {
                let _ =
                    open_if_regular(&link, AtFlags::STATX_DONT_SYNC).map(|file| file.sync_all());
            }
            let _ = done.send(());
        })?;
        let late = |_| failure(FailureKind::TimedOut, "the volumes were not flushed in time");
        outcome.recv_timeout(limit).map_err(late)
    }
}

impl Mounted {
    fn detach(&self) {
        if self.is_in_place() {
            tolerate(unmount(&self.spec.path, UnmountFlags::DETACH).context(&self.spec.path));
        }
    }

    /// Root in the guest may have unmounted it.
    fn is_in_place(&self) -> bool {
        device_of(self.spec.path.as_ref()) == Some(self.device)
    }
}

fn flags(spec: &VolumeMount) -> MountFlags {
    let access = if spec.read_only { MountFlags::RDONLY } else { MountFlags::empty() };
    access | MountFlags::NOSUID | MountFlags::NODEV
}

fn options() -> String {
    format!("{OPTIONS},addr={HOST_ADDRESS},port={VOLUMES_PORT},mountport={VOLUMES_PORT}")
}

fn attach(spec: &VolumeMount) -> Result<Mounted> {
    let what = format!("mounting a volume on {}", spec.path);
    let User { uid, gid, .. } = User::find(&spec.user)?;
    fs::create_dir_all(&spec.path).context(&what)?;
    let source = format!("{HOST_ADDRESS}:/{}/{uid}/{gid}", spec.id);
    let options = CString::new(options()).context(&what)?;
    mount(source, &spec.path, "nfs", flags(spec), &*options).context(&what)?;
    let device =
        device_of(spec.path.as_ref()).ok_or(std::io::ErrorKind::NotFound).context(&what)?;
    let read_ahead = format!("/sys/class/bdi/{}:{}/read_ahead_kb", device.0, device.1);
    tolerate(fs::write(&read_ahead, READ_AHEAD_KIB).context(&read_ahead));
    Ok(Mounted { spec: spec.clone(), device })
}

/// Asks nothing of the host, which may not be serving.
fn device_of(path: &Path) -> Option<(u32, u32)> {
    let file = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::empty()).ok()?;
    Some((file.stx_dev_major, file.stx_dev_minor))
}

/// A link to each file or folder on these devices that some process is using.
fn in_use(devices: &[(u32, u32)]) -> Vec<PathBuf> {
    if devices.is_empty() {
        return Vec::new();
    }
    let entries = |folder| fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path());
    let links = entries("/proc".into()).flat_map(|process| {
        let lists = ["fd", "map_files"].map(|list| entries(process.join(list)));
        lists.into_iter().flatten().chain([process.join("cwd")])
    });
    links.filter(|link| device_of(link).is_some_and(|device| devices.contains(&device))).collect()
}

/// Opening a FIFO would wait for its other end.
fn open_if_regular(path: &Path, flags: AtFlags) -> Option<File> {
    let mode = statx(CWD, path, flags, StatxFlags::BASIC_STATS).ok()?.stx_mode;
    (FileType::from_raw_mode(mode.into()) == FileType::RegularFile)
        .then(|| File::open(path).ok())?
}

/// Taking a lock is what makes NFS drop every cached page, even a mapped one. The workload may
/// hold either kind of lock. If it holds both, the mapped pages stay.
fn drop_cache(file: &File) -> rustix::io::Result<()> {
    let shared = FlockOperation::NonBlockingLockShared;
    let locked = flock(file, shared).or_else(|_| fcntl_lock(file, shared));
    locked.or_else(|_| fadvise(file, 0, None, Advice::DontNeed))
}
