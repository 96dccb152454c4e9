//! An object that can be read while it is being downloaded into a file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use tokio::runtime::Handle;
use tokio::sync::{Notify, OnceCell};
use warren_model::Result;
use warren_node::{Explain, blocking};
use warren_store::Source;

use crate::Bucket;
use crate::bucket::CHUNK_BYTES;

pub(super) struct PartialObject {
    bucket: Arc<Bucket>,
    key: String,
    bytes: u64,
    file: Arc<File>,
    /// Each is set once its chunk is in the file.
    chunks: Vec<OnceCell<()>>,
    /// Notified when a reader has to wait for a chunk.
    missed: Arc<Notify>,
    runtime: Handle,
}

impl PartialObject {
    pub(super) fn new(
        bucket: Arc<Bucket>,
        key: String,
        bytes: u64,
        file: File,
        missed: Arc<Notify>,
    ) -> Self {
        let chunks = vec![OnceCell::new(); Bucket::chunks_in(bytes) as usize];
        Self {
            bucket,
            key,
            bytes,
            file: Arc::new(file),
            chunks,
            missed,
            runtime: Handle::current(),
        }
    }

    pub(super) fn is_whole(&self) -> bool {
        self.chunks.iter().all(OnceCell::initialized)
    }

    /// A layer has its header at one end, and its index at the other.
    pub(super) async fn fetch_ends(&self) -> Result<()> {
        tokio::try_join!(self.fetch_chunk(0), self.fetch_chunk(self.chunks.len() - 1)).map(drop)
    }

    /// Downloads all that is missing, in one request.
    pub(super) async fn fetch_all(&self) -> Result<()> {
        match self.chunks.iter().position(|chunk| !chunk.initialized()) {
            Some(first) => self.download(first..self.chunks.len()).await,
            None => Ok(()),
        }
    }

    async fn fetch_chunk(&self, number: usize) -> Result<()> {
        self.chunks[number].get_or_try_init(|| self.download(number..number + 1)).await.copied()
    }

    async fn download(&self, numbers: Range<usize>) -> Result<()> {
        let wanted = numbers.start as u64..numbers.end as u64;
        let mut chunks = self.bucket.get_chunks(&self.key, self.bytes, wanted).await?;
        for number in numbers {
            let (file, chunk) = (self.file.clone(), chunks.try_next().await?.unwrap_or_default());
            let offset = (number * CHUNK_BYTES) as u64;
            blocking(move || file.write_all_at(&chunk, offset).explain()).await?;
            // This fails if the chunk is being fetched by itself, which then sets it.
            let _ = self.chunks[number].set(());
        }
        Ok(())
    }
}

impl Source for PartialObject {
    fn fill(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let end = offset + buffer.len() as u64;
        if end > self.bytes {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let needed = offset as usize / CHUNK_BYTES..(end as usize).div_ceil(CHUNK_BYTES);
        if !self.chunks[needed.clone()].iter().all(OnceCell::initialized) {
            self.missed.notify_one();
            let fetching = try_join_all(needed.map(|number| self.fetch_chunk(number)));
            self.runtime.block_on(fetching).map_err(io::Error::other)?;
        }
        self.file.read_exact_at(buffer, offset)
    }
}
