//! Creates a file or folder atomically.
//!
//! Work happens in `NAME.partial`, which is also the lock: whoever holds it may sweep what an
//! interrupted run left there.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// A private folder to work in, removed on drop.
pub(crate) struct Staging {
    dir: PathBuf,
    _lock: File,
}

/// Unless `out` exists, has `make` create [`Staging::result`], and moves that durably to `out`.
pub(crate) fn make_once(out: &Path, make: impl FnOnce(&Staging) -> Result<()>) -> Result<()> {
    let out = std::path::absolute(out)?;
    let parent = out.parent().context("the root folder cannot be replaced")?;
    let dir = out.with_added_extension("partial");
    if out.exists() && !dir.exists() {
        return Ok(());
    }
    let staging = fs::create_dir_all(parent)
        .and_then(|()| Staging::claim(dir))
        .with_context(|| format!("cannot work in {}; it must be writable", parent.display()))?;
    if out.exists() {
        return Ok(());
    }
    make(&staging)?;
    seal(&staging.result())
        .and_then(|()| fs::rename(staging.result(), &out))
        .and_then(|()| File::open(parent)?.sync_all())
        .with_context(|| format!("cannot save {}", out.display()))
}

impl Staging {
    pub(crate) fn result(&self) -> PathBuf {
        self.path("result")
    }

    /// An absolute path for a scratch file or folder.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    fn claim(dir: PathBuf) -> io::Result<Self> {
        loop {
            // Sweeping would empty whatever it points to.
            if dir.is_symlink() {
                return Err(io::Error::other(format!("{} is a link", dir.display())));
            }
            // Private, because a root file system in the making holds setuid programs.
            // Not recursive: that fails if the folder is there, and its holder then removes it.
            match DirBuilder::new().mode(0o700).create(&dir) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                created => created?,
            }
            let lock = match File::open(&dir) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                opened => opened?,
            };
            lock.lock()?;
            // The previous lock holder may have removed the folder while we waited for the lock.
            let locked = lock.metadata()?.ino();
            if !fs::metadata(&dir).is_ok_and(|named| named.ino() == locked) {
                continue;
            }
            for entry in fs::read_dir(&dir)? {
                remove(&entry?.path())?;
            }
            return Ok(Self { dir, _lock: lock });
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // What cannot be removed now is swept by the next run.
        let _ = fs::remove_dir_all(&self.dir);
    }
}

pub(crate) fn remove(path: &Path) -> io::Result<()> {
    if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

/// Follows links, and keeps the modes of files.
pub fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    if !from.is_dir() {
        return fs::copy(from, to).map(drop);
    }
    fs::create_dir(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        entry.and_then(|entry| copy_tree(&entry.path(), &to.join(entry.file_name())))
    })
}

/// Syncs a tree, and makes it readable by jailed VMMs whatever the umask.
fn seal(path: &Path) -> io::Result<()> {
    let metadata = fs::metadata(path)?;
    if metadata.is_dir() {
        for entry in fs::read_dir(path)? {
            seal(&entry?.path())?;
        }
    }
    let mode = if metadata.mode() & 0o100 == 0 { 0o644 } else { 0o755 };
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    File::open(path)?.sync_all()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    fn names(dir: &Path) -> Vec<std::ffi::OsString> {
        fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name()).collect()
    }

    #[test]
    fn a_failure_leaves_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let made = make_once(&dir.path().join("disk"), |staging| {
            fs::write(staging.result(), "half")?;
            anyhow::bail!("no space")
        });
        assert_eq!(made.unwrap_err().to_string(), "no space");
        assert!(names(dir.path()).is_empty());
    }

    #[test]
    fn what_an_interrupted_run_left_is_swept_whether_or_not_it_finished() {
        let dir = tempfile::tempdir().unwrap();
        for content in ["first", "second"] {
            fs::create_dir_all(dir.path().join("disk.partial/result/old")).unwrap();
            make_once(&dir.path().join("disk"), |staging| {
                Ok(fs::write(staging.result(), content)?)
            })
            .unwrap();
            assert_eq!(names(dir.path()), ["disk"]);
            assert_eq!(fs::read(dir.path().join("disk")).unwrap(), b"first");
        }
    }

    #[test]
    fn callers_at_once_do_the_work_once() {
        let dir = tempfile::tempdir().unwrap();
        let runs = AtomicUsize::new(0);
        let make = |staging: &Staging| {
            runs.fetch_add(1, Ordering::SeqCst);
            Ok(fs::write(staging.result(), "whole")?)
        };
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| make_once(&dir.path().join("disk"), make).unwrap());
            }
        });
        assert_eq!(runs.into_inner(), 1);
        assert_eq!(names(dir.path()), ["disk"]);
    }

    #[test]
    fn a_claim_succeeds_while_others_remove_the_folder() {
        let dir = tempfile::tempdir().unwrap();
        let claim = || drop(Staging::claim(dir.path().join("disk.partial")).unwrap());
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..1000).for_each(|_| claim()));
            }
        });
        assert!(names(dir.path()).is_empty());
    }

    #[test]
    fn a_link_in_the_way_is_an_error_and_its_target_is_kept() {
        for target in ["nowhere", "other"] {
            let dir = tempfile::tempdir().unwrap();
            fs::create_dir_all(dir.path().join("other/kept")).unwrap();
            std::os::unix::fs::symlink(target, dir.path().join("disk.partial")).unwrap();
            let made = make_once(&dir.path().join("disk"), |staging| {
                Ok(fs::write(staging.result(), "whole")?)
            });
            assert!(format!("{:#}", made.unwrap_err()).ends_with("disk.partial is a link"));
            assert_eq!(names(&dir.path().join("other")), ["kept"]);
        }
    }
}
