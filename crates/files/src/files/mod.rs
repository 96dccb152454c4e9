//! Files and directories. Contents are streamed, and never held whole.
//!
//! Only regular files are read and written: a FIFO or a device could hold a thread for ever.

mod archive;
mod build;
mod details;
mod listing;
mod pages;
mod unpack;
mod watch;
mod write;

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::FsWord;
use warren_protocol::{Entry, EntryKind, FailureKind, Reply, UserPath};

pub use self::archive::{pack, unpack};
pub use self::build::{export, import};
pub use self::details::describe_fully;
pub use self::listing::{list, walk};
pub use self::pages::Listings;
pub use self::watch::{Watchers, follow};
pub use self::write::{overwrite, replace, write};
use crate::connection::{BATCH_BYTES, Connection};
use crate::failure::{Context, Result, failure};
use crate::users::User;
use crate::{kernel, volume};

pub fn read(host: &Connection, file: &UserPath, offset: u64, length: Option<u64>) -> Result<()> {
    let path = locate(file)?;
    let name = path.display();
    // Checked first, since merely opening a device can have effects.
    require_regular(&path, &fs::metadata(&path).context(&name)?)?;
    let mut file = open_without_waiting(&path).context(&name)?;
    let metadata = file.metadata().context(&name)?;
    require_regular(&path, &metadata)?;

    // A file that grows is read only to the size in the reply. Files in /proc report size 0.
    let available = match metadata.len() {
        0 if is_synthetic(&path) => u64::MAX,
        size => size.saturating_sub(offset),
    };
    if offset > 0 && available > 0 {
        file.seek(SeekFrom::Start(offset)).context(&name)?;
    }
    let mut batch = host.batch();
    batch.message(&Reply::Entry(describe(&path, &metadata)))?;
    match copy(file.take(length.unwrap_or(u64::MAX).min(available)), &mut batch) {
        // Files such as /proc/kmsg never reach EOF, so `WouldBlock` ends the read.
        Err(error) if error.kind() == ErrorKind::WouldBlock => {}
        result => result.context(&name)?,
    }
    batch.finish_run()
}

pub fn stat(file: &UserPath) -> Result<Entry> {
    entry(&locate(file)?)
}

pub fn make_directory(directory: &UserPath) -> Result<Entry> {
    let path = become_owner(directory)?.resolve(&directory.path)?;
    make_directories(&path)?;
    directory_entry(&path)
}

pub fn set_mode(file: &UserPath, mode: u32) -> Result<Entry> {
    let path = locate(file)?;
    let mode = volume::mode(mode & 0o7777, path.is_dir());
    fs::set_permissions(&path, fs::Permissions::from_mode(mode)).context(path.display())?;
    entry(&path)
}

pub fn rename(from: &UserPath, to: &str) -> Result<Entry> {
    let user = become_owner(from)?;
    let (from, to) = (user.resolve(&from.path)?, user.resolve(to)?);
    entry(&from)?;
    make_parents(&to)?;
    fs::rename(&from, &to).context(format_args!(
        "moving {} to {}",
        from.display(),
        to.display()
    ))?;
    entry(&to)
}

pub fn remove(file: &UserPath, recursive: bool) -> Result<()> {
    let path = locate(file)?;
    // The kernel refuses `/` and `..` too, but only after everything in them is gone.
    if path.file_name().is_none() {
        return Err(failure(FailureKind::Invalid, format!("{} cannot be removed", path.display())));
    }
    match entry(&path)?.kind {
        EntryKind::Directory if recursive => fs::remove_dir_all(&path),
        EntryKind::Directory => fs::remove_dir(&path),
        _ => fs::remove_file(&path),
    }
    .context(path.display())
}

fn locate(place: &UserPath) -> Result<PathBuf> {
    User::find(&place.user)?.resolve(&place.path)
}

/// Makes `place.user` the owner of the files that this request creates.
fn become_owner(place: &UserPath) -> Result<User> {
    let user = User::find(&place.user)?;
    if !volume::is_entered() {
        kernel::create_files_as(user.uid, user.gid).context(&place.user)?;
    }
    Ok(user)
}

fn make_parents(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), make_directories)
}

fn make_directories(path: &Path) -> Result<()> {
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count() as u64;
    let admitted = volume::admit(missing * volume::NAME_BYTES);
    admitted.and_then(|()| fs::create_dir_all(path)).context(path.display())
}

fn open_without_waiting(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

/// Whether the file is on a pseudo file system, such as `/proc` or `/sys`.
fn is_synthetic(path: &Path) -> bool {
    const RAMFS_MAGIC: FsWord = 0x8584_58f6;
    // These hold ordinary files, but have no blocks either if they have no limit.
    let in_memory = [RAMFS_MAGIC, libc::TMPFS_MAGIC as FsWord];
    !volume::is_entered()
        && rustix::fs::statfs(path)
            .is_ok_and(|it| it.f_blocks == 0 && !in_memory.contains(&it.f_type))
}

fn require_regular(path: &Path, metadata: &Metadata) -> Result<()> {
    if metadata.is_file() {
        return Ok(());
    }
    let what = if metadata.is_dir() { "a directory" } else { "not a regular file" };
    Err(failure(FailureKind::FileConflict, format_args!("{} is {what}", path.display())))
}

/// Like `io::copy`, with a larger buffer.
/// Call it when a file has been written. NFS reports a failed write only at a sync or a close, and
/// dropping a `File` discards that.
pub fn confirm_writes(file: &File) -> io::Result<()> {
    let is_remote = rustix::fs::fstatfs(file)?.f_type == rustix::fs::NFS_SUPER_MAGIC;
    if is_remote { file.sync_data() } else { Ok(()) }
}

fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; BATCH_BYTES];
    while let length @ 1.. = from.read(&mut buffer)? {
        to.write_all(&buffer[..length])?;
    }
    Ok(())
}

fn entry(path: &Path) -> Result<Entry> {
    Ok(describe(path, &fs::symlink_metadata(path).context(path.display())?))
}

/// Describes the directory that `path` leads to.
fn directory_entry(path: &Path) -> Result<Entry> {
    let metadata = fs::metadata(path).context(path.display())?;
    if !metadata.is_dir() {
        let message = format!("{} is not a directory", path.display());
        return Err(failure(FailureKind::FileConflict, message));
    }
    Ok(describe(path, &metadata))
}

fn describe(path: &Path, metadata: &Metadata) -> Entry {
    let nanos = |seconds: i64, nanos| seconds.saturating_mul(1_000_000_000).saturating_add(nanos);
    let target = metadata.is_symlink().then(|| fs::read_link(path).ok()).flatten();
    let (uid, gid) = volume::owner(metadata);
    Entry {
        path: path.to_string_lossy().into_owned(),
        kind: match metadata.file_type() {
            kind if kind.is_file() => EntryKind::File,
            kind if kind.is_dir() => EntryKind::Directory,
            kind if kind.is_symlink() => EntryKind::Symlink,
            _ => EntryKind::Other,
        },
        size: metadata.len(),
        mode: metadata.mode() & 0o7777,
        uid,
        gid,
        modified_unix_nanos: nanos(metadata.mtime(), metadata.mtime_nsec()),
        changed_unix_nanos: nanos(metadata.ctime(), metadata.ctime_nsec()),
        link_target: target.map(|target| target.to_string_lossy().into_owned()),
    }
}
