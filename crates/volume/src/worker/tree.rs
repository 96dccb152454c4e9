//! Opens and walks a volume's files while guests change them. No link is ever followed.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, openat2, statat};
use rustix::io::Errno;

/// The longest path that the kernel takes in one call.
const CALL_BYTES: usize = 4095;
/// Moving folders into each other makes paths of any length, and a walk's time grows with them.
const PATH_BYTES: usize = 16 << 10;

/// An empty path is `folder` itself. With `OFlags::PATH`, a final link is opened as itself.
pub(super) fn open(folder: &File, path: &Path, flags: OFlags) -> io::Result<File> {
    let head = path.ancestors().find(|head| head.as_os_str().len() <= CALL_BYTES);
    if let Some(head) = head.filter(|head| *head != path && !head.as_os_str().is_empty()) {
        let rest = path.strip_prefix(head).map_err(io::Error::other)?;
        return open(&open(folder, head, OFlags::PATH | OFlags::DIRECTORY)?, rest, flags);
    }
    // Opening a FIFO would otherwise wait for its other end.
    let waiting = if flags.contains(OFlags::PATH) { OFlags::empty() } else { OFlags::NONBLOCK };
    let mode = if flags.contains(OFlags::CREATE) { Mode::RUSR | Mode::WUSR } else { Mode::empty() };
    let flags = flags | waiting | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
    let rules = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    Ok(openat2(folder, path, flags, mode, rules)?.into())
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
    // Depth first, so a folder that waits needs only its name and the length of its parent's path.
    let (mut pending, mut path) = (vec![(0, OsString::new())], PathBuf::new());
    while let Some((parent_bytes, name)) = pending.pop() {
        path =
            Path::new(OsStr::from_bytes(&path.as_os_str().as_bytes()[..parent_bytes])).join(name);
        let path_bytes = path.as_os_str().len();
        if path_bytes > PATH_BYTES {
            let cause = format!("a folder's path is longer than {PATH_BYTES} bytes");
            return Err(io::Error::new(ErrorKind::InvalidFilename, cause));
        }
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
            pending.extend((kind == Some(FileType::Directory)).then(|| (path_bytes, name.into())));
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
