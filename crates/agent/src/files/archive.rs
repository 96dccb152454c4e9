//! Directories as tar archives. Both ways, devices, FIFOs and sockets are left out.

use std::error::Error;
use std::fs::{self, Metadata};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::path::Path;

use flate2::read::MultiGzDecoder;
use tar::{Archive, Builder, EntryType, Header};
use warren_protocol::{Entry, Failure, FailureKind, Place, Reply};

use super::listing::{unless_gone, visit};
use super::{become_owner, directory_entry, locate, open_without_waiting};
use crate::connection::{BATCH_BYTES, Connection};
use crate::failure::{Context, Result, failure};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub(crate) fn pack(host: &Connection, directory: &Place) -> Result<()> {
    let root = locate(directory)?;
    host.reply(&Reply::Entry(directory_entry(&root)?))?;
    let mut batch = host.batch();
    let mut archive = Builder::new(BufWriter::with_capacity(BATCH_BYTES, &mut batch));
    visit(&root, |path, metadata| match path.strip_prefix(&root) {
        Ok(name) if path != root => {
            unless_gone(append(&mut archive, name, path, metadata), path).map(drop)
        }
        _ => Ok(()),
    })?;
    archive.into_inner().and_then(|mut buffered| buffered.flush()).context("the archive")?;
    batch.finish_run()
}

fn append(
    archive: &mut Builder<impl Write>,
    name: &Path,
    path: &Path,
    metadata: &Metadata,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_metadata(metadata);
    if metadata.is_file() {
        // The file may change size while it is read, and the archive must match its header.
        let contents = open_without_waiting(path)?.chain(io::repeat(0)).take(metadata.len());
        archive.append_data(&mut header, name, contents)
    } else if metadata.is_dir() {
        archive.append_data(&mut header, name, io::empty())
    } else if metadata.is_symlink() {
        archive.append_link(&mut header, name, fs::read_link(path)?)
    } else {
        Ok(())
    }
}

/// What was unpacked before a failure stays.
pub(crate) fn unpack(host: &Connection, directory: &Place) -> Result<Entry> {
    let root = become_owner(directory)?.resolve(&directory.path)?;
    fs::create_dir_all(&root).context(root.display())?;
    let mut run = BufReader::with_capacity(BATCH_BYTES, host.receive()?);
    let mut magic = Vec::new();
    run.by_ref().take(2).read_to_end(&mut magic).context("the archive")?;
    let whole = magic.as_slice().chain(&mut run);
    if magic == GZIP_MAGIC {
        extract(MultiGzDecoder::new(whole), &root)
    } else {
        extract(whole, &root)
    }
    .map_err(explain)?;
    directory_entry(&root)
}

fn extract(source: impl Read, root: &Path) -> io::Result<()> {
    let mut archive = Archive::new(source);
    for member in archive.entries()? {
        let mut member = member?;
        if matches!(
            member.header().entry_type(),
            EntryType::Fifo | EntryType::Char | EntryType::Block
        ) {
            continue;
        }
        if !member.unpack_in(root)? {
            let name = member.path()?;
            return Err(io::Error::other(format!("{} leads out of the directory", name.display())));
        }
    }
    // The run must be read to its end, and gzip's checksum comes last.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)
}

/// The `tar` crate names the member first, and the cause further down the chain.
fn explain(error: io::Error) -> Failure {
    let chain = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    let message = chain.map(ToString::to_string).collect::<Vec<_>>().join(": ");
    let kind = match error.kind() {
        ErrorKind::Other | ErrorKind::UnexpectedEof | ErrorKind::NotFound => FailureKind::Invalid,
        _ => crate::failure::kind_of(&error),
    };
    failure(kind, format_args!("the archive cannot be unpacked: {message}"))
}
