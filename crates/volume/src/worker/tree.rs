//! Opens and walks a volume's files while guests change them. No link is ever followed.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, openat2, statat};
use rustix::io::Errno;

/// An empty path is `folder` itself. With `OFlags::PATH`, a final link is opened as itself.
pub(super) fn open(folder: &File, path: &Path, flags: OFlags) -> io::Result<File> {
    // Opening a FIFO would otherwise wait for its other end.
    let waiting = if flags.contains(OFlags::PATH) { OFlags::empty() } else { OFlags::NONBLOCK };
    let flags = flags | waiting | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
    let rules = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    Ok(openat2(folder, path, flags, Mode::empty(), rules)?.into())
}

/// `None` if the file has been removed, or it or a parent has been replaced by another kind.
pub(super) fn unless_gone<T, E: Into<io::Error>>(result: Result<T, E>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::LOOP | Errno::STALE)) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}

pub(super) struct Entry<'a> {
    pub folder: &'a File,
    pub folder_path: &'a Path,
    pub folder_inode: u64,
    pub name: &'a OsStr,
    pub inode: u64,
}

/// Visits all beneath `root`, each folder before what it holds.
pub(super) fn walk(
    root: &File,
    mut visit: impl FnMut(&Entry<'_>) -> io::Result<ControlFlow<()>>,
) -> io::Result<()> {
    let mut pending = vec![PathBuf::new()];
    while let Some(path) = pending.pop() {
        let Some(folder) = unless_gone(open(root, &path, OFlags::DIRECTORY))? else { continue };
        let folder_inode = folder.metadata()?.ino();
        let Some(entries) = unless_gone(Dir::read_from(&folder))? else { continue };
        for entry in entries {
            let Some(entry) = unless_gone(entry)? else { break };
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name == "." || name == ".." {
                continue;
            }
            let kind = match entry.file_type() {
                FileType::Unknown => unless_gone(statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW))?
                    .map(|file| FileType::from_raw_mode(file.st_mode)),
                kind => Some(kind),
            };
            pending.extend((kind == Some(FileType::Directory)).then(|| path.join(name)));
            let inode = entry.ino();
            if visit(&Entry { folder: &folder, folder_path: &path, folder_inode, name, inode })?
                .is_break()
            {
                return Ok(());
            }
        }
    }
    Ok(())
}
