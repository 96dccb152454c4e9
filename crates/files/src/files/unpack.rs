//! Extracts a tar archive to disk.
//!
//! Links are followed as if `root` were `/`. Nothing here guards against a process that changes
//! the files meanwhile.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{self as sys, AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;
use warren_protocol::archive::{Kind, Member, Reader, join, resolve, shown, split};

use crate::volume::{self, Counted, NAME_BYTES};

#[derive(Clone, Copy)]
pub(super) enum Destination<'a> {
    /// A directory, made if it is missing.
    Directory(&'a Path),
    /// For an archive of one member: it goes inside this path if that is a directory, else at it.
    File(&'a Path),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fidelity {
    /// Preserves all metadata. `owner`, if given, overrides the archive's owners.
    Whole { owner: Option<(u32, u32)> },
    /// For an untrusted archive: no owners, special bits, xattrs, devices or FIFOs, and nothing
    /// outside the destination.
    Plain,
}

struct Disk<'a> {
    root: &'a Path,
    /// The destination. Like every path here, it is relative to `root`.
    base: Vec<u8>,
    fidelity: Fidelity,
}

/// A directory merges into an existing one, or a symlink to one. A file never replaces a directory.
pub(super) fn unpack(
    root: &Path,
    to: Destination<'_>,
    fidelity: Fidelity,
    archive: impl Read,
) -> io::Result<()> {
    let (Destination::Directory(path) | Destination::File(path)) = to;
    let mut disk = Disk { root, base: Vec::new(), fidelity };
    disk.base = disk.resolve(path.as_os_str().as_bytes())?;
    let base = &disk.base;
    let renames = matches!(to, Destination::File(_)) && !disk.path(base).is_dir();
    if !renames {
        disk.make_directories(base).map_err(at(base))?;
    }
    let mut archive = Reader::new(archive);
    let mut directories = BTreeMap::new();
    while let Some((name, member)) = archive.next_member()? {
        if fidelity == Fidelity::Plain {
            if archive.name_climbs() {
                return Err(leads_out(&name));
            }
            let special =
                matches!(member.kind, Kind::Character { .. } | Kind::Block { .. } | Kind::Fifo);
            if special || name.is_empty() {
                continue;
            }
        }
        if member.kind == Kind::Directory {
            let path = disk.confine(&name, disk.resolve(&join(base, &name))?)?;
            disk.make_directories(&path).map_err(at(&path))?;
            directories.insert(path, member);
        } else {
            let path = if renames { base.clone() } else { disk.locate(&name)? };
            disk.make(&path, &member, &mut archive).map_err(at(&path))?;
        }
    }
    // Last, since filling a directory changes its time, and its default ACL would be inherited.
    for (path, member) in &directories {
        disk.set_attributes(&disk.path(path), member).map_err(at(path))?;
    }
    archive.finish().map(drop)
}

fn at(path: &[u8]) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", shown(&[b"/", path].concat())))
}

fn leads_out(name: &[u8]) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("{} leads out of the directory", shown(name)))
}

impl Disk<'_> {
    fn path(&self, path: &[u8]) -> PathBuf {
        self.root.join(OsStr::from_bytes(path))
    }

    fn resolve(&self, path: &[u8]) -> io::Result<Vec<u8>> {
        resolve(path, |path| Some(fs::read_link(self.path(path)).ok()?.into_os_string().into_vec()))
    }

    /// Resolves a member's name, following every symlink except a final one.
    fn locate(&self, name: &[u8]) -> io::Result<Vec<u8>> {
        let (parent, last) = split(name);
        self.confine(name, join(&self.resolve(&join(&self.base, parent))?, last))
    }

    fn confine(&self, name: &[u8], path: Vec<u8>) -> io::Result<Vec<u8>> {
        if self.fidelity == Fidelity::Plain && !self.path(&path).starts_with(self.path(&self.base))
        {
            return Err(leads_out(name));
        }
        Ok(path)
    }

    fn make_directories(&self, path: &[u8]) -> io::Result<()> {
        let parents = std::iter::successors(Some(path), |path| Some(split(path).0));
        let missing = parents.take_while(|path| !path.is_empty() && !self.path(path).is_dir());
        for directory in missing.map(|path| self.path(path)).collect::<Vec<_>>().iter().rev() {
            volume::admit(NAME_BYTES)?;
            fs::create_dir(directory)?;
            if let Fidelity::Whole { owner: Some((uid, gid)) } = self.fidelity {
                lchown(directory, Some(uid), Some(gid))?;
            }
        }
        Ok(())
    }

    fn make(&self, path: &[u8], member: &Member, content: impl Read) -> io::Result<()> {
        self.make_directories(split(path).0)?;
        let file = self.path(path);
        if file.symlink_metadata().is_ok() {
            fs::remove_file(&file)?;
        }
        volume::admit(NAME_BYTES)?;
        let node = |kind, major, minor| {
            sys::mknodat(CWD, &file, kind, Mode::empty(), sys::makedev(major, minor))
        };
        match member.kind {
            Kind::File { .. } => {
                let file = File::create_new(&file)?;
                super::copy(content, Counted(&file))?;
                super::confirm_writes(&file)?;
            }
            Kind::Directory => fs::create_dir(&file)?,
            Kind::Symlink(ref target) => symlink(OsStr::from_bytes(target), &file)?,
            Kind::HardLink(ref target) => {
                return fs::hard_link(self.path(&self.locate(target)?), &file);
            }
            Kind::Character { major, minor } => node(FileType::CharacterDevice, major, minor)?,
            Kind::Block { major, minor } => node(FileType::BlockDevice, major, minor)?,
            Kind::Fifo => node(FileType::Fifo, 0, 0)?,
        }
        self.set_attributes(&file, member)
    }

    /// The owner comes first: a change of it clears setuid bits and capabilities.
    fn set_attributes(&self, file: &Path, member: &Member) -> io::Result<()> {
        let (mode, xattrs) = match self.fidelity {
            Fidelity::Plain => {
                (volume::mode(member.mode & 0o777, member.kind == Kind::Directory), &[][..])
            }
            Fidelity::Whole { owner } => {
                let (uid, gid) = owner.unwrap_or((member.uid, member.gid));
                lchown(file, Some(uid), Some(gid))?;
                (member.mode, &member.xattrs[..])
            }
        };
        if !matches!(member.kind, Kind::Symlink(_)) {
            fs::set_permissions(file, Permissions::from_mode(mode))?;
        }
        for (name, value) in xattrs {
            match sys::lsetxattr(file, name, value, XattrFlags::empty()) {
                // Other systems' attributes, such as `com.apple.*`, have no place on Linux.
                Ok(()) | Err(Errno::NOTSUP) => {}
                Err(error) => return Err(error.into()),
            }
        }
        let time = Timespec { tv_sec: member.modified.try_into().unwrap_or(0), tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        Ok(sys::utimensat(CWD, file, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

#[cfg(test)]
mod tests {
    use warren_protocol::archive::Writer;

    use super::*;

    fn unpack_plain(root: &Path, members: &[(&str, Kind)]) -> io::Result<()> {
        let mut archive = Writer::new(Vec::new());
        for (name, kind) in members {
            archive.append(name.as_bytes(), &Member::new(kind.clone(), 0o6755), io::empty())?;
        }
        let into = Destination::Directory(Path::new("/in"));
        unpack(root, into, Fidelity::Plain, &archive.finish()?[..])
    }

    #[test]
    fn a_plain_archive_stays_in_its_directory_and_makes_nothing_special() {
        const FILE: Kind = Kind::File { size: 0 };
        let root = tempfile::tempdir().unwrap();
        let link = |target: &str| ("link", Kind::Symlink(target.into()));
        for members in [
            &[("../out", FILE)][..],
            &[link(".."), ("link/out", FILE)],
            &[link("/"), ("link/out", Kind::Directory)],
            &[link("/"), ("copy", Kind::HardLink("link/out".into()))],
        ] {
            let error = unpack_plain(root.path(), members).unwrap_err();
            assert!(error.to_string().contains("leads out"), "{error}");
        }
        assert!(!root.path().join("out").exists());

        unpack_plain(root.path(), &[("file", FILE), ("fifo", Kind::Fifo)]).unwrap();
        let mode = root.path().join("in/file").metadata().unwrap().permissions().mode();
        assert_eq!((mode & 0o7777, root.path().join("in/fifo").exists()), (0o755, false));
    }
}
