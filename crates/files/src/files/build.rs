//! Archives for template builds, which preserve owners, special bits, devices and xattrs.

use std::collections::HashMap;
use std::fs;
use std::io::{self, BufReader, BufWriter, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::io::Errno;
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use warren_protocol::archive::{Kind, Writer, clean, join};
use warren_protocol::{Entry, ImportTarget, Reply};

use super::archive::{append, explain, member};
use super::entry;
use super::listing::visit;
use super::unpack::{Destination, Fidelity, unpack};
use crate::connection::{BATCH_BYTES, Connection};
use crate::failure::{Context, Result};
use crate::users::User;

/// A bind mount of the root disk without its submounts. The mount point is in memory.
const BARE_ROOT: &str = "/dev/.root";
/// Linux's limit on an xattr's value, and on a file's list of them.
const XATTR_BYTES: usize = 64 << 10;

pub fn import(host: &Connection, placement: &ImportTarget) -> Result<Entry> {
    let top = Path::new("/");
    let (root, to, owner) = match placement {
        ImportTarget::Root => (empty_bare_root()?, Destination::Directory(top), &None),
        ImportTarget::Directory { path, owner } => {
            (top, Destination::Directory(path.as_ref()), owner)
        }
        ImportTarget::File { path, owner } => (top, Destination::File(path.as_ref()), owner),
    };
    let owner = owner.as_deref().map(User::find).transpose()?.map(|user| (user.uid, user.gid));
    let run = BufReader::with_capacity(BATCH_BYTES, host.receive()?);
    unpack(root, to, Fidelity::Whole { owner }, run).map_err(explain)?;
    entry(top)
}

/// Removes what booting wrote to an empty disk, except the mount points.
fn empty_bare_root() -> Result<&'static Path> {
    for modules in fs::read_dir("/lib/modules").into_iter().flatten().flatten() {
        // If the unmount fails, the removal below reports the error.
        let _ = unmount(modules.path(), UnmountFlags::DETACH);
    }
    fs::create_dir(BARE_ROOT).context(BARE_ROOT)?;
    mount_bind("/", BARE_ROOT).context(BARE_ROOT)?;
    for child in fs::read_dir(BARE_ROOT).context(BARE_ROOT)? {
        let path = child.context(BARE_ROOT)?.path();
        if !["dev", "proc", "run", "sys"].iter().any(|mounted| path.ends_with(mounted)) {
            fs::remove_dir_all(&path).context(path.display())?;
        }
    }
    Ok(Path::new(BARE_ROOT))
}

pub fn export(host: &Connection, path: &str) -> Result<()> {
    host.reply(&Reply::Entry(entry(Path::new("/"))?))?;
    let mut batch = host.batch();
    let mut archive = Writer::new(BufWriter::with_capacity(BATCH_BYTES, &mut batch));
    let (top, mut first_names) = (clean(path.as_bytes()), HashMap::new());
    let mut buffer = vec![0; XATTR_BYTES];
    match fs::canonicalize(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        start => {
            let start = start.context(path)?;
            visit(&start, |file, metadata| {
                let mut add = || {
                    let Some(mut member) = member(file, metadata)? else { return Ok(()) };
                    let rest = file.strip_prefix(&start).unwrap_or(file);
                    let name = join(&top, rest.as_os_str().as_bytes());
                    member.xattrs = xattrs(file, &mut buffer)?;
                    if metadata.is_file() && metadata.nlink() > 1 {
                        let first = first_names.entry(metadata.ino()).or_insert(name.clone());
                        if *first != name {
                            member.kind = Kind::HardLink(first.clone());
                        }
                    }
                    append(&mut archive, &name, file, &member)
                };
                add().context(file.display())
            })?;
        }
    }
    archive.finish().map(drop).context("the archive")?;
    batch.finish_run()
}

fn xattrs(file: &Path, buffer: &mut [u8]) -> io::Result<Vec<(String, Vec<u8>)>> {
    let length = match rustix::fs::llistxattr(file, &mut *buffer) {
        Err(Errno::NOTSUP) => 0,
        length => length?,
    };
    let names = String::from_utf8_lossy(&buffer[..length]).into_owned();
    let read = |name: &str| {
        let length = rustix::fs::lgetxattr(file, name, &mut *buffer)?;
        Ok((name.to_owned(), buffer[..length].to_vec()))
    };
    names.split_terminator('\0').map(read).collect()
}
