//! The commands that move a checkpoint between installations, as a file.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use reqwest::{Body, Method, Response};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio_util::io::ReaderStream;
use warren_client::escape;
use warren_model::Checkpoint;

use super::Context;
use crate::output::{Format, note};
use crate::progress::Progress;
use crate::signals::Signals;

const STANDARD_STREAM: &str = "-";
const PIECE_BYTES: usize = 256 << 10;

#[derive(clap::Args)]
pub(crate) struct Export {
    /// An id or a name
    checkpoint: String,
    /// The file to write, or - for standard output
    file: PathBuf,
    /// Export only the disk
    #[arg(long)]
    no_memory: bool,
}

impl Export {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let file = &self.file;
        let cannot = || format!("cannot write {file:?}");
        if file == STANDARD_STREAM {
            ensure!(!io::stdout().is_terminal(), "standard output is a terminal; name a file");
            return self.download(context, tokio::io::stdout()).await;
        }
        let names_folder = file.is_dir() || file.as_os_str().as_encoded_bytes().ends_with(b"/");
        ensure!(!names_folder, "{file:?} is a folder; name a file");
        // A device or a pipe must not be replaced.
        if file.exists() && !file.is_file() {
            let stream = tokio::fs::File::create(file).await.with_context(cannot)?;
            return self.download(context, stream).await;
        }
        // Under another name until it is whole, so that a failure leaves any earlier file as it was.
        let file = std::path::absolute(file.canonicalize().unwrap_or(file.clone()))?;
        let folder = file.parent().unwrap_or(&file);
        ensure!(folder.is_dir(), "there is no folder {folder:?}");
        let partial = tempfile::NamedTempFile::new_in(folder).with_context(cannot)?;
        let downloading = self.download(context, tokio::fs::File::from(partial.reopen()?));
        Signals::catch()?.interrupt(downloading).await?;
        partial.as_file().sync_all().with_context(cannot)?;
        partial.persist(&file).map(drop).with_context(cannot)
    }

    async fn download(&self, context: &Context, out: impl AsyncWrite + Unpin) -> Result<()> {
        let client = context.connect().await?;
        let path = ["checkpoints", &self.checkpoint, "export"];
        let request =
            client.request(Method::GET, &path).await?.query(&[("memory", !self.no_memory)]);
        Progress::during("Exporting", async { save(request.send().await?, out).await }).await
    }
}

async fn save(mut response: Response, mut out: impl AsyncWrite + Unpin) -> Result<()> {
    let broke_off = "the export broke off; the server's log says why";
    while let Some(piece) = response.chunk().await.context(broke_off)? {
        out.write_all(&piece).await.context("cannot write the export")?;
    }
    out.flush().await.context("cannot write the export")
}

#[derive(clap::Args)]
pub(crate) struct ImportFile {
    /// A file that `warren export` wrote, or - for standard input
    pub file: Option<PathBuf>,
    /// A name for the checkpoint
    #[arg(long, requires = "file")]
    name: Option<String>,
    /// Import only the disk
    #[arg(long, requires = "file")]
    no_memory: bool,
}

impl ImportFile {
    pub(crate) async fn run(&self, context: &Context, file: &Path) -> Result<()> {
        let body = if file == STANDARD_STREAM {
            Body::wrap_stream(ReaderStream::with_capacity(tokio::io::stdin(), PIECE_BYTES))
        } else {
            ensure!(!file.is_dir(), "{file:?} is a folder; name a file that `warren export` wrote");
            let opened = tokio::fs::File::open(file).await;
            let opened = opened.with_context(|| format!("cannot read {file:?}"))?;
            Body::wrap_stream(ReaderStream::with_capacity(opened, PIECE_BYTES))
        };
        let client = context.connect().await?;
        let memory = self.no_memory.then_some("false");
        let request = client.request(Method::POST, &["checkpoints", "import"]).await?;
        let request = request.query(&[("name", self.name.as_deref()), ("memory", memory)]);
        let request = request.header("content-type", "application/octet-stream").body(body);
        let checkpoint: Checkpoint = Progress::during("Importing", request.read()).await?;
        if matches!(context.format, Format::Text) && !checkpoint.has_memory && !self.no_memory {
            note(
                "only the disk was imported: memory needs an admin key, a file that has it, and a host like the one that saved it",
            );
        }
        context.format.show(&checkpoint, |checkpoint| escape(&checkpoint.id))
    }
}
