//! The file system: one folder, which cannot be listed, with a file for any name that is looked up.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyOpen,
    Request,
};
use parking_lot::Mutex;
use warren_store::PAGE;

use crate::image::{Image, Read};
use crate::requester::Requester;

/// Nothing here ever changes.
const TTL: Duration = Duration::from_secs(u32::MAX as u64);
/// How much the kernel reads around a page that a guest has touched.
const READ_AROUND_BYTES: u32 = 64 << 10;
/// QEMU insists on opening its memory for writing. Linux clears the set-user-ID bit before it lets
/// a write reach the page cache, and this file system refuses to change a mode, so writes fail.
const MODE: u16 = 0o4444;

/// The name has the size, so that opening a file reads nothing and never waits.
pub fn file_name(checkpoint: &str, bytes: u64) -> String {
    format!("guest-memory@{checkpoint}@{bytes}")
}

fn parse(name: &OsStr) -> Option<(&str, u64)> {
    let (checkpoint, bytes) = name.to_str()?.strip_prefix("guest-memory@")?.split_once('@')?;
    Some((checkpoint, bytes.parse().ok()?))
}

pub(crate) struct Images {
    store: PathBuf,
    files: Mutex<Files>,
    /// Gets a file's name when its last user has closed it.
    closed: mpsc::Sender<OsString>,
}

#[derive(Default)]
struct Files {
    inodes: HashMap<OsString, INodeNo>,
    by_inode: HashMap<INodeNo, File>,
    made: u64,
}

struct File {
    name: OsString,
    checkpoint: String,
    bytes: u64,
    lookups: u64,
    opens: u64,
    /// Present while the file is open.
    image: Option<Arc<Image>>,
}

impl Images {
    pub(crate) fn new(store: &Path, closed: mpsc::Sender<OsString>) -> Self {
        Self { store: store.into(), files: Mutex::default(), closed }
    }
}

fn attributes(ino: INodeNo, size: u64) -> FileAttr {
    let (time, is_root) = (SystemTime::UNIX_EPOCH, ino == INodeNo::ROOT);
    FileAttr {
        ino,
        size,
        blocks: 0,
        atime: time,
        mtime: time,
        ctime: time,
        crtime: time,
        kind: if is_root { FileType::Directory } else { FileType::RegularFile },
        perm: if is_root { 0o100 } else { MODE },
        nlink: 1,
        uid: 0,
        gid: 0,
        rdev: 0,
        blksize: PAGE as u32,
        flags: 0,
    }
}

impl Filesystem for Images {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let _ = config.set_max_readahead(READ_AROUND_BYTES);
        // Or the reads that wait for one download would hold up every other VM's.
        let _ = config.set_max_background(u16::MAX);
        let _ = config.set_congestion_threshold(u16::MAX);
        Ok(())
    }

    fn lookup(&self, request: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let Some((checkpoint, bytes)) = parse(name).filter(|_| request.uid() == Some(0)) else {
            return reply.error(Errno::ENOENT);
        };
        let Files { inodes, by_inode, made } = &mut *self.files.lock();
        let inode = *inodes.entry(name.into()).or_insert_with(|| {
            *made += 1;
            INodeNo(INodeNo::ROOT.0 + *made)
        });
        let (name, checkpoint) = (name.into(), checkpoint.into());
        let new = File { name, checkpoint, bytes, lookups: 0, opens: 0, image: None };
        by_inode.entry(inode).or_insert(new).lookups += 1;
        reply.entry(&TTL, &attributes(inode, bytes), Generation(0));
    }

    fn forget(&self, _: &Request, inode: INodeNo, lookups: u64) {
        let Files { inodes, by_inode, .. } = &mut *self.files.lock();
        let Some(file) = by_inode.get_mut(&inode) else { return };
        file.lookups = file.lookups.saturating_sub(lookups);
        if file.lookups == 0 {
            inodes.remove(&file.name);
            by_inode.remove(&inode);
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let bytes = self.files.lock().by_inode.get(&inode).map_or(0, |file| file.bytes);
        reply.attr(&TTL, &attributes(inode, bytes));
    }

    fn open(&self, _: &Request, inode: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let mut files = self.files.lock();
        let Some(file) = files.by_inode.get_mut(&inode) else { return reply.error(Errno::ENOENT) };
        file.opens += 1;
        let new = || Arc::new(Image::new(&self.store, &file.checkpoint));
        let image = file.image.get_or_insert_with(new).clone();
        drop(files);
        reply.opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE);
        image.open();
    }

    fn release(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let unused = self.files.lock().by_inode.get_mut(&inode).and_then(|file| {
            file.opens = file.opens.saturating_sub(1);
            Some((file.name.clone(), file.image.take_if(|_| file.opens == 0)?))
        });
        reply.ok();
        if let Some((name, _image)) = unused {
            let _ = self.closed.send(name);
        }
    }

    fn read(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let file = self.files.lock().by_inode.get(&inode).map(|it| (it.image.clone(), it.bytes));
        let Some((Some(image), file_bytes)) = file else { return reply.error(Errno::EBADF) };
        let bytes = file_bytes.saturating_sub(offset).min(size.into()) as usize;
        if !offset.is_multiple_of(PAGE as u64) || !bytes.is_multiple_of(PAGE) {
            return reply.error(Errno::EINVAL);
        }
        let (first, requester) = ((offset / PAGE as u64) as u32, Requester::of(request));
        image.serve(Read { first, bytes, requester, reply });
    }
}
