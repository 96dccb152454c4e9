//! Copies files and folders into a sandbox.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use reqwest::{Body, Method};
use tokio_util::io::ReaderStream;
use warren_client::code_of;
use warren_model::{Code, FileType, limits};

use super::{Files, base_name, pack};

const READ_BYTES: usize = 256 << 10;

pub(crate) struct Upload {
    local: String,
    source: Source,
    /// The copy's name inside a destination folder. `None` means a folder's contents.
    name: Option<String>,
    remote: Option<String>,
}

enum Source {
    /// Opened once, since it may be a pipe.
    File {
        file: File,
        mode: u32,
    },
    Folder,
}

impl Upload {
    /// Checks that all of `local` can be read. By default it goes into the user's home.
    pub(crate) fn prepare(local: &str, remote: Option<&str>) -> Result<Self> {
        remote.map_or(Ok(()), |remote| limits::check_path("REMOTE", remote))?;
        let cannot = || format!("cannot read {local:?}");
        let metadata = fs::metadata(local).with_context(cannot)?;
        let source = if metadata.is_dir() {
            pack::check(Path::new(local))?;
            Source::Folder
        } else {
            let mode =
                if metadata.is_file() { metadata.permissions().mode() & 0o777 } else { 0o644 };
            Source::File { file: File::open(local).with_context(cannot)?, mode }
        };
        let name = base_name(local).map(str::to_owned);
        Ok(Self { local: local.to_owned(), source, name, remote: remote.map(str::to_owned) })
    }

    pub(crate) async fn send(self, files: Files<'_>) -> Result<()> {
        let cannot = format!("cannot copy {:?} in", self.local);
        self.put(files).await.context(cannot)
    }

    async fn put(self, files: Files<'_>) -> Result<()> {
        let remote = self.remote.as_deref().unwrap_or("./");
        let path = place_in(files, remote, self.name.as_deref()).await?;
        match self.source {
            Source::File { file, mode } => {
                let body = Body::wrap_stream(ReaderStream::with_capacity(
                    tokio::fs::File::from_std(file),
                    READ_BYTES,
                ));
                let request = files.request(Method::PUT, None, &path).await?;
                request.query(&[("mode", format!("{mode:o}"))]).body(body).send().await?;
            }
            Source::Folder => {
                // Unpack into the parent, so that the folder itself gets its mode too.
                let (parent, top) = match base_name(&path).filter(|_| self.name.is_some()) {
                    Some(top) => (
                        format!("{}.", path.strip_suffix(top).unwrap_or_default()),
                        PathBuf::from(top),
                    ),
                    None => (path, PathBuf::new()),
                };
                let (body, packing) = pack::stream(self.local.into(), top);
                let sent = files
                    .request(Method::PUT, Some("archive"), &parent)
                    .await?
                    .body(body)
                    .send()
                    .await;
                // Report a local read error first, since it is what made the request fail.
                if let Some(error) = packing.failure() {
                    return Err(error);
                }
                sent?;
            }
        }
        Ok(())
    }
}

/// Where a copy called `name` goes. Without a name it is a folder's contents.
pub(super) async fn place_in(files: Files<'_>, remote: &str, name: Option<&str>) -> Result<String> {
    Ok(match name {
        Some(name) if is_folder(files, remote).await? => {
            format!("{}/{name}", remote.trim_end_matches('/'))
        }
        _ => remote.to_owned(),
    })
}

pub(crate) async fn is_folder(files: Files<'_>, path: &str) -> Result<bool> {
    if path.ends_with('/') {
        return Ok(true);
    }
    match files.stat(path).await {
        // Listing follows the link.
        Ok(link) if link.kind == FileType::Symlink => {
            let listing =
                files.request(Method::GET, Some("list"), path).await?.query(&[("limit", 1)]);
            Ok(listing.send().await.is_ok())
        }
        Ok(found) => Ok(found.kind == FileType::Directory),
        Err(error) if code_of(&error) == Some(Code::FileNotFound) => Ok(false),
        Err(error) => Err(error),
    }
}
