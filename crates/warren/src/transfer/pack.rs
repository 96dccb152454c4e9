//! A local folder as a tar stream. Links stay links; devices, FIFOs and sockets are left out.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use reqwest::Body;
use tar::{Builder, Header};
use tokio::sync::{mpsc, oneshot};

use super::PIECES_AHEAD;

const PIECE_BYTES: usize = 256 << 10;

/// Fails if anything in the folder cannot be read.
pub(super) fn check(folder: &Path) -> Result<()> {
    walk(folder, Path::new(""), &mut |path, _, metadata| {
        if metadata.is_file() { File::open(path).map(drop) } else { Ok(()) }
    })
}

pub(super) struct Packing(oneshot::Receiver<anyhow::Error>);

impl Packing {
    /// The local error that cut the stream off, if there was one.
    pub(super) fn failure(mut self) -> Option<anyhow::Error> {
        self.0.try_recv().ok()
    }
}

/// Streams the folder as an archive under the name `top`, or only its contents if `top` is empty.
pub(super) fn stream(folder: PathBuf, top: PathBuf) -> (Body, Packing) {
    let (pieces, mut receiver) = mpsc::channel(PIECES_AHEAD);
    let (failed, failure) = oneshot::channel();
    tokio::task::spawn_blocking(move || {
        let mut archive =
            Builder::new(BufWriter::with_capacity(PIECE_BYTES, Pieces(pieces.clone())));
        let packed = walk(&folder, &top, &mut |path, name, metadata| {
            append(&mut archive, path, name, metadata)
        })
        .and_then(|()| Ok(archive.finish().and_then(|()| archive.get_mut().flush())?));
        if let Err(error) = packed
            && !pieces.is_closed()
        {
            let _ = failed.send(error);
            // Fail the stream before the builder's drop writes a valid end-of-archive marker.
            let _ = pieces.blocking_send(Err(ErrorKind::Other.into()));
        }
    });
    let body = Body::wrap_stream(futures_util::stream::poll_fn(move |context| {
        receiver.poll_recv(context)
    }));
    (body, Packing(failure))
}

/// Visits a folder after its contents, so that a read-only folder can be filled when unpacked.
fn walk(
    folder: &Path,
    name: &Path,
    visit: &mut impl FnMut(&Path, &Path, &Metadata) -> io::Result<()>,
) -> Result<()> {
    let cannot = |path: &Path| format!("cannot read {path:?}");
    let entries: io::Result<Vec<_>> = fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    for entry in entries.with_context(|| cannot(folder))? {
        let (path, name) = (folder.join(&entry), name.join(&entry));
        let metadata = fs::symlink_metadata(&path).with_context(|| cannot(&path))?;
        if metadata.is_dir() {
            walk(&path, &name, visit)?;
        } else {
            visit(&path, &name, &metadata).with_context(|| cannot(&path))?;
        }
    }
    if name.as_os_str().is_empty() {
        return Ok(());
    }
    fs::metadata(folder)
        .and_then(|metadata| visit(folder, name, &metadata))
        .with_context(|| cannot(folder))
}

fn append(
    archive: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    metadata: &Metadata,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_metadata(metadata);
    header.set_mode(metadata.permissions().mode() & 0o777);
    if metadata.is_file() {
        let mut contents = File::open(path)?.take(metadata.len());
        archive.append_data(&mut header, name, &mut contents)?;
        if contents.limit() > 0 {
            return Err(io::Error::other("it shrank while it was read"));
        }
    } else if metadata.is_dir() {
        archive.append_data(&mut header, name, io::empty())?;
    } else if metadata.is_symlink() {
        archive.append_link(&mut header, name, fs::read_link(path)?)?;
    }
    Ok(())
}

struct Pieces(mpsc::Sender<io::Result<Vec<u8>>>);

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(Ok(bytes.to_vec())).map_err(|_| ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
