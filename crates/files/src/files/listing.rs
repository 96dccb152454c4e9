//! Lists and walks directories. An entry that is removed during the listing is skipped.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use warren_protocol::{Reply, UserPath};

use super::{Listings, describe, locate};
use crate::connection::Connection;
use crate::failure::{Context, Result};

pub fn list(
    host: &Connection,
    listings: &Listings,
    directory: &UserPath,
    after: Option<&str>,
    limit: u32,
) -> Result<()> {
    let directory = locate(directory)?;
    let mut batch = host.batch();
    for name in listings.page(&directory, after, limit as usize).context(directory.display())? {
        let path = directory.join(name);
        if let Some(metadata) = unless_gone(fs::symlink_metadata(&path), &path)? {
            batch.push(&Reply::Entry(describe(&path, &metadata)))?;
        }
    }
    batch.finish(&Reply::Done)
}

pub fn walk(host: &Connection, root: &UserPath) -> Result<()> {
    let mut batch = host.batch();
    visit(&locate(root)?, |path, metadata| batch.push(&Reply::Entry(describe(path, metadata))))?;
    batch.finish(&Reply::Done)
}

/// Calls `each` for `root` and all beneath it on the same file system, in the order of the paths
/// as sent. Only a link at `root` itself is followed.
pub(super) fn visit(
    root: &Path,
    mut each: impl FnMut(&Path, &Metadata) -> Result<()>,
) -> Result<()> {
    let top = fs::metadata(root).context(root.display())?;
    each(root, &top)?;
    // A stack. Distinct non-UTF-8 names can be equal after lossy conversion, so such paths are
    // visited together, and their children are sorted together.
    let mut pending = Vec::new();
    if top.is_dir() {
        add_children(&[root.to_owned()], &mut pending)?;
    }
    while let Some(mut next) = pending.pop() {
        let mut directories = Vec::new();
        loop {
            let (sent, path) = next;
            match unless_gone(fs::symlink_metadata(&path), &path)? {
                Some(found) if !found.is_dir() => each(&path, &found)?,
                Some(found) if found.dev() == top.dev() => {
                    each(&path, &found)?;
                    directories.push(path);
                }
                _ => {}
            }
            let Some(alike) = pending.pop_if(|(other, _)| *other == sent) else { break };
            next = alike;
        }
        add_children(&directories, &mut pending)?;
    }
    Ok(())
}

fn add_children(directories: &[PathBuf], pending: &mut Vec<(String, PathBuf)>) -> Result<()> {
    let before = pending.len();
    for directory in directories {
        for child in unless_gone(fs::read_dir(directory), directory)?.into_iter().flatten() {
            let path = child.context(directory.display())?.path();
            pending.push((path.to_string_lossy().into_owned(), path));
        }
    }
    pending[before..].sort_unstable_by(|a, b| b.0.cmp(&a.0));
    Ok(())
}

pub(super) fn unless_gone<T>(result: io::Result<T>, path: &Path) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some).context(path.display()),
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn a_walk_is_in_the_order_of_the_paths_as_sent_and_follows_no_link() {
        let root = tempfile::tempdir().unwrap();
        for path in [&b"a/z"[..], b"a.b", b"a b", b"\xfe/b", b"\xff/a", b"\xff/c", "😀".as_bytes()]
        {
            fs::create_dir_all(root.path().join(OsStr::from_bytes(path))).unwrap();
        }
        std::os::unix::fs::symlink(".", root.path().join("loop")).unwrap();
        let mut sent = Vec::new();
        visit(root.path(), |path, metadata| {
            sent.push(PathBuf::from(describe(path, metadata).path));
            Ok(())
        })
        .unwrap();
        assert_eq!(sent.len(), 12);
        assert!(sent.is_sorted(), "{sent:?}");
    }
}
