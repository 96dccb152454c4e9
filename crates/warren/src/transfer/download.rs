//! Copies files and folders out of a sandbox.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes};
use reqwest::{Method, Response};
use rustix::fs::{Access, access};
use tokio::sync::mpsc;
use warren_client::{Unreached, code_of};
use warren_model::{Code, FileType, limits};

use super::folder::Folder;
use super::{Files, PIECES_AHEAD, PLAIN_MODE, base_name};
use crate::output::note;

pub(crate) struct Download {
    pub remote: String,
    destination: Destination,
}

#[derive(Clone)]
enum Destination {
    /// The copy gets this name in this folder.
    Named(PathBuf, OsString),
    /// A folder's contents go straight into this one.
    Contents(PathBuf),
    /// A device or a pipe, such as `/dev/stdout`, which must not be replaced.
    Stream(PathBuf),
}

impl Download {
    /// Checks that `local` can be written. By default it is the base name, in the present folder.
    pub(crate) fn prepare(remote: &str, local: Option<&str>) -> Result<Self> {
        limits::check_path("REMOTE", remote)?;
        let destination = Destination::choose(base_name(remote), local)?;
        if let Destination::Named(folder, _) | Destination::Contents(folder) = &destination {
            check_writable(folder).with_context(|| format!("cannot write in {folder:?}"))?;
        }
        Ok(Self { remote: remote.to_owned(), destination })
    }

    pub(crate) async fn fetch(&self, files: Files<'_>) -> Result<()> {
        self.get(files).await.with_context(|| format!("cannot copy {:?} out", self.remote))
    }

    async fn get(&self, files: Files<'_>) -> Result<()> {
        let destination = self.destination.clone();
        let found = files.stat(&self.remote).await?;
        if found.kind != FileType::Directory {
            let mode = if found.kind == FileType::File { found.mode } else { PLAIN_MODE };
            match files.request(Method::GET, None, &self.remote).await?.send().await {
                // The symlink points to a folder, which is fetched as an archive below.
                Err(error)
                    if found.kind == FileType::Symlink
                        && code_of(&error) == Some(Code::FileConflict) => {}
                response => {
                    return receive(response?, move |body| destination.save_file(mode, body)).await;
                }
            }
        }
        let response =
            files.request(Method::GET, Some("archive"), &self.remote).await?.send().await?;
        receive(response, move |body| destination.save_folder(body)).await
    }
}

impl Destination {
    fn choose(name: Option<&str>, local: Option<&str>) -> Result<Self> {
        let Some(typed) = local else {
            return Ok(Self::Named(
                ".".into(),
                name.context("say where this folder should go, as in `.:copy`")?.into(),
            ));
        };
        ensure!(!typed.is_empty(), "the local path is empty");
        let path = PathBuf::from(typed);
        let is_folder = typed.ends_with('/') || path.is_dir();
        let is_ours = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"]
            .iter()
            .any(|own| path.starts_with(own));
        Ok(match (name, path.parent().zip(path.file_name())) {
            (Some(name), _) if is_folder => Self::Named(path, name.into()),
            (Some(_), _) if is_ours || path.metadata().is_ok_and(|found| !found.is_file()) => {
                Self::Stream(path)
            }
            (Some(_), Some((parent, name))) => {
                Self::Named(Path::new(".").join(parent), name.into())
            }
            _ => Self::Contents(path),
        })
    }

    fn save_file(self, mode: u32, mut body: impl Read) -> Result<()> {
        match self {
            Self::Named(folder, name) => Folder::create(&folder)?
                .save(&name, mode, body)
                .with_context(|| format!("cannot write {:?}", folder.join(&name))),
            Self::Stream(path) => {
                // Duplicate the descriptor: reopening a redirected file would lose its offset.
                let stream = match path.to_str() {
                    Some("/dev/stdout") => {
                        io::stdout().as_fd().try_clone_to_owned().map(File::from)
                    }
                    Some("/dev/stderr") => {
                        io::stderr().as_fd().try_clone_to_owned().map(File::from)
                    }
                    _ => File::options().append(true).open(&path),
                };
                let written = stream.and_then(|mut stream| io::copy(&mut body, &mut stream));
                written.map(drop).with_context(|| format!("cannot write {path:?}"))
            }
            Self::Contents(_) => bail!("it is not a folder"),
        }
    }

    fn save_folder(self, archive: impl Read) -> Result<()> {
        let folder = match self {
            Self::Named(parent, name) => Folder::create(&parent)?.enter(&name, 0o777)?,
            Self::Contents(path) => Folder::create(&path)?,
            Self::Stream(path) => bail!("it is a folder, and {path:?} is not"),
        };
        folder.unpack(archive, |name, why| note(format_args!("left out {name:?}: {why}")))
    }
}

/// Checks the nearest existing ancestor, since missing folders will be created in it.
fn check_writable(folder: &Path) -> Result<()> {
    let folder = std::path::absolute(folder)?;
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(&folder);
    ensure!(fs::metadata(nearest)?.is_dir(), "{nearest:?} is not a folder");
    Ok(access(nearest, Access::WRITE_OK | Access::EXEC_OK)?)
}

/// Hands the body to `save`, on a thread that may block. If this is cancelled, reading fails.
async fn receive(
    mut response: Response,
    save: impl FnOnce(BodyReader) -> Result<()> + Send + 'static,
) -> Result<()> {
    let (sender, pieces) = mpsc::channel(PIECES_AHEAD);
    let saving =
        tokio::task::spawn_blocking(|| save(BodyReader { pieces, piece: Some(Bytes::new()) }));
    let feeding = async move {
        loop {
            let piece = response.chunk().await.map_err(Unreached::from)?;
            let last = piece.is_none();
            if sender.send(piece).await.is_err() || last {
                return anyhow::Ok(());
            }
        }
    };
    let fed = feeding.await;
    let saved = saving.await?;
    fed.context("the download was cut off").and(saved)
}

struct BodyReader {
    /// `None` marks the end, so that a body which is cut off cannot pass for a whole one.
    pieces: mpsc::Receiver<Option<Bytes>>,
    piece: Option<Bytes>,
}

impl Read for BodyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.as_ref().is_some_and(Bytes::is_empty) {
            self.piece = self.pieces.blocking_recv().ok_or(io::ErrorKind::ConnectionAborted)?;
        }
        self.piece.as_mut().map_or(Ok(0), |piece| piece.reader().read(buffer))
    }
}
