//! Merges two guests' sorted walks, so that neither tree is held in memory.

use std::cmp::Ordering;
use std::path::{Path, PathBuf};

use bytes::{Buf, Bytes};
use futures_util::TryStreamExt;
use warren_model::{Code, Result, limits};
use warren_protocol::{Entry, EntryKind, HOSTS_MARK};

use super::exclusions::Exclusions;
use super::side::Side;
use crate::guest::{ByteStream, Guest, Target};

pub(super) enum Difference {
    Added(Entry),
    Changed(Entry, Entry),
    Removed(Entry),
}

pub(super) struct Differences {
    pub before: Side,
    pub after: Side,
    root: PathBuf,
    exclusions: Exclusions,
}

impl Differences {
    pub(super) async fn start(
        before: Guest,
        after: Guest,
        root: &Target,
        exclusions: Exclusions,
    ) -> Result<Self> {
        let (before, after) =
            tokio::try_join!(Side::start(before, root), Side::start(after, root))?;
        let Some(top) = after.next.as_ref().or(before.next.as_ref()) else {
            return Err(
                Code::FileNotFound.because(format!("{:?} exists on neither side", root.path))
            );
        };
        let mut root = PathBuf::from(&top.path);
        if top.kind != EntryKind::Directory {
            root.pop();
        }
        Ok(Self { before, after, root, exclusions })
    }

    pub(super) fn relative<'a>(&self, entry: &'a Entry) -> &'a Path {
        let path = Path::new(&entry.path);
        path.strip_prefix(&self.root).unwrap_or(path)
    }

    pub(super) async fn next(&mut self) -> Result<Option<Difference>> {
        loop {
            let order = match (&self.before.next, &self.after.next) {
                (Some(old), Some(new)) => Path::new(&old.path).cmp(Path::new(&new.path)),
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
                (None, None) => return Ok(None),
            };
            let old = if order.is_le() { self.before.advance().await? } else { None };
            let new = if order.is_ge() { self.after.advance().await? } else { None };
            if old == new || new.iter().chain(&old).any(|entry| self.is_excluded(entry)) {
                continue;
            }
            return Ok(Some(match (old, new) {
                (Some(old), Some(new)) if self.differ(&old, &new).await? => {
                    Difference::Changed(old, new)
                }
                (Some(old), None) => Difference::Removed(old),
                (None, Some(new)) => Difference::Added(new),
                _ => continue,
            }));
        }
    }

    fn is_excluded(&self, entry: &Entry) -> bool {
        // Every launch writes the sandbox's own identity in these.
        matches!(entry.path.as_str(), "/etc/hostname" | "/etc/machine-id")
            || self.exclusions.cover(Path::new(&entry.path), self.relative(entry))
    }

    /// For entries whose metadata is not the same. Times alone are no difference.
    async fn differ(&self, old: &Entry, new: &Entry) -> Result<bool> {
        let identity = |entry: &Entry| (entry.kind, entry.mode, entry.uid, entry.gid);
        if identity(old) != identity(new) || old.link_target != new.link_target {
            return Ok(true);
        }
        let comparing = async {
            if new.path == "/etc/hosts" {
                let (old, new) =
                    tokio::try_join!(hosts(&self.before, old), hosts(&self.after, new))?;
                return Ok(old != new || new.is_none());
            }
            if old.size != new.size {
                return Ok(true);
            }
            let (old, new) = tokio::try_join!(self.before.open(old), self.after.open(new))?;
            streams_differ(old, new).await
        };
        match new.kind {
            EntryKind::File => comparing.await.or_else(|error: warren_model::Error| {
                // A running sandbox has just replaced it, or its name is not UTF-8.
                let is_gone = matches!(error.code, Code::FileNotFound | Code::FileConflict);
                is_gone.then_some(true).ok_or(error)
            }),
            _ => Ok(false),
        }
    }
}

/// The hosts file, without the line that names the sandbox itself.
async fn hosts(side: &Side, file: &Entry) -> Result<Option<Vec<u8>>> {
    Ok(side.read(file, limits::PATCHED_FILE_BYTES).await?.map(|text| {
        let lines = text.split_inclusive(|byte| *byte == b'\n');
        let others = lines.filter(|line| !line.trim_ascii_end().ends_with(HOSTS_MARK.as_bytes()));
        others.flatten().copied().collect()
    }))
}

async fn streams_differ(mut left: ByteStream, mut right: ByteStream) -> Result<bool> {
    let (mut a, mut b) = (Bytes::new(), Bytes::new());
    loop {
        for (piece, stream) in [(&mut a, &mut left), (&mut b, &mut right)] {
            if piece.is_empty() {
                *piece = stream.try_next().await?.unwrap_or_default();
            }
        }
        let length = a.len().min(b.len());
        if length == 0 || a[..length] != b[..length] {
            return Ok(a != b);
        }
        a.advance(length);
        b.advance(length);
    }
}
