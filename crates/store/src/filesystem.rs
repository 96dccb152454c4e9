//! The file system under the store.
//!
//! Where the data directory has no reflinks, the store is an XFS image beside it. The image is
//! preallocated and never trimmed, since a sparse one loses writes when the host's disk fills.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, statvfs};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use crate::{Error, Result, Step};

const FIRST_IMAGE_BYTES: u64 = 4 << 30;
/// The image keeps this much free, since guests' writes do not pass through `make_room`.
const HEADROOM_BYTES: u64 = 2 << 30;
/// The store's own writes leave this much for running guests.
const RESERVE_BYTES: u64 = 256 << 20;
/// The image leaves this much of the host's disk for the database and everybody else.
const HOST_RESERVE_BYTES: u64 = 512 << 20;
const SMALLEST_GROWTH_BYTES: u64 = 128 << 20;

pub struct Filesystem {
    path: PathBuf,
    reflinks: bool,
    /// The XFS image's path, if the store has one. Locked while the image grows.
    image: Option<Mutex<PathBuf>>,
    reserved_bytes: Arc<AtomicU64>,
}

/// Space that counts as used until this is dropped.
pub struct Room(Arc<AtomicU64>, u64);

impl Drop for Room {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl Filesystem {
    /// Falls back, with a warning, to a plain directory where no image can be mounted.
    pub fn open(path: &Path) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path).step("create the store")?;
        let image = image_of(path);
        let unused = fs::read_dir(path).step("list the store")?.next().is_none();
        if !image.exists()
            && unused
            && !Self::has_reflinks_in(path)
            && let Err(error) = make_image(path, &image)
        {
            tracing::warn!(%error, "no XFS image could be made for the store");
        }
        Self::mount_existing(path)?;
        let reflinks = Self::has_reflinks_in(path);
        if !reflinks {
            tracing::warn!(
                "the store has no reflinks, so each launch copies a whole disk; see `warren doctor`"
            );
        }
        let image = image.exists().then(|| Mutex::new(image));
        Ok(Self { path: path.into(), reflinks, image, reserved_bytes: Arc::default() })
    }

    /// Uses the directory as it is.
    #[cfg(test)]
    pub(crate) fn plain(path: &Path) -> Self {
        Self {
            path: path.into(),
            reflinks: Self::has_reflinks_in(path),
            image: None,
            reserved_bytes: Arc::default(),
        }
    }

    /// Mounts the store's image, if it has one that is not mounted. Returns whether it did.
    pub fn mount_existing(path: &Path) -> Result<bool> {
        let image = image_of(path);
        let needed = image.exists() && !is_mount_point(path);
        if needed {
            mount(&image, path)?;
        }
        Ok(needed)
    }

    /// Does nothing unless the store is a mounted image.
    pub fn unmount(path: &Path) -> Result<()> {
        if !image_of(path).exists() || !is_mount_point(path) {
            return Ok(());
        }
        // A process that has just been killed takes a moment to let go of its files.
        for _ in 0..200 {
            match rustix::mount::unmount(path, UnmountFlags::empty()) {
                Err(Errno::BUSY) => std::thread::sleep(Duration::from_millis(50)),
                unmounted => return unmounted.step("unmount the store"),
            }
        }
        Err(Errno::BUSY).step("unmount the store")
    }

    pub fn has_image(path: &Path) -> bool {
        image_of(path).exists()
    }

    pub fn has_reflinks_in(directory: &Path) -> bool {
        let trial = || {
            let (mut from, to) =
                (tempfile::tempfile_in(directory)?, tempfile::tempfile_in(directory)?);
            from.write_all(b"trial")?;
            io::Result::Ok(rustix::fs::ioctl_ficlone(&to, &from)?)
        };
        // If the disk is too full for the trial, go by the file system's type.
        trial().map_or_else(
            |error| error.kind() == io::ErrorKind::StorageFull && is_xfs_or_btrfs(directory),
            |()| true,
        )
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn has_reflinks(&self) -> bool {
        self.reflinks
    }

    pub fn free_bytes(&self) -> u64 {
        free_bytes(&self.path).saturating_sub(self.reserved_bytes.load(Relaxed))
    }

    pub(crate) fn reserve(&self, bytes: u64) -> Room {
        self.reserved_bytes.fetch_add(bytes, Relaxed);
        Room(self.reserved_bytes.clone(), bytes)
    }

    /// The size of the file system that holds the data directory.
    pub fn host_bytes(&self) -> u64 {
        statvfs(self.path.parent().unwrap_or(&self.path))
            .map_or(0, |stats| stats.f_blocks * stats.f_frsize)
    }

    /// Grows the image ahead of need, and fails unless `bytes` can then be written. Call it often.
    pub fn make_room(&self, bytes: u64) -> Result<()> {
        let wanted = || bytes + self.reserved_bytes.load(Relaxed) + HEADROOM_BYTES;
        let missing = || wanted().saturating_sub(free_bytes(&self.path));
        if let Some(image) = self.image.as_ref().filter(|_| missing() > 0) {
            let image = image.lock();
            let growth = missing()
                .next_multiple_of(HEADROOM_BYTES)
                .min(free_bytes(&image).saturating_sub(HOST_RESERVE_BYTES));
            if growth >= SMALLEST_GROWTH_BYTES
                && let Err(error) = self.grow(&image, growth - growth % SMALLEST_GROWTH_BYTES)
            {
                tracing::warn!(%error, "the store's image cannot grow");
            }
        }
        self.check_room(bytes)
    }

    pub fn check_room(&self, bytes: u64) -> Result<()> {
        if self.free_bytes() < bytes + RESERVE_BYTES { Err(Error::Full) } else { Ok(()) }
    }

    fn grow(&self, image: &Path, bytes: u64) -> Result<()> {
        let file = File::options().write(true).open(image).step("open the store's image")?;
        extend(&file, bytes).step("grow the store's image")?;
        let device = loop_device(&self.path).step("find the store's loop device")?;
        run("losetup", [OsStr::new("--set-capacity"), Path::new("/dev").join(device).as_os_str()])
            .step("resize the store's loop device")?;
        run("xfs_growfs", [self.path.as_os_str()]).step("grow the store's file system")
    }
}

fn image_of(path: &Path) -> PathBuf {
    path.with_extension("img")
}

fn free_bytes(path: &Path) -> u64 {
    statvfs(path).map_or(0, |stats| stats.f_bavail * stats.f_frsize)
}

fn is_xfs_or_btrfs(path: &Path) -> bool {
    rustix::fs::statfs(path)
        .is_ok_and(|stats| matches!(stats.f_type, libc::XFS_SUPER_MAGIC | libc::BTRFS_SUPER_MAGIC))
}

fn is_mount_point(path: &Path) -> bool {
    let device = |path: &Path| fs::metadata(path).map(|metadata| metadata.dev()).ok();
    device(path).is_some() && device(path) != device(&path.join(".."))
}

/// The image gets its name only once it has been seen to mount.
fn make_image(path: &Path, image: &Path) -> Result<()> {
    let partial = image.with_extension("img.partial");
    if is_mount_point(path) {
        rustix::mount::unmount(path, UnmountFlags::empty()).step("unmount an unfinished image")?;
    }
    crate::remove_if_present(&partial)?;
    let made = || {
        let file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&partial)
            .step("create the store's image")?;
        extend(&file, FIRST_IMAGE_BYTES).step("allocate the store's image")?;
        // -K keeps the blocks just allocated. Few, large allocation groups suit a growing image.
        run(
            "mkfs.xfs",
            ["-q", "-K", "-m", "reflink=1", "-d", "agcount=2"]
                .map(OsStr::new)
                .into_iter()
                .chain([partial.as_os_str()]),
        )
        .step("format the store's image")?;
        mount(&partial, path)?;
        fs::rename(&partial, image).step("name the store's image")?;
        crate::sync_directory(image.parent().unwrap_or(path))
    };
    made().inspect_err(|_| drop(fs::remove_file(&partial)))
}

fn extend(file: &File, bytes: u64) -> io::Result<()> {
    let length = file.metadata()?.len();
    if let Err(error) = rustix::fs::fallocate(file, FallocateFlags::empty(), length, bytes) {
        file.set_len(length)?;
        return Err(error.into());
    }
    file.sync_all()
}

fn mount(image: &Path, path: &Path) -> Result<()> {
    let options = ["-t", "xfs", "-o", "loop,noatime,nosuid,nouuid"].map(OsStr::new);
    run("mount", options.into_iter().chain([image.as_os_str(), path.as_os_str()]))
        .step("mount the store's image")?;
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o700))
        .step("protect the store")?;
    if let Ok(device) = loop_device(path) {
        // Otherwise `fstrim` would punch holes in the image.
        if let Err(error) =
            fs::write(Path::new("/sys/block").join(&device).join("queue/discard_max_bytes"), "0")
        {
            tracing::warn!(%error, "cannot turn off discards for the store's image; do not run fstrim on it");
        }
        // Direct I/O avoids caching each page twice. Not every file system supports it.
        let _ = run(
            "losetup",
            [OsStr::new("--direct-io=on"), Path::new("/dev").join(device).as_os_str()],
        );
    }
    Ok(())
}

fn loop_device(path: &Path) -> io::Result<PathBuf> {
    let device = fs::metadata(path)?.dev();
    let link = fs::read_link(format!(
        "/sys/dev/block/{}:{}",
        rustix::fs::major(device),
        rustix::fs::minor(device)
    ))?;
    link.file_name().map(PathBuf::from).ok_or_else(|| io::ErrorKind::NotFound.into())
}

fn run<'a>(program: &str, arguments: impl IntoIterator<Item = &'a OsStr>) -> io::Result<()> {
    let output = Command::new(warren_programs::require(program)?).args(arguments).output();
    match output.map_err(|error| io::Error::new(error.kind(), format!("{program}: {error}")))? {
        output if output.status.success() => Ok(()),
        output => Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned())),
    }
}
