//! From a guest's handles and names to open files.

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use nfs3_types::nfs3::{
    fattr3, filename3, ftype3, nfs_fh3, nfstime3, post_op_attr, specdata3, wcc_data,
};
use parking_lot::Mutex;
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;
use xxhash_rust::xxh3::xxh3_64;

use super::handle::{self, Handle};
use super::names::Names;
use crate::worker::space::Space;
use crate::worker::tree;

/// A search can miss a file that another sandbox is moving.
const SEARCHES: usize = 2;

pub(in crate::worker) struct Export {
    tag: u64,
    pub(super) root: File,
    pub(super) space: Space,
    names: Mutex<Names>,
}

impl Export {
    pub(in crate::worker) fn new(id: &str, root: File, space: Space) -> io::Result<Self> {
        let names = Mutex::new(Names::new(root.metadata()?.ino()));
        Ok(Self { tag: xxh3_64(id.as_bytes()), root, space, names })
    }
}

pub(super) struct Server {
    exports: Vec<Export>,
    /// New for each server. When it changes, the guest sends again what it had not seen committed.
    pub verifier: [u8; 8],
    announce: Box<dyn Fn(usize) -> io::Result<()> + Send + Sync>,
}

/// A file that was found just now.
pub(super) struct Node<'a> {
    pub export: &'a Export,
    pub handle: Handle,
    pub file: File,
    pub metadata: Metadata,
    pub path: PathBuf,
}

impl Server {
    pub(super) fn new(
        exports: Vec<Export>,
        announce: impl Fn(usize) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { exports, verifier: warren_model::random_bytes(), announce: Box::new(announce) }
    }

    /// For a path of the form `/ID/UID/GID`.
    pub(super) fn root_handle(&self, path: &[u8]) -> Option<nfs_fh3> {
        let ["", id, uid, gid] = Vec::from_iter(str::from_utf8(path).ok()?.split('/'))[..] else {
            return None;
        };
        let (volume, uid, gid) = (xxh3_64(id.as_bytes()), uid.parse().ok()?, gid.parse().ok()?);
        let is_ours = self.exports.iter().any(|export| export.tag == volume);
        is_ours.then(|| Handle { volume, uid, gid, inode: 0, generation: 0 }.encode())
    }

    /// A checkpoint's memory may hold handles of volumes that this sandbox does not have.
    fn export_of(&self, handle: &nfs_fh3) -> io::Result<(usize, Handle)> {
        let handle = Handle::decode(handle).ok_or(Errno::STALE)?;
        let at = self.exports.iter().position(|export| export.tag == handle.volume);
        Ok((at.ok_or(Errno::STALE)?, handle))
    }

    pub(super) fn find(&self, handle: &nfs_fh3) -> io::Result<Node<'_>> {
        self.open(handle, OFlags::PATH)
    }

    /// As `open`, for a file that is about to be changed.
    pub(super) fn change(&self, handle: &nfs_fh3, flags: OFlags) -> io::Result<Node<'_>> {
        let (at, _) = self.export_of(handle)?;
        if !self.exports[at].space.is_writable() {
            return Err(Errno::ROFS.into());
        }
        (self.announce)(at)?;
        self.open(handle, flags)
    }

    pub(super) fn open(&self, handle: &nfs_fh3, flags: OFlags) -> io::Result<Node<'_>> {
        let (at, handle) = self.export_of(handle)?;
        let export = &self.exports[at];
        let mut path = match handle.inode {
            0 => Some(PathBuf::new()),
            inode => export.names.lock().recall(inode),
        };
        for search in 0..=SEARCHES {
            if search > 0 {
                path = export.names.lock().search(&export.root, handle.inode)?;
            }
            let Some(path) = path.take() else { continue };
            let open = |flags| -> io::Result<_> {
                let Some(file) = tree::unless_gone(tree::open(&export.root, &path, flags))? else {
                    return Ok(None);
                };
                let metadata = file.metadata()?;
                Ok((handle.inode == 0 || metadata.ino() == handle.inode)
                    .then_some((file, metadata)))
            };
            // As a path first, since another file may have the name now, and refuse `flags`.
            let found = open(OFlags::PATH)?;
            let found = if found.is_some() && flags != OFlags::PATH { open(flags)? } else { found };
            if let Some((file, metadata)) = found {
                if handle.inode != 0 && handle::generation(&file, &metadata) != handle.generation {
                    break;
                }
                return Ok(Node { export, handle, file, metadata, path });
            }
        }
        Err(Errno::STALE.into())
    }
}

/// One part of a path, and no way out of its folder.
pub(super) fn plain<'a>(name: &'a filename3<'_>) -> io::Result<&'a OsStr> {
    match name.as_ref() {
        b"" | b"." | b".." => Err(Errno::ACCESS.into()),
        name if name.contains(&b'/') || name.contains(&0) => Err(Errno::ACCESS.into()),
        name => Ok(OsStr::from_bytes(name)),
    }
}

impl<'a> Node<'a> {
    pub(super) fn child(&self, name: &OsStr) -> io::Result<Node<'a>> {
        let file = tree::open(&self.file, name.as_ref(), OFlags::PATH)?;
        let (export, metadata) = (self.export, file.metadata()?);
        export.names.lock().remember(metadata.ino(), self.metadata.ino(), name);
        let generation = handle::generation(&file, &metadata);
        let handle = Handle { inode: metadata.ino(), generation, ..self.handle };
        Ok(Node { export, handle, file, metadata, path: self.path.join(name) })
    }

    pub(super) fn regular(self) -> io::Result<Self> {
        if self.metadata.is_file() { Ok(self) } else { Err(Errno::INVAL.into()) }
    }

    pub(super) fn attributes(&self) -> fattr3 {
        self.describe(&self.metadata)
    }

    /// The state before a change is left out: another sandbox may have come between, and the guest
    /// would then go on trusting its cache.
    pub(super) fn after_change(&self) -> io::Result<wcc_data> {
        let after = post_op_attr::Some(self.describe(&self.file.metadata()?));
        Ok(wcc_data { after, ..wcc_data::default() })
    }

    fn describe(&self, file: &Metadata) -> fattr3 {
        let time = |seconds: i64, nanos: i64| nfstime3 {
            seconds: seconds.clamp(0, u32::MAX.into()) as u32,
            nseconds: nanos as u32,
        };
        fattr3 {
            type_: match FileType::from_raw_mode(file.mode()) {
                FileType::RegularFile => ftype3::NF3REG,
                FileType::Directory => ftype3::NF3DIR,
                FileType::Symlink => ftype3::NF3LNK,
                FileType::Fifo => ftype3::NF3FIFO,
                _ => ftype3::NF3SOCK,
            },
            mode: file.mode() & 0o777,
            nlink: file.nlink() as u32,
            uid: self.handle.uid,
            gid: self.handle.gid,
            size: file.len(),
            used: file.blocks() * 512,
            rdev: specdata3::default(),
            fsid: self.handle.volume,
            // The root's number changes at a restore, which the guest must not see.
            fileid: if self.handle.inode == 0 { 1 } else { file.ino() },
            atime: time(file.atime(), file.atime_nsec()),
            mtime: time(file.mtime(), file.mtime_nsec()),
            ctime: time(file.ctime(), file.ctime_nsec()),
        }
    }
}
