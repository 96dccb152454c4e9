//! Compares two guests' files by merging their sorted walks, so neither tree is held in memory.

use std::cmp::Ordering;
use std::path::Path;
use std::time::Duration;

use warren_model::{Code, Diff, Result, limits};
use warren_protocol::{Entry, EntryKind, Request};

use super::agent::Exchange;
use super::files::next_entry;
use super::{Guest, Target};

/// These two limits end a walk that a hostile guest would make endless.
const TIME_LIMIT: Duration = Duration::from_secs(15 * 60);
const TEXT_LIMIT_BYTES: usize = 32 << 20;

/// A file has changed if it was written to, even with the same bytes.
pub async fn diff(before: &Guest, after: &Guest, root: Target) -> Result<Diff> {
    let too_long = |_| {
        Code::GuestUnresponsive.because("comparing the files took too long; narrow it with `path`")
    };
    tokio::time::timeout(TIME_LIMIT, merge(before, after, root)).await.map_err(too_long)?
}

async fn merge(before: &Guest, after: &Guest, root: Target) -> Result<Diff> {
    let (mut before, mut after) =
        tokio::try_join!(Walk::start(before, &root), Walk::start(after, &root))?;
    if before.next.is_none() && after.next.is_none() {
        return Err(Code::FileNotFound.because(format!("{:?} exists on neither side", root.path)));
    }
    let mut diff = Diff::default();
    let (mut entries, mut bytes) = (0, 0);
    loop {
        let order = match (&before.next, &after.next) {
            (Some(old), Some(new)) => Path::new(&old.path).cmp(Path::new(&new.path)),
            (Some(_), None) => Ordering::Less,
            (None, Some(_)) => Ordering::Greater,
            (None, None) => return Ok(diff),
        };
        let old = if order.is_le() { before.advance().await? } else { None };
        let new = if order.is_ge() { after.advance().await? } else { None };
        let (list, path) = match (old, new) {
            (Some(old), Some(new)) if differ(&old, &new) => (&mut diff.changed, new.path),
            (Some(old), None) => (&mut diff.removed, old.path),
            (None, Some(new)) => (&mut diff.added, new.path),
            _ => continue,
        };
        if entries == limits::DIFF_ENTRIES || bytes > TEXT_LIMIT_BYTES {
            return Ok(Diff { truncated: true, ..diff });
        }
        entries += 1;
        bytes += path.len();
        list.push(path);
    }
}

/// Ignores a directory's times and size, since its contents are compared separately.
fn differ(old: &Entry, new: &Entry) -> bool {
    let identity = |entry: &Entry| (entry.kind, entry.mode, entry.uid, entry.gid);
    if new.kind == EntryKind::Directory { identity(old) != identity(new) } else { old != new }
}

struct Walk {
    exchange: Exchange,
    next: Option<Entry>,
}

impl Walk {
    /// A root that is missing is an empty walk.
    async fn start(guest: &Guest, root: &Target) -> Result<Self> {
        let mut exchange = guest.ask(&Request::Walk { root: guest.place(root.clone())? }).await?;
        let next = match next_entry(&mut exchange).await {
            Err(error) if error.code == Code::FileNotFound => None,
            first => first?,
        };
        Ok(Self { exchange, next })
    }

    async fn advance(&mut self) -> Result<Option<Entry>> {
        let following = next_entry(&mut self.exchange).await?;
        Ok(std::mem::replace(&mut self.next, following))
    }
}
