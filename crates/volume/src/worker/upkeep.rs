//! Copies a whole volume, or empties it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, FileTimes, Metadata};
use std::io::{self, Read};
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::tree::{self, Entry, unless_gone};

/// Guests may be writing to `from`. Sockets and FIFOs are left out.
pub(super) fn copy(from: &File, to: &Path) -> io::Result<()> {
    let (mut linked, mut folders) = (HashMap::new(), vec![(to.to_owned(), from.metadata()?)]);
    tree::walk(from, |entry| {
        let path = entry.folder_path.join(entry.name);
        copy_entry(entry, to.join(&path), &mut linked, &mut folders)
            .map_err(|error| io::Error::other(format!("{path:?}: {error}")))
            .map(ControlFlow::Continue)
    })?;
    // Last, since filling a folder changes its time.
    folders.iter().try_for_each(|(path, original)| describe_like(&File::open(path)?, original))
}

fn copy_entry(
    entry: &Entry<'_>,
    target: PathBuf,
    linked: &mut HashMap<u64, PathBuf>,
    folders: &mut Vec<(PathBuf, Metadata)>,
) -> io::Result<()> {
    let open = |flags| unless_gone(tree::open(entry.folder, entry.name.as_ref(), flags));
    let Some(place) = open(OFlags::PATH)? else { return Ok(()) };
    let original = place.metadata()?;
    if original.is_dir() {
        fs::create_dir_all(&target)?;
        folders.push((target, original));
    } else if original.is_symlink() {
        let text = rustix::fs::readlinkat(&place, "", Vec::new())?;
        symlink(OsStr::from_bytes(text.as_bytes()), target)?;
    } else if let Some(first) = linked.get(&original.ino()).filter(|_| original.nlink() > 1) {
        fs::hard_link(first, target)?;
    } else if original.is_file()
        && let Some(source) = open(OFlags::RDONLY)?
    {
        let (mut copy, original) = (File::create(&target)?, source.metadata()?);
        // Only so far, or a file that keeps growing would never end.
        io::copy(&mut source.take(original.len()), &mut copy)?;
        describe_like(&copy, &original)?;
        linked.extend((original.nlink() > 1).then_some((original.ino(), target)));
    }
    Ok(())
}

fn describe_like(copy: &File, original: &Metadata) -> io::Result<()> {
    copy.set_permissions(original.permissions())?;
    copy.set_times(FileTimes::new().set_modified(original.modified()?))
}

/// Each folder is moved to the top before it is entered, so no tree is too deep to remove.
pub(super) fn empty(root: &Path) -> io::Result<()> {
    let (prefix, mut moved) = (u64::from_ne_bytes(warren_model::random_bytes()), 0_u64);
    let mut pending = vec![root.to_owned()];
    while let Some(folder) = pending.pop() {
        let entries = fs::read_dir(&folder)?.collect::<io::Result<Vec<_>>>()?;
        for entry in entries {
            if entry.file_type()?.is_dir() {
                moved += 1;
                pending.push(root.join(format!("{prefix}-{moved}")));
                fs::rename(entry.path(), &pending[pending.len() - 1])?;
            } else {
                fs::remove_file(entry.path())?;
            }
        }
        if folder != root {
            fs::remove_dir(folder)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_deeper_than_any_path_is_removed_and_no_link_is_followed() {
        let [root, outside] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        fs::write(outside.path().join("kept"), "").unwrap();
        symlink(outside.path(), root.path().join("link")).unwrap();
        let (mut folder, name) = (File::open(root.path()).unwrap(), "n".repeat(200));
        for _ in 0..50 {
            rustix::fs::mkdirat(&folder, &name, rustix::fs::Mode::RWXU).unwrap();
            folder = tree::open(&folder, name.as_ref(), OFlags::DIRECTORY).unwrap();
        }
        empty(root.path()).unwrap();
        assert_eq!([root, outside].map(|it| fs::read_dir(it.path()).unwrap().count()), [0, 1]);
    }
}
