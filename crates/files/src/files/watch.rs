//! Watches directories with inotify. The kernel queues events until they are read, so a polled
//! watcher needs no thread.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use warren_protocol::{Change, ChangeKind, Failure, FailureKind, Reply, Watch};

use super::details::{children, details};
use super::{directory_entry, locate};
use crate::connection::{Batch, Connection};
use crate::failure::{Context, Result, failure};
use crate::kernel;
use crate::users::Names;

/// The kernel allows 128 inotify instances, and streaming watches need some of them.
const MAX_WATCHERS: usize = 100;
/// The most events in one report. It matches the kernel's queue, so only a sustained flood hits it.
const MAX_EVENTS: usize = 16_384;
const KINDS: [(WatchFlags, ChangeKind); 5] = [
    (WatchFlags::CREATE.union(WatchFlags::MOVED_TO), ChangeKind::Created),
    (WatchFlags::MODIFY, ChangeKind::Written),
    (WatchFlags::DELETE, ChangeKind::Removed),
    (WatchFlags::MOVED_FROM, ChangeKind::MovedAway),
    (WatchFlags::ATTRIB, ChangeKind::MetadataChanged),
];

pub fn follow(host: &Connection, watch: &Watch) -> Result<()> {
    let mut watcher = Watcher::new(watch)?;
    host.reply(&Reply::Ready)?;
    loop {
        let mut waits = [
            PollFd::new(&watcher.queue, PollFlags::IN),
            PollFd::new(&host.socket, PollFlags::RDHUP),
        ];
        kernel::poll(&mut waits, None).context("a watch")?;
        host.check_peer()?;
        let mut batch = host.batch();
        watcher.report(&mut batch)?;
        batch.send()?;
    }
}

#[derive(Default)]
pub struct Watchers(Mutex<BTreeMap<String, Arc<Mutex<Watcher>>>>);

impl Watchers {
    pub fn add(&self, id: String, watch: &Watch) -> Result<()> {
        let watcher = Watcher::new(watch)?;
        let mut watchers = self.0.lock();
        if watchers.len() >= MAX_WATCHERS {
            let message = format!("the sandbox has {MAX_WATCHERS} watchers; stop some");
            return Err(failure(FailureKind::TooManyCommands, message));
        }
        watchers.insert(id, Arc::new(Mutex::new(watcher)));
        Ok(())
    }

    pub fn report(&self, host: &Connection, id: &str) -> Result<()> {
        let watcher = self.0.lock().get(id).cloned().ok_or_else(|| missing(id))?;
        let mut batch = host.batch();
        watcher.lock().report(&mut batch)?;
        batch.finish(&Reply::Done)
    }

    pub fn remove(&self, id: &str) -> Result<()> {
        self.0.lock().remove(id).map(drop).ok_or_else(|| missing(id))
    }
}

fn missing(id: &str) -> Failure {
    failure(FailureKind::FileNotFound, format_args!("there is no watcher {id:?}"))
}

fn overflow() -> Failure {
    failure(
        FailureKind::TooManyCommands,
        "changes came faster than they were read, and some are lost",
    )
}

struct Watcher {
    queue: OwnedFd,
    root: PathBuf,
    recursive: bool,
    detailed: bool,
    /// The watched directories, by inotify watch descriptor.
    directories: BTreeMap<i32, PathBuf>,
}

impl Watcher {
    fn new(&Watch { ref directory, recursive, detailed }: &Watch) -> Result<Self> {
        let root = locate(directory)?;
        directory_entry(&root)?;
        let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        let (queue, directories) = (queue.context("a new watch")?, BTreeMap::new());
        let mut watcher = Self { queue, root: root.clone(), recursive, detailed, directories };
        watcher.enter(root, &mut |_, _| ())?;
        Ok(watcher)
    }

    /// Watches a directory and, if recursive, its subtree, passing existing entries to `found`.
    fn enter(&mut self, top: PathBuf, found: &mut impl FnMut(&Path, ChangeKind)) -> Result<()> {
        let wanted = KINDS.iter().fold(WatchFlags::ONLYDIR, |all, (flags, _)| all | *flags);
        let mut pending = vec![top];
        while let Some(directory) = pending.pop() {
            let number = match inotify::add_watch(&self.queue, &directory, wanted) {
                Err(Errno::NOENT | Errno::NOTDIR) => continue,
                Err(Errno::NOSPC) => {
                    let message = "there are too many directories to watch";
                    return Err(failure(FailureKind::TooManyCommands, message));
                }
                added => added.context(directory.display())?,
            };
            for child in if self.recursive { children(&directory)? } else { Vec::new() } {
                let Ok(metadata) = fs::symlink_metadata(&child) else { continue };
                found(&child, ChangeKind::Created);
                if metadata.is_dir() {
                    pending.push(child);
                } else if metadata.is_file() && metadata.len() > 0 {
                    found(&child, ChangeKind::Written);
                }
            }
            self.directories.insert(number, directory);
        }
        Ok(())
    }

    fn leave(&mut self, top: &Path) {
        for (number, _) in self.directories.extract_if(.., |_, path| path.starts_with(top)) {
            let _ = inotify::remove_watch(&self.queue, number);
        }
    }

    fn report(&mut self, batch: &mut Batch<'_>) -> Result<()> {
        let names = self.detailed.then(Names::read);
        for (path, kind) in self.changes()? {
            let describe = |names| Some(details(&path, &fs::symlink_metadata(&path).ok()?, names));
            let relative = path.strip_prefix(&self.root).unwrap_or(&path).to_string_lossy().into();
            let details = names.as_ref().and_then(describe);
            batch.push(&Reply::Change(Change { path: relative, kind, details }.into()))?;
        }
        Ok(())
    }

    fn changes(&mut self) -> Result<Vec<(PathBuf, ChangeKind)>> {
        let mut changes = Vec::new();
        for (number, flags, name) in self.events()? {
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                return Err(overflow());
            } else if flags.contains(ReadFlags::IGNORED) {
                self.directories.remove(&number);
            }
            let kind = KINDS.iter().find(|(own, _)| own.bits() & flags.bits() != 0);
            let (Some(directory), Some(name), Some(&(_, kind))) =
                (self.directories.get(&number), name, kind)
            else {
                continue;
            };
            let path = directory.join(name);
            changes.push((path.clone(), kind));
            match kind {
                _ if !self.recursive || !flags.contains(ReadFlags::ISDIR) => {}
                // Entries made in a new directory before its watch was added raised no event.
                ChangeKind::Created => {
                    self.enter(path, &mut |path, kind| {
                        changes.extend((changes.len() <= MAX_EVENTS).then(|| (path.into(), kind)));
                    })?;
                    if changes.len() > MAX_EVENTS {
                        return Err(overflow());
                    }
                }
                ChangeKind::MovedAway => self.leave(&path),
                _ => {}
            }
        }
        Ok(changes)
    }

    fn events(&self) -> Result<Vec<(i32, ReadFlags, Option<PathBuf>)>> {
        let (mut buffer, mut events) = ([MaybeUninit::uninit(); 16 << 10], Vec::new());
        let mut reader = inotify::Reader::new(&self.queue, &mut buffer);
        while events.len() < MAX_EVENTS || !reader.is_buffer_empty() {
            let event = match reader.next() {
                Err(Errno::AGAIN) => break,
                event => event.context("a watch")?,
            };
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).into());
            events.push((event.wd(), event.events(), name));
        }
        Ok(events)
    }
}
