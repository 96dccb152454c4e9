//! Holds a volume to its size. All its writers, on any node, share one count in a locked file.
//!
//! The count rises before each write and is not lowered by a removal, so it errs on the high side.
//! The volume is measured again only when that matters.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use rustix::fs::{AtFlags, FileType, statat};
use rustix::io::Errno;
use warren_files::volume::NAME_BYTES;

use super::tree;

/// Of the file system, volumes leave this much free, or a tenth if that is less.
const RESERVE_BYTES: u64 = 1 << 30;

pub(super) struct Space {
    /// `None` for a reader. The file's lock keeps out other processes, and this one other threads.
    count: Option<Mutex<File>>,
    pub size: u64,
}

struct Count {
    bytes: u64,
    /// Nothing has been added or removed since it was measured.
    is_exact: bool,
}

impl Space {
    pub(super) fn new(count: Option<File>, size: u64) -> Self {
        Self { count: count.map(Mutex::new), size }
    }

    pub(super) fn is_writable(&self) -> bool {
        self.count.is_some()
    }

    /// Call it before storing a little more. A measurement that comes between forgets it.
    pub(super) fn take(&self, root: &File, bytes: u64) -> io::Result<()> {
        require_host_room(root, bytes)?;
        self.update(root, |count| self.add(root, count, bytes))?
    }

    /// Runs `change`, which makes `file` at most `length` long, and may store `written` bytes even
    /// if the file does not grow. No other writer and no measurement can come between.
    pub(super) fn extend(
        &self,
        root: &File,
        file: &File,
        (length, written): (u64, u64),
        change: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        require_host_room(root, written)?;
        self.update(root, |count| {
            let growth = length.saturating_sub(file.metadata()?.len());
            Ok(self.add(root, count, growth)?.and_then(|()| change()))
        })?
    }

    /// A refusal is the inner error, since the count is worth storing even then.
    fn add(&self, root: &File, count: &mut Count, bytes: u64) -> io::Result<io::Result<()>> {
        if bytes == 0 {
            return Ok(Ok(()));
        }
        if count.bytes.saturating_add(bytes) > self.size && !count.is_exact {
            *count = measure(root)?;
        }
        if count.bytes.saturating_add(bytes) > self.size {
            return Ok(Err(io::Error::new(ErrorKind::StorageFull, "the volume is full")));
        }
        *count = Count { bytes: count.bytes + bytes, is_exact: false };
        Ok(Ok(()))
    }

    /// Call it after anything that may have freed space.
    pub(super) fn note_removal(&self, root: &File) -> io::Result<()> {
        self.update(root, |count| {
            count.is_exact = false;
            Ok(())
        })
    }

    /// A reader has none.
    pub(super) fn free_bytes(&self, root: &File) -> io::Result<u64> {
        if !self.is_writable() {
            return Ok(0);
        }
        let used = self.update(root, |count| {
            if !count.is_exact {
                *count = measure(root)?;
            }
            Ok(count.bytes)
        })?;
        Ok(self.size.saturating_sub(used).min(host_free_bytes(root)?))
    }

    fn update<T>(
        &self,
        root: &File,
        change: impl FnOnce(&mut Count) -> io::Result<T>,
    ) -> io::Result<T> {
        let file = self.count.as_ref().ok_or(Errno::ROFS)?.lock();
        file.lock()?;
        let updating = || {
            let mut stored = [0; 9];
            let mut count = match file.read_at(&mut stored, 0)? {
                9 => {
                    let [is_exact, bytes @ ..] = stored;
                    Count { bytes: u64::from_le_bytes(bytes), is_exact: is_exact == 1 }
                }
                // A new volume has no count yet, and nor has one from a backup.
                _ => measure(root)?,
            };
            let outcome = change(&mut count)?;
            file.write_all_at(
                &[&[count.is_exact.into()][..], &count.bytes.to_le_bytes()].concat(),
                0,
            )?;
            Ok(outcome)
        };
        let outcome = updating();
        file.unlock().and(outcome)
    }
}

fn require_host_room(root: &File, bytes: u64) -> io::Result<()> {
    let fits = bytes <= host_free_bytes(root)?;
    fits.then_some(())
        .ok_or_else(|| io::Error::new(ErrorKind::StorageFull, "the host's disk is full"))
}

fn host_free_bytes(root: &File) -> io::Result<u64> {
    let disk = rustix::fs::fstatvfs(root)?;
    let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
    Ok(bytes(disk.f_bavail).saturating_sub(RESERVE_BYTES.min(bytes(disk.f_blocks) / 10)))
}

/// Holes count too, since filling one does not lengthen its file. So does a folder that has grown,
/// since emptying one may not shrink it.
fn measure(root: &File) -> io::Result<Count> {
    let mut bytes = root.metadata()?.len().saturating_sub(NAME_BYTES);
    let mut linked = std::collections::HashSet::new();
    tree::walk(root, |entry| {
        if let Some(file) =
            tree::unless_gone(statat(entry.folder, entry.name, AtFlags::SYMLINK_NOFOLLOW))?
        {
            let length = file.st_size as u64;
            bytes = bytes.saturating_add(match FileType::from_raw_mode(file.st_mode) {
                FileType::RegularFile if file.st_nlink == 1 || linked.insert(file.st_ino) => {
                    NAME_BYTES + length
                }
                FileType::Directory => NAME_BYTES.max(length),
                _ => NAME_BYTES,
            });
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(Count { bytes, is_exact: true })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writers_share_one_limit_and_get_back_what_is_removed() {
        let (home, size) = (tempfile::tempdir().unwrap(), 100 * NAME_BYTES);
        let (files, usage) = (home.path().join("files"), home.path().join("usage"));
        std::fs::create_dir(&files).and(std::fs::write(&usage, "")).unwrap();
        let open = || File::options().read(true).write(true).open(&usage).unwrap();
        let ([one, other], root) =
            ([(); 2].map(|()| Space::new(Some(open()), size)), File::open(&files).unwrap());

        one.take(&root, 61 * NAME_BYTES).unwrap();
        File::create(files.join("sparse")).unwrap().set_len(60 * NAME_BYTES).unwrap();
        std::fs::hard_link(files.join("sparse"), files.join("link")).unwrap();
        assert_eq!(
            other.take(&root, 39 * NAME_BYTES + 1).unwrap_err().kind(),
            ErrorKind::StorageFull
        );
        assert_eq!(other.free_bytes(&root).unwrap(), 38 * NAME_BYTES);

        std::fs::write(files.join("sparse"), "").unwrap();
        one.note_removal(&root).unwrap();
        other.take(&root, 98 * NAME_BYTES).unwrap();
        assert!(Space::new(None, size).take(&root, 1).is_err());
    }

    #[test]
    fn of_writers_that_each_ask_for_most_of_a_volume_at_once_one_gets_it() {
        let (home, size) = (tempfile::tempdir().unwrap(), 100 * NAME_BYTES);
        let (space, root) =
            (Space::new(Some(tempfile::tempfile().unwrap()), size), File::open(&home).unwrap());
        let grow = |name: &str| {
            let (file, length) = (File::create(home.path().join(name)).unwrap(), size * 3 / 4);
            space.extend(&root, &file, (length, 0), || {
                std::thread::sleep(std::time::Duration::from_millis(20));
                file.set_len(length)
            })
        };
        let granted = std::thread::scope(|scope| {
            let writers = ["a", "b", "c"].map(|name| scope.spawn(move || grow(name).is_ok()));
            writers.map(|it| it.join().unwrap())
        });
        assert_eq!(granted.iter().filter(|it| **it).count(), 1);

        let beyond_the_host = (0, u64::MAX);
        let refusal = space.extend(&root, &root, beyond_the_host, || Ok(())).unwrap_err();
        assert_eq!(refusal.to_string(), "the host's disk is full");
    }
}
