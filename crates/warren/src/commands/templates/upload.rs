//! Sends a build's context, or an image's archive, to the server.

use std::fs::File;
use std::io::{BufWriter, Seek};
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use futures_util::TryStreamExt;
use reqwest::{Body, Method};
use tokio_util::io::ReaderStream;
use warren_client::Client;
use warren_recipe::pack_context;

use super::follow::transfer_bar;
use crate::progress::Progress;

const CHUNK_BYTES: usize = 256 << 10;

pub(super) struct Files {
    /// A folder, or an archive.
    pub path: PathBuf,
    /// The Dockerfile, which may have its own `.dockerignore`.
    pub dockerfile: Option<PathBuf>,
    /// If false, the files are uploaded only if the server asks for them.
    pub is_needed: bool,
}

pub(super) async fn send(
    client: &Client,
    upload: &str,
    Files { path, dockerfile, .. }: Files,
) -> Result<()> {
    let opening = tokio::task::spawn_blocking(move || {
        if !path.is_dir() {
            return File::open(&path).with_context(|| format!("cannot read {}", path.display()));
        }
        let mut archive = tempfile::tempfile().context("cannot make a temporary file")?;
        pack_context(
            &path,
            dockerfile.as_deref(),
            BufWriter::with_capacity(CHUNK_BYTES, &archive),
        )?;
        archive.rewind()?;
        Ok(archive)
    });
    let file = Progress::during("Packing the files", opening).await??;
    let bar = transfer_bar("Uploading", file.metadata()?.len());
    let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(file), CHUNK_BYTES);
    let counter = bar.clone();
    let body = Body::wrap_stream(chunks.inspect_ok(move |chunk| counter.inc(chunk.len() as u64)));
    let request = client.request(Method::PUT, &["templates", "uploads", upload]).await?;
    let sent = request.body(body).send().await;
    bar.finish_and_clear();
    sent.map(drop)
}
