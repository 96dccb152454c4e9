//! The mounts of a build step. They need no program from the disk, and leave nothing on it.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount_bind, mount_change, mount_remount,
    unmount,
};
use warren_files::connection::BATCH_BYTES;
use warren_files::failure::{Context, Result};
use warren_protocol::{MOUNT_STAGING, Mount, MountSource};

/// How long a process that the step left behind may take to die.
const EXIT_WAIT: Duration = Duration::from_secs(10);

/// What `unmount_all` must undo, oldest first.
static CHANGES: Mutex<Vec<Change>> = Mutex::new(Vec::new());

enum Change {
    /// A mount point, or a parent of one, that did not exist.
    Made(PathBuf),
    Mounted(PathBuf),
}

pub(crate) fn mount_all(mounts: &[Mount]) -> Result<()> {
    let mut changes = CHANGES.lock();
    fs::create_dir_all(MOUNT_STAGING)
        .and_then(|()| fs::set_permissions(MOUNT_STAGING, Permissions::from_mode(0o700)))
        .context(MOUNT_STAGING)?;
    // Mount the shallowest targets first, so that no mount hides another.
    let mut mounts = Vec::from_iter(mounts);
    mounts.sort_by_key(|mount| Path::new(&mount.target).components().count());
    for mount in &mounts {
        attach(mount, &mut changes).context(format_args!("mounting on {}", mount.target))?;
    }
    // Remount read-only last, since one mount's mount point may have to be created inside another.
    for Mount { target, .. } in mounts.iter().filter(|mount| mount.read_only) {
        mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "").context(target)?;
    }
    Ok(())
}

fn attach(mount: &Mount, changes: &mut Vec<Change>) -> io::Result<()> {
    let target = Path::new(&mount.target);
    match &mount.source {
        MountSource::Staged(name) => {
            let source = Path::new(MOUNT_STAGING).join(name);
            make_point(target, source.is_dir(), changes)?;
            mount_bind(source, target)?;
        }
        MountSource::Tmpfs { bytes } => {
            make_point(target, true, changes)?;
            let options = CString::new(bytes.map(|it| format!("size={it}")).unwrap_or_default())?;
            rustix::mount::mount("tmpfs", target, "tmpfs", MountFlags::NOSUID, &*options)?;
        }
    }
    changes.push(Change::Mounted(fs::canonicalize(target)?));
    // With shared propagation, mounts made inside this one would appear in its source too.
    Ok(mount_change(target, MountPropagationFlags::PRIVATE)?)
}

fn make_point(target: &Path, is_directory: bool, changes: &mut Vec<Change>) -> io::Result<()> {
    let missing = Vec::from_iter(target.ancestors().take_while(|path| !path.exists()));
    for path in missing.into_iter().rev() {
        if path == target && !is_directory {
            File::create_new(path)?;
        } else {
            fs::create_dir(path)?;
        }
        changes.push(Change::Made(path.into()));
    }
    Ok(())
}

pub(crate) fn unmount_all() -> Result<()> {
    detach_all()?;
    erase(Path::new(MOUNT_STAGING)).context("erasing what was mounted")
}

/// Unmounts everything and removes the mount points that were created, but keeps the staged files.
pub(crate) fn detach_all() -> Result<()> {
    for change in CHANGES.lock().drain(..).rev() {
        match change {
            Change::Mounted(path) => match unmount(&path, UnmountFlags::DETACH) {
                // The step has unmounted it, or moved it away.
                Ok(()) | Err(Errno::INVAL | Errno::NOENT) => {}
                Err(error) => return Err(error).context(path.display()),
            },
            // A directory stays if the step has put files of its own in it.
            Change::Made(path) => drop(fs::remove_dir(&path).or_else(|_| fs::remove_file(&path))),
        }
    }
    Ok(())
}

/// A checkpoint holds the disk's free blocks too, so deleting the files is not enough.
fn erase(top: &Path) -> io::Result<()> {
    let mut directories = vec![top.to_owned()];
    while let Some(directory) = directories.pop() {
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            match entry.file_type()? {
                kind if kind.is_dir() => directories.push(entry.path()),
                kind if kind.is_file() => overwrite_with_zeros(&open_when_idle(&entry.path())?)?,
                _ => {}
            }
        }
    }
    // Sync first: the kernel would discard the dirty zeros of a deleted file.
    rustix::fs::syncfs(File::open(top)?)?;
    fs::remove_dir_all(top)
}

/// Opens a file for writing, retrying on `ETXTBSY` while it is still being executed.
fn open_when_idle(path: &Path) -> io::Result<File> {
    let deadline = Instant::now() + EXIT_WAIT;
    loop {
        match File::options().write(true).open(path) {
            Err(error)
                if error.kind() == ErrorKind::ExecutableFileBusy && Instant::now() < deadline =>
            {
                thread::sleep(Duration::from_millis(20));
            }
            opened => return opened,
        }
    }
}

/// Holes are skipped: filling them could fill the disk.
fn overwrite_with_zeros(file: &File) -> io::Result<()> {
    static ZEROS: [u8; BATCH_BYTES] = [0; BATCH_BYTES];
    let mut end = 0;
    loop {
        let start = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(()),
            start => start?,
        };
        end = seek(file, SeekFrom::Hole(start))?;
        for offset in (start..end).step_by(BATCH_BYTES) {
            file.write_all_at(&ZEROS[..BATCH_BYTES.min((end - offset) as usize)], offset)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;

    #[test]
    fn erasing_zeroes_each_file_but_fills_no_hole_and_follows_no_link() {
        let root = tempfile::tempdir().unwrap();
        let path = |name| root.path().join(name);
        fs::create_dir_all(path("top/deep")).unwrap();
        fs::write(path("outside"), "kept").unwrap();
        symlink(path("outside"), path("top/link")).unwrap();
        let file = File::create_new(path("top/deep/sparse")).unwrap();
        file.write_all_at(b"first", 0).unwrap();
        file.write_all_at(b"last", 8 << 20).unwrap();
        fs::hard_link(path("top/deep/sparse"), path("witness")).unwrap();

        erase(&path("top")).unwrap();
        assert!(!path("top").exists());
        assert!(file.metadata().unwrap().blocks() * 512 < 4 << 20);
        assert!(fs::read(path("witness")).unwrap() == vec![0; (8 << 20) + 4]);
        assert_eq!(fs::read_to_string(path("outside")).unwrap(), "kept");
    }
}
