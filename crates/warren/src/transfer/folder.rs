//! A local folder that receives what a guest sends, which is taken to be hostile.
//!
//! - Nothing is written outside it. Every step is one name relative to an open folder, and no
//!   link is followed, whoever made it.
//! - It gains only plain files, folders, and links that stay inside it: a link that led out would
//!   be a trap for the next program to write there.
//! - A file appears whole or not at all, so a failure leaves the old one as it was.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, fchmod, mkdirat, open, openat, renameat, statat, symlinkat,
    unlinkat,
};
use rustix::io::Errno;
use tar::{Archive, Entry, EntryType};
use warren_model::{limits, random_bytes};

/// The limit on one member's headers. The `tar` crate would buffer a name of any length.
const HEADER_BYTES: u64 = 64 << 10;
const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub(super) struct Folder(OwnedFd);

impl Folder {
    /// The user named `path`, so links in it are followed.
    pub(super) fn create(path: &Path) -> Result<Self> {
        let opened = fs::create_dir_all(path).and_then(|()| Ok(open(path, FOLDER, Mode::empty())?));
        Ok(Self(opened.with_context(|| format!("cannot make the folder {path:?}"))?))
    }

    /// Opens the subfolder `name`, creating it if needed, without following a symlink.
    pub(super) fn enter(&self, name: &OsStr, mode: u32) -> Result<Self> {
        match mkdirat(&self.0, name, permissions(mode) | Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => {
                return Err(error).with_context(|| format!("cannot make the folder {name:?}"));
            }
        }
        match openat(&self.0, name, FOLDER | OFlags::NOFOLLOW, Mode::empty()) {
            Err(Errno::NOTDIR | Errno::LOOP) => {
                bail!("{name:?} is in the way of a folder: it is a file or a link")
            }
            opened => Ok(Self(opened?)),
        }
    }

    /// As with `cp`, a new file gets `mode` less the umask, and one that is replaced keeps its own.
    pub(super) fn save(&self, name: &OsStr, mode: u32, mut contents: impl Read) -> Result<()> {
        let old = statat(&self.0, name, AtFlags::SYMLINK_NOFOLLOW).ok();
        let old = old.filter(|old| FileType::from_raw_mode(old.st_mode) == FileType::RegularFile);
        self.replace(name, |draft| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut file = File::from(openat(
                &self.0,
                draft,
                flags,
                permissions(old.map_or(mode, |old| old.st_mode)),
            )?);
            io::copy(&mut contents, &mut file)?;
            if let Some(old) = old {
                fchmod(&file, permissions(old.st_mode))?;
                file.sync_all()?;
            }
            Ok(())
        })
    }

    /// Has `make` create something under a temporary name, which then takes the place of `name`.
    fn replace(&self, name: &OsStr, make: impl FnOnce(&str) -> Result<()>) -> Result<()> {
        let draft = format!(".warren-{}", hex::encode(random_bytes::<8>()));
        make(&draft).and_then(|()| Ok(renameat(&self.0, &draft, &self.0, name)?)).inspect_err(
            |_| {
                let _ = unlinkat(&self.0, &draft, AtFlags::empty());
            },
        )
    }

    /// What was unpacked before a failure stays. `left_out` is told what is not made, and why.
    pub(super) fn unpack(
        &self,
        archive: impl Read,
        mut left_out: impl FnMut(&Path, &str),
    ) -> Result<()> {
        let allowance = Cell::new(HEADER_BYTES);
        let mut archive = Archive::new(Rationed { source: archive, allowance: &allowance });
        for member in archive.entries()? {
            let mut member = member.context("the archive is damaged")?;
            let path = member.path()?.into_owned();
            ensure!(
                path.as_os_str().len() <= limits::PATH_BYTES,
                "a name in the archive is too long"
            );
            allowance.set(member.size());
            if let Some(why) =
                self.add(&path, &mut member).with_context(|| format!("cannot unpack {path:?}"))?
            {
                left_out(&path, why);
            }
            allowance.set(HEADER_BYTES);
        }
        Ok(())
    }

    /// Returns why the member was left out, if it was.
    fn add(&self, path: &Path, member: &mut Entry<impl Read>) -> Result<Option<&'static str>> {
        let names = names_in(path).context("it leads out of the folder")?;
        let Some((name, parents)) = names.split_last() else { return Ok(None) };
        let parent = || {
            parents
                .iter()
                .try_fold(Self(self.0.try_clone()?), |folder, name| folder.enter(name, 0o777))
        };
        match member.header().entry_type() {
            EntryType::Directory => drop(parent()?.enter(name, member.header().mode()?)?),
            EntryType::Regular => {
                let (mode, size) = (member.header().mode()?, member.size());
                parent()?.save(name, mode, Exactly(member.take(size)))?;
            }
            EntryType::Symlink => {
                let target = member.link_name()?.context("the link has no target")?;
                if !stays_inside(&target, parents.len()) {
                    return Ok(Some("it is a link that leads out of the folder"));
                }
                let parent = parent()?;
                parent.replace(name, |draft| Ok(symlinkat(&*target, &parent.0, draft)?))?;
            }
            EntryType::Char | EntryType::Block | EntryType::Fifo => {
                return Ok(Some("it is a device or a FIFO"));
            }
            // Our agent sends each name of a hard-linked file as a file.
            other => bail!("it is of a kind that a sandbox never sends ({other:?})"),
        }
        Ok(None)
    }
}

/// Never setuid, setgid or sticky.
fn permissions(mode: u32) -> Mode {
    Mode::from_raw_mode(mode & 0o777)
}

/// The path's components, or `None` if it is absolute or has `..`.
fn names_in(path: &Path) -> Option<Vec<&OsStr>> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts.map(|part| if let Component::Normal(name) = part { Some(name) } else { None }).collect()
}

/// Whether a symlink that is `depth` folders deep stays inside. `..` is allowed only at the start
/// of its target: after a name, which may be another symlink, it could lead anywhere.
fn stays_inside(target: &Path, depth: usize) -> bool {
    let mut rest = target.strip_prefix(".").unwrap_or(target);
    for _ in 0..depth {
        let Ok(shorter) = rest.strip_prefix("..") else { break };
        rest = shorter;
    }
    names_in(rest).is_some()
}

/// A reader that fails once it exceeds its byte allowance.
struct Rationed<'a, R> {
    source: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        let left = self.allowance.get().checked_sub(length as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("a member's header is too long"))?);
        Ok(length)
    }
}

/// A reader that fails if EOF comes before the expected length.
struct Exactly<R>(io::Take<R>);

impl<R: Read> Read for Exactly<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 => {
                Err(io::Error::other("the archive ends in the middle of it"))
            }
            length => Ok(length),
        }
    }
}

#[cfg(test)]
mod tests;
