//! Packs and unpacks users' directories as tar archives, skipping devices, FIFOs and sockets.

use std::fs::{self, Metadata};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use flate2::read::MultiGzDecoder;
use rustix::fs::FileType;
use warren_protocol::archive::{Kind, Member, Writer};
use warren_protocol::{Entry, Failure, FailureKind, Reply, UserPath};

use super::listing::{unless_gone, visit};
use super::unpack::{Destination, Fidelity};
use super::{become_owner, directory_entry, locate, make_directories, open_without_waiting};
use crate::connection::{BATCH_BYTES, Connection};
use crate::failure::{Context, Result, failure};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub fn pack(host: &Connection, directory: &UserPath) -> Result<()> {
    let root = locate(directory)?;
    host.reply(&Reply::Entry(directory_entry(&root)?))?;
    let mut batch = host.batch();
    let mut archive = Writer::new(BufWriter::with_capacity(BATCH_BYTES, &mut batch));
    visit(&root, |path, metadata| {
        let name = path.strip_prefix(&root).unwrap_or(path).as_os_str().as_bytes();
        let appended = member(path, metadata).and_then(|member| match member {
            Some(
                member @ Member {
                    kind: Kind::File { .. } | Kind::Directory | Kind::Symlink(_), ..
                },
            ) if !name.is_empty() => append(&mut archive, name, path, &member),
            _ => Ok(()),
        });
        unless_gone(appended, path).map(drop)
    })?;
    archive.finish().map(drop).context("the archive")?;
    batch.finish_run()
}

/// Describes a file as an archive member, without xattrs. `None` for a socket.
pub(super) fn member(path: &Path, metadata: &Metadata) -> io::Result<Option<Member>> {
    let (major, minor) = (rustix::fs::major(metadata.rdev()), rustix::fs::minor(metadata.rdev()));
    let kind = match FileType::from_raw_mode(metadata.mode()) {
        FileType::RegularFile => Kind::File { size: metadata.len() },
        FileType::Directory => Kind::Directory,
        FileType::Symlink => Kind::Symlink(fs::read_link(path)?.into_os_string().into_vec()),
        FileType::CharacterDevice => Kind::Character { major, minor },
        FileType::BlockDevice => Kind::Block { major, minor },
        FileType::Fifo => Kind::Fifo,
        FileType::Socket | FileType::Unknown => return Ok(None),
    };
    let ((uid, gid), modified) = (crate::volume::owner(metadata), metadata.mtime().max(0) as u64);
    Ok(Some(Member { uid, gid, modified, ..Member::new(kind, metadata.mode() & 0o7777) }))
}

pub(super) fn append(
    archive: &mut Writer<impl Write>,
    name: &[u8],
    path: &Path,
    member: &Member,
) -> io::Result<()> {
    match member.kind {
        Kind::File { .. } => archive.append(name, member, open_without_waiting(path)?),
        _ => archive.append(name, member, io::empty()),
    }
}

/// What was unpacked before a failure stays.
pub fn unpack(host: &Connection, directory: &UserPath) -> Result<Entry> {
    let path = become_owner(directory)?.resolve(&directory.path)?;
    make_directories(&path)?;
    let mut run = BufReader::with_capacity(BATCH_BYTES, host.receive()?);
    let mut magic = Vec::new();
    run.by_ref().take(2).read_to_end(&mut magic).context("the archive")?;
    let whole = magic.as_slice().chain(&mut run);
    let plain: Box<dyn Read> =
        if magic == GZIP_MAGIC { Box::new(MultiGzDecoder::new(whole)) } else { Box::new(whole) };
    super::unpack::unpack(Path::new("/"), Destination::Directory(&path), Fidelity::Plain, plain)
        .map_err(explain)?;
    directory_entry(&path)
}

pub(super) fn explain(error: io::Error) -> Failure {
    let kind = match error.kind() {
        ErrorKind::Other | ErrorKind::UnexpectedEof | ErrorKind::NotFound => FailureKind::Invalid,
        _ => crate::failure::kind_of(&error),
    };
    failure(kind, format_args!("the archive cannot be unpacked: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_shrinks_while_it_is_packed_fails_the_archive() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "long at first").unwrap();
        let member = member(file.path(), &fs::metadata(&file).unwrap()).unwrap().unwrap();
        fs::write(&file, "short").unwrap();
        let error = append(&mut Writer::new(Vec::new()), b"log", file.path(), &member).unwrap_err();
        assert!(error.to_string().contains("shrank"), "{error}");
    }
}
