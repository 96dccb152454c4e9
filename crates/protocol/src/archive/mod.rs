//! Tar archives that keep everything: owners, modes, times, links, devices and xattrs.
//!
//! Only the header block comes from the `tar` crate. Its reader takes extension records of any
//! size into memory, and splits them at newlines, which binary xattrs may hold.

mod read;
mod write;

use std::io;

pub use read::Reader;
pub use write::Writer;

const BLOCK: u64 = 512;
const XATTR_PREFIX: &str = "SCHILY.xattr.";
/// Linux's limit on symlinks in one lookup.
const MAX_LINKS: usize = 40;
const MAX_PATH_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    File { size: u64 },
    Directory,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    Character { major: u32, minor: u32 },
    Block { major: u32, minor: u32 },
    Fifo,
}

/// An archive member's metadata, without its name or content.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub kind: Kind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Seconds since 1970.
    pub modified: u64,
    pub xattrs: Vec<(String, Vec<u8>)>,
}

impl Member {
    /// A member that root owns.
    pub fn new(kind: Kind, mode: u32) -> Self {
        Self { kind, mode, uid: 0, gid: 0, modified: 0, xattrs: Vec::new() }
    }

    pub fn size(&self) -> u64 {
        if let Kind::File { size } = self.kind { size } else { 0 }
    }
}

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

/// Quotes a path for an error message.
pub fn shown(path: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(path))
}

/// The parent and the last name of a clean path.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (&[], path),
    }
}

pub fn join(parent: &[u8], name: &[u8]) -> Vec<u8> {
    if parent.is_empty() || name.is_empty() {
        [parent, name].concat()
    } else {
        [parent, name].join(&b'/')
    }
}

/// Normalises a path: no `.`, `..` or extra slashes. The root is empty, and its own parent.
pub fn clean(path: &[u8]) -> Vec<u8> {
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    names.join(&b'/')
}

/// Resolves every symlink in `path` as in a chroot, and returns a [`clean`] path. Components that
/// do not exist are kept.
pub fn resolve(path: &[u8], link_at: impl Fn(&[u8]) -> Option<Vec<u8>>) -> io::Result<Vec<u8>> {
    let names = |path: &[u8]| path.rsplit(|&byte| byte == b'/').map(Vec::from).collect::<Vec<_>>();
    let (mut pending, mut resolved, mut links) = (names(path), Vec::new(), 0);
    while let Some(name) = pending.pop() {
        match &name[..] {
            b"" | b"." => {}
            b".." => resolved.truncate(split(&resolved).0.len()),
            _ => {
                let next = join(&resolved, &name);
                if links > MAX_LINKS || next.len() > MAX_PATH_BYTES {
                    return Err(invalid(format!("{} is too long, or its links loop", shown(path))));
                }
                let Some(target) = link_at(&next) else {
                    resolved = next;
                    continue;
                };
                links += 1;
                if target.starts_with(b"/") {
                    resolved.clear();
                }
                pending.extend(names(&target));
            }
        }
    }
    Ok(resolved)
}
