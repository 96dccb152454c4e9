//! Between an archive and real files. This is for the guest: the host never unpacks.
//!
//! Links are followed as if `root` were `/`. Nothing here guards against a process that changes
//! the files meanwhile.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{self as sys, AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;

use super::{Kind, Member, Reader, Writer, clean, invalid, join, resolve, shown, split};

/// Linux's limit on an xattr's value, and on a file's list of them.
const XATTR_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug)]
pub enum Destination<'a> {
    /// A directory, made if it is missing.
    Directory(&'a str),
    /// For an archive of one member: inside this path if it is a directory, and else at it.
    File(&'a str),
}

struct Disk<'a> {
    root: &'a Path,
    owner: Option<(u32, u32)>,
}

/// Lays `archive` over the files in `root`. With an `owner`, all that is made belongs to it.
///
/// Directories merge, also with a link to one. A file never replaces a directory.
pub fn unpack(
    root: &Path,
    to: Destination<'_>,
    owner: Option<(u32, u32)>,
    archive: impl Read,
) -> io::Result<()> {
    let disk = Disk { root, owner };
    let (Destination::Directory(path) | Destination::File(path)) = to;
    let base = disk.resolve(path.as_bytes())?;
    let renames = matches!(to, Destination::File(_)) && !disk.path(&base).is_dir();
    if !renames {
        disk.make_directories(&base).map_err(at(&base))?;
    }
    let mut archive = Reader::new(archive);
    let mut directories = BTreeMap::new();
    while let Some((name, member)) = archive.next_member()? {
        let path = if renames { base.clone() } else { disk.locate(&join(&base, &name))? };
        if member.kind == Kind::Directory {
            let path = disk.resolve(&path)?;
            disk.make_directories(&path).map_err(at(&path))?;
            directories.insert(path, member);
        } else {
            disk.make(&path, &member, &base, &mut archive).map_err(at(&path))?;
        }
    }
    // Last, since filling a directory changes its time, and its default ACL would be inherited.
    for (path, member) in &directories {
        disk.set_attributes(&disk.path(path), member).map_err(at(path))?;
    }
    archive.finish().map(drop)
}

/// Archives what `path` leads to, under the name `path`. The archive is empty if that is nothing.
/// Sockets, and the contents of other file systems, are left out.
pub fn pack(root: &Path, path: &str, out: impl Write) -> io::Result<()> {
    let disk = Disk { root, owner: None };
    let start = disk.path(&disk.resolve(path.as_bytes())?);
    let mut archive = Writer::new(out);
    let device = match start.metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return archive.finish().map(drop),
        found => found?.dev(),
    };
    let mut first_names: HashMap<u64, Vec<u8>> = HashMap::new();
    let mut pending = vec![(clean(path.as_bytes()), start)];
    while let Some((name, file)) = pending.pop() {
        let metadata = file.symlink_metadata().map_err(at(&name))?;
        let Some(mut member) = describe(&file, &metadata).map_err(at(&name))? else { continue };
        if metadata.is_dir() && metadata.dev() == device {
            for child in fs::read_dir(&file).map_err(at(&name))? {
                let child = child?;
                pending.push((join(&name, child.file_name().as_bytes()), child.path()));
            }
        } else if metadata.is_file() && metadata.nlink() > 1 {
            let first = first_names.entry(metadata.ino()).or_insert_with(|| name.clone());
            if *first != name {
                member.kind = Kind::HardLink(first.clone());
            }
        }
        match member.kind {
            Kind::File { .. } => {
                archive.append(&name, &member, File::open(file).map_err(at(&name))?)?
            }
            _ => archive.append(&name, &member, io::empty())?,
        }
    }
    archive.finish().map(drop)
}

fn at(path: &[u8]) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", shown(&[b"/", path].concat())))
}

fn describe(file: &Path, metadata: &Metadata) -> io::Result<Option<Member>> {
    let (major, minor) = (sys::major(metadata.rdev()), sys::minor(metadata.rdev()));
    let kind = match FileType::from_raw_mode(metadata.mode()) {
        FileType::RegularFile => Kind::File { size: metadata.len() },
        FileType::Directory => Kind::Directory,
        FileType::Symlink => Kind::Symlink(fs::read_link(file)?.into_os_string().into_vec()),
        FileType::CharacterDevice => Kind::Character { major, minor },
        FileType::BlockDevice => Kind::Block { major, minor },
        FileType::Fifo => Kind::Fifo,
        FileType::Socket | FileType::Unknown => return Ok(None),
    };
    let mut buffer = vec![0; XATTR_BYTES];
    let length = match sys::llistxattr(file, &mut buffer[..]) {
        Err(Errno::NOTSUP) => 0,
        length => length?,
    };
    let mut xattrs = Vec::new();
    for name in String::from_utf8_lossy(&buffer[..length]).into_owned().split_terminator('\0') {
        let length = sys::lgetxattr(file, name, &mut buffer[..])?;
        xattrs.push((name.to_owned(), buffer[..length].to_vec()));
    }
    let (mode, modified) = (metadata.mode() & 0o7777, metadata.mtime().try_into().unwrap_or(0));
    Ok(Some(Member { kind, mode, uid: metadata.uid(), gid: metadata.gid(), modified, xattrs }))
}

impl Disk<'_> {
    fn path(&self, path: &[u8]) -> PathBuf {
        // The dot has the kernel follow a root that is itself a link, such as `/proc/self/fd/3`.
        self.root.join(OsStr::from_bytes(if path.is_empty() { b"." } else { path }))
    }

    fn resolve(&self, path: &[u8]) -> io::Result<Vec<u8>> {
        resolve(path, |path| Some(fs::read_link(self.path(path)).ok()?.into_os_string().into_vec()))
    }

    /// Follows every link but a final one.
    fn locate(&self, path: &[u8]) -> io::Result<Vec<u8>> {
        let (parent, name) = split(path);
        Ok(join(&self.resolve(parent)?, name))
    }

    fn make_directories(&self, path: &[u8]) -> io::Result<()> {
        let parents = std::iter::successors(Some(path), |path| Some(split(path).0));
        let missing = parents.take_while(|path| !path.is_empty() && !self.path(path).is_dir());
        for directory in missing.map(|path| self.path(path)).collect::<Vec<_>>().iter().rev() {
            fs::create_dir(directory)?;
            let (uid, gid) = self.owner.unzip();
            lchown(directory, uid, gid)?;
        }
        Ok(())
    }

    fn make(
        &self,
        path: &[u8],
        member: &Member,
        base: &[u8],
        mut content: impl Read,
    ) -> io::Result<()> {
        self.make_directories(split(path).0)?;
        let file = self.path(path);
        match file.symlink_metadata() {
            Ok(old) if old.is_dir() => return Err(invalid("a file cannot replace a directory")),
            Ok(_) => fs::remove_file(&file)?,
            Err(_) => {}
        }
        let node = |kind, major, minor| {
            sys::mknodat(CWD, &file, kind, Mode::empty(), sys::makedev(major, minor))
        };
        match member.kind {
            Kind::File { .. } => drop(io::copy(&mut content, &mut File::create_new(&file)?)?),
            Kind::Directory => fs::create_dir(&file)?,
            Kind::Symlink(ref target) => symlink(OsStr::from_bytes(target), &file)?,
            Kind::HardLink(ref target) => {
                return fs::hard_link(self.path(&self.locate(&join(base, target))?), &file);
            }
            Kind::Character { major, minor } => node(FileType::CharacterDevice, major, minor)?,
            Kind::Block { major, minor } => node(FileType::BlockDevice, major, minor)?,
            Kind::Fifo => node(FileType::Fifo, 0, 0)?,
        }
        self.set_attributes(&file, member)
    }

    /// The owner comes first: a change of it clears setuid bits and capabilities.
    fn set_attributes(&self, file: &Path, member: &Member) -> io::Result<()> {
        let (uid, gid) = self.owner.unwrap_or((member.uid, member.gid));
        lchown(file, Some(uid), Some(gid))?;
        if !matches!(member.kind, Kind::Symlink(_)) {
            fs::set_permissions(file, Permissions::from_mode(member.mode))?;
        }
        for (name, value) in &member.xattrs {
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
