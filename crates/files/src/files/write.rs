//! Writes a file, either atomically or in place.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use parking_lot::RwLock;
use rustix::fs::{AtFlags, CWD, XattrFlags, fremovexattr, fsetxattr, linkat};
use rustix::io::Errno;
use sha2::{Digest, Sha256};
use warren_protocol::{Attributes, Entry, FailureKind, UserPath};

use super::details::attribute_names;
use super::{
    become_owner, confirm_writes, copy, describe, is_synthetic, make_parents, open_without_waiting,
    require_regular,
};
use crate::connection::{BATCH_BYTES, Connection};
use crate::failure::{Context, Result, failure};
use crate::volume::{self, Counted};

/// The kernel's limit on symlinks in one lookup.
const MAX_LINKS: usize = 40;

/// [`replace`] holds it alone, so that no other write lands between its last check and its rename.
static RENAMES: RwLock<()> = RwLock::new(());

pub fn write(host: &Connection, file: &UserPath, mode: Option<u32>) -> Result<Entry> {
    let path = become_owner(file)?.resolve(&file.path)?;
    let name = path.display();
    let (target, old) = prepare(file, &path)?;

    if old.is_some() && is_synthetic(&target) {
        let setting = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&target);
        let setting = setting.context(&name)?;
        copy(host.receive()?, &setting).context(&name)?;
        return Ok(describe(&path, &setting.metadata().context(&name)?));
    }

    let draft = Draft::receive(host, &path, &target)?;
    draft.inherit(old.as_ref(), mode).context(&name)?;
    let _shared = RENAMES.read();
    draft.replace(&target).context(&name)?;
    Ok(describe(&path, &draft.file.metadata().context(&name)?))
}

pub fn replace(
    host: &Connection,
    file: &UserPath,
    mode: Option<u32>,
    sha256: [u8; 32],
) -> Result<Entry> {
    let path = become_owner(file)?.resolve(&file.path)?;
    let name = path.display();
    // First, so that no parents are made for a file that is gone.
    fs::metadata(&path).context(&name)?;
    let (target, _) = prepare(file, &path)?;
    if is_synthetic(&target) {
        let why =
            format!("{name} is the kernel's, and can only be written whole, with no condition");
        return Err(failure(FailureKind::Invalid, why));
    }
    let draft = Draft::receive(host, &path, &target)?;

    // Hashing can take long, so other writes go on meanwhile, and are noticed afterwards. While
    // the file is open, no other can get its inode number.
    let old = open_without_waiting(&target).context(&name)?;
    let hashed = old.metadata().context(&name)?;
    let is_expected = digest(host, &path, (&old).take(hashed.len()))? == sha256;
    draft.inherit(Some(&hashed), mode).context(&name)?;

    let _alone = RENAMES.write();
    if !is_expected || version(&fs::metadata(&target).context(&name)?) != version(&hashed) {
        return Err(failure(FailureKind::Changed, format!("{name} has changed since it was read")));
    }
    draft.replace(&target).context(&name)?;
    Ok(describe(&path, &draft.file.metadata().context(&name)?))
}

/// Gives up if the host does.
fn digest(host: &Connection, path: &Path, contents: impl Read) -> Result<[u8; 32]> {
    let (mut reader, mut hasher) = (BufReader::with_capacity(BATCH_BYTES, contents), Sha256::new());
    while let block @ [_, ..] = reader.fill_buf().context(path.display())? {
        host.check_peer()?;
        hasher.update(block);
        let read = block.len();
        reader.consume(read);
    }
    Ok(hasher.finalize().into())
}

/// Differs once a file has been replaced or written to.
fn version(file: &Metadata) -> impl PartialEq + use<> {
    (file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec())
}

pub fn overwrite(host: &Connection, file: &UserPath, attributes: &Attributes) -> Result<Entry> {
    let user = become_owner(file)?;
    let path = user.resolve(&file.path)?;
    let name = path.display();
    let (target, _) = prepare(file, &path)?;
    let mut options = File::options();
    options.write(true).create(true).truncate(true).custom_flags(libc::O_NONBLOCK);
    let file = options.open(&target).context(&name)?;
    if !is_synthetic(&target) {
        fchown(&file, Some(user.uid), Some(user.gid)).context(&name)?;
    }
    copy(host.receive()?, &file).context(&name)?;
    confirm_writes(&file).context(&name)?;

    let Attributes { prefix, values } = attributes;
    for stale in attribute_names(&target).iter().filter(|stale| stale.starts_with(prefix)) {
        fremovexattr(&file, stale).context(&name)?;
    }
    for (key, value) in values {
        fsetxattr(&file, format!("{prefix}{key}"), value.as_bytes(), XattrFlags::empty())
            .context(format_args!("{name}: the attribute {key:?}"))?;
    }
    Ok(describe(&path, &file.metadata().context(&name)?))
}

/// Resolves `path`, and returns it with the metadata of the regular file there. If there is no
/// file, creates its parent directories.
fn prepare(file: &UserPath, path: &Path) -> Result<(PathBuf, Option<Metadata>)> {
    let name = path.display();
    if file.path.ends_with('/') {
        return Err(failure(FailureKind::FileConflict, format!("{name}/ names a directory")));
    }
    let target = follow_links(path).context(&name)?;
    let old = match fs::metadata(&target) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        found => Some(found.context(&name)?),
    };
    match &old {
        Some(old) => require_regular(path, old)?,
        None => make_parents(&target)?,
    }
    Ok((target, old))
}

/// Where a chain of links ends, whether or not anything is there.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(Errno::LOOP.into())
}

/// The temporary file of an atomic write. Where the file system supports `O_TMPFILE`, it has no
/// name until it is complete, so that not even a crash leaves it behind.
struct Draft {
    file: File,
    temporary: PathBuf,
    named: bool,
}

impl Draft {
    /// Takes the new contents of `target`, which the user knows as `path`.
    fn receive(host: &Connection, path: &Path, target: &Path) -> Result<Self> {
        let name = path.display();
        let draft = Self::beside(target).context(&name)?;
        copy(host.receive()?, Counted(&draft.file)).context(&name)?;
        confirm_writes(&draft.file).context(&name)?;
        Ok(draft)
    }

    /// Takes the owner and, unless `mode` is given, the mode of `old`.
    fn inherit(&self, old: Option<&Metadata>, mode: Option<u32>) -> io::Result<()> {
        if let Some(old) = old {
            fchown(&self.file, Some(old.uid()), Some(old.gid()))?;
        }
        let mode = mode.or(old.map(Metadata::mode)).unwrap_or(0o644);
        self.file.set_permissions(Permissions::from_mode(volume::mode(mode & 0o7777, false)))
    }

    fn beside(target: &Path) -> io::Result<Self> {
        let directory = target.parent().ok_or(ErrorKind::IsADirectory)?;
        let mut random = [0; 8];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::INSECURE)?;
        let temporary = directory.join(format!(".warren-{:016x}", u64::from_ne_bytes(random)));
        let mut options = File::options();
        options.write(true).mode(0o600);
        volume::admit(volume::NAME_BYTES)?;
        // Giving such a file its name takes `/proc`.
        let unnamed = match volume::is_entered() {
            true => Err(Errno::OPNOTSUPP.into()),
            false => options.clone().custom_flags(libc::O_TMPFILE).open(directory),
        };
        match unnamed {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(Self {
                file: options.create_new(true).open(&temporary)?,
                temporary,
                named: true,
            }),
            file => Ok(Self { file: file?, temporary, named: false }),
        }
    }

    fn replace(&self, target: &Path) -> io::Result<()> {
        if !self.named {
            let file = format!("/proc/self/fd/{}", self.file.as_raw_fd());
            linkat(CWD, file, CWD, &self.temporary, AtFlags::SYMLINK_FOLLOW)?;
        }
        fs::rename(&self.temporary, target)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.temporary);
    }
}
