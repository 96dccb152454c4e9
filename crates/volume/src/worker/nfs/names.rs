//! From an inode's number to a path. Only root can open a file by its number, so we remember the
//! names that the guest has used, and search the volume for any other.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::ops::ControlFlow::{Break, Continue};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::fs::OFlags;

use crate::worker::tree;

/// For each of the two maps. Together they take about 25 MB.
const KEPT: usize = 125_000;
/// No path can have more parts. Stale entries may form a circle.
const DEPTH: usize = 2048;

pub(super) struct Names {
    root: u64,
    /// The folder and name of each inode that the guest has used. Any may be out of date.
    known: HashMap<u64, (u64, OsString)>,
    /// The same, for those that the last search went past.
    passed: HashMap<u64, (u64, OsString)>,
}

impl Names {
    pub(super) fn new(root: u64) -> Self {
        Self { root, known: HashMap::new(), passed: HashMap::new() }
    }

    pub(super) fn remember(&mut self, inode: u64, folder: u64, name: &OsStr) {
        if self.known.len() >= KEPT {
            self.known.clear();
        }
        self.known.insert(inode, (folder, name.into()));
    }

    pub(super) fn recall(&self, mut inode: u64) -> Option<PathBuf> {
        let mut names = Vec::new();
        while inode != self.root {
            let place = self.known.get(&inode).or_else(|| self.passed.get(&inode));
            let (folder, name) = place.filter(|_| names.len() < DEPTH)?;
            names.push(name);
            inode = *folder;
        }
        Some(names.into_iter().rev().collect())
    }

    /// Remembers all that it passes, since one miss is seldom alone: a new server knows nothing.
    pub(super) fn search(&mut self, root: &File, inode: u64) -> io::Result<Option<PathBuf>> {
        let mut found = None;
        self.passed.clear();
        tree::walk(root, |entry| {
            let (place, has_room) =
                (|| (entry.folder_inode, entry.name.into()), self.passed.len() < KEPT);
            if let Some(known) = self.known.get_mut(&entry.inode) {
                *known = place();
            } else if has_room {
                self.passed.insert(entry.inode, place());
            }
            if entry.inode == inode {
                found = Some(entry.folder_path.join(entry.name));
            }
            Ok(if found.is_some() && !has_room { Break(()) } else { Continue(()) })
        })?;
        let (mut path, mut folder) = (PathBuf::new(), self.root);
        for name in found.iter().flatten() {
            path.push(name);
            let Some(file) = tree::unless_gone(tree::open(root, &path, OFlags::PATH))? else {
                break;
            };
            let inode = file.metadata()?.ino();
            self.remember(inode, std::mem::replace(&mut folder, inode), name);
        }
        Ok(found)
    }
}
