//! Copies a whole volume, or empties it.

use std::collections::HashMap;
use std::fs::{self, File, FileTimes, Metadata};
use std::io::{self, Read};
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, linkat, mkdirat, readlinkat, symlinkat};

use super::tree::{self, Entry, unless_gone};

/// Guests may be writing to `from`. Sockets and FIFOs are left out.
pub(super) fn copy(from: &File, to: &File) -> io::Result<()> {
    let mut linked = HashMap::new();
    describe_like(to, &from.metadata()?)?;
    tree::walk(from, |entry| {
        let named = |error| format!("{:?}: {error}", entry.folder_path.join(entry.name));
        copy_entry(entry, to, &mut linked)
            .map_err(|error| io::Error::other(named(error)))
            .map(ControlFlow::Continue)
    })
}

/// `linked` has the folder and name of each file with several names that has been copied.
fn copy_entry(
    entry: &Entry<'_>,
    to: &File,
    linked: &mut HashMap<u64, (PathBuf, PathBuf)>,
) -> io::Result<()> {
    let name = Path::new(entry.name);
    let open = |flags| unless_gone(tree::open(entry.folder, name, flags));
    let Some(place) = open(OFlags::PATH)? else { return Ok(()) };
    // The folder has no copy if it was something else when the walk first met it.
    let folder = unless_gone(tree::open(to, entry.folder_path, OFlags::DIRECTORY))?;
    let (Some(folder), original) = (folder, place.metadata()?) else { return Ok(()) };
    // A walk may meet a name again that was replaced meanwhile.
    if unless_gone(tree::open(&folder, name, OFlags::PATH))?.is_some() {
        return Ok(());
    }
    if original.is_dir() {
        mkdirat(&folder, name, Mode::RWXU)?;
        describe_like(&tree::open(&folder, name, OFlags::DIRECTORY)?, &original)?;
    } else if original.is_symlink() {
        symlinkat(readlinkat(&place, "", Vec::new())?, &folder, name)?;
    } else if let Some(first) = linked.get(&original.ino()).filter(|_| original.nlink() > 1) {
        linkat(tree::open(to, &first.0, OFlags::PATH)?, &first.1, &folder, name, AtFlags::empty())?;
    } else if original.is_file()
        && let Some(source) = open(OFlags::RDONLY)?
    {
        let mut copy = tree::open(&folder, name, OFlags::CREATE | OFlags::WRONLY)?;
        let original = source.metadata()?;
        // Only so far, or a file that keeps growing would never end.
        io::copy(&mut source.take(original.len()), &mut copy)?;
        describe_like(&copy, &original)?;
        if original.nlink() > 1 {
            linked.insert(original.ino(), (entry.folder_path.into(), name.into()));
        }
    }
    // Filling a folder changes its time.
    describe_like(&folder, &entry.folder.metadata()?)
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
    use std::io::Write;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_tree_deeper_than_any_path_is_copied_and_removed_and_no_link_is_followed() {
        let [root, outside, backup] = [(); 3].map(|()| tempfile::tempdir().unwrap());
        fs::write(outside.path().join("kept"), "").unwrap();
        symlink(outside.path(), root.path().join("link")).unwrap();
        let [from, to] = [&root, &backup].map(|it| File::open(it.path()).unwrap());
        let (mut path, name) = (PathBuf::new(), "n".repeat(200));
        for _ in 0..50 {
            let folder = tree::open(&from, &path, OFlags::DIRECTORY).unwrap();
            mkdirat(&folder, &name, Mode::RWXU)
                .and(mkdirat(&folder, "beside", Mode::RWXU))
                .unwrap();
            path.push(&name);
        }
        let file = path.join("file");
        tree::open(&from, &file, OFlags::CREATE | OFlags::WRONLY)
            .unwrap()
            .write_all(b"deep")
            .unwrap();

        copy(&from, &to).unwrap();
        let copied = tree::open(&to, &file, OFlags::RDONLY).unwrap();
        assert_eq!(io::read_to_string(copied).unwrap(), "deep");
        let time = |root| tree::open(root, &path, OFlags::PATH)?.metadata()?.modified();
        assert_eq!(time(&to).unwrap(), time(&from).unwrap());
        assert!(tree::open(&to, "link/kept".as_ref(), OFlags::RDONLY).is_err());

        empty(root.path()).unwrap();
        assert_eq!([root, outside].map(|it| fs::read_dir(it.path()).unwrap().count()), [0, 1]);
    }
}
