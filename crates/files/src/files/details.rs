//! Describes files in full: owner names, resolved symlink targets and extended attributes.

use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};

use rustix::fs::{getxattr, listxattr};
use warren_protocol::{Details, Reply, UserPath};

use super::listing::unless_gone;
use super::{describe, directory_entry, locate};
use crate::connection::Connection;
use crate::failure::{Context, Result};
use crate::users::Names;

/// As much as ext4 holds for one file. Larger names and values are left out.
const ATTRIBUTE_BYTES: usize = 4096;

pub fn describe_fully(host: &Connection, file: &UserPath, depth: u32) -> Result<()> {
    let (root, names, mut batch) = (locate(file)?, Names::read(), host.batch());
    let mut send = |path: &Path, metadata: &Metadata| {
        batch.push(&Reply::Details(details(path, metadata, &names).into()))
    };
    // A stack: the next path to visit is last.
    let mut pending = Vec::new();
    if depth == 0 {
        send(&root, &fs::symlink_metadata(&root).context(root.display())?)?;
    } else {
        directory_entry(&root)?;
        pending.extend(children(&root)?.into_iter().rev().map(|path| (path, 1)));
    }
    while let Some((path, level)) = pending.pop() {
        let Some(metadata) = unless_gone(fs::symlink_metadata(&path), &path)? else { continue };
        send(&path, &metadata)?;
        if metadata.is_dir() && level < depth {
            pending.extend(children(&path)?.into_iter().rev().map(|path| (path, level + 1)));
        }
    }
    batch.finish(&Reply::Done)
}

/// A directory's entries, sorted by name. Empty if the directory has been removed.
pub(super) fn children(directory: &Path) -> Result<Vec<PathBuf>> {
    let entries = unless_gone(fs::read_dir(directory), directory)?.into_iter().flatten();
    let paths = entries.map(|entry| entry.map(|entry| entry.path()));
    let mut paths = paths.collect::<std::io::Result<Vec<_>>>().context(directory.display())?;
    paths.sort_unstable();
    Ok(paths)
}

pub(super) fn details(path: &Path, metadata: &Metadata, names: &Names) -> Details {
    let entry = describe(path, metadata);
    let end = metadata.is_symlink().then(|| fs::canonicalize(path).ok()).flatten();
    let value = |name: String| {
        let mut value = [0; ATTRIBUTE_BYTES];
        let length = getxattr(path, &name, &mut value).ok()?;
        Some((name, str::from_utf8(&value[..length]).ok()?.to_owned()))
    };
    Details {
        owner: names.user(entry.uid),
        group: names.group(entry.gid),
        target: end.and_then(|end| Some(describe(&end, &fs::metadata(&end).ok()?))),
        attributes: attribute_names(path).into_iter().filter_map(value).collect(),
        entry,
    }
}

/// The names of a file's `user.` xattrs.
pub(super) fn attribute_names(path: &Path) -> Vec<String> {
    let mut list = [0; ATTRIBUTE_BYTES];
    let length = listxattr(path, &mut list).unwrap_or(0);
    let names = list[..length].split(|byte| *byte == 0).flat_map(str::from_utf8);
    names.filter(|name| name.starts_with("user.")).map(String::from).collect()
}
