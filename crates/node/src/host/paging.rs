//! Serves guests' memory as they touch it: starts the pager, and gives it the pages of checkpoints
//! that are still being downloaded.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use warren_model::{Code, Result};
use warren_pager::forward::{Answer, Request, SOCKET};
use warren_store::{Checkpoint, Image, ImageReader, Manifest, ReadPages};
use warren_vmm::{PagedMemory, Pager};

use super::Host;
use crate::errors::{Explain, blocking};

/// The wait after a failure to accept, as when the host is out of descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// Each waits for the object store on a blocking thread, of which a download needs some too.
const READERS: usize = 64;
const READER_WAIT: Duration = Duration::from_secs(2);

impl Host {
    /// Opens the checkpoint's memory, and begins to read its working set. `None` on a host without
    /// FUSE, where the memory has to be unpacked whole. Blocks.
    pub(super) fn page(
        &self,
        checkpoint: &Checkpoint,
        manifest: &Manifest,
    ) -> Result<Option<PagedMemory>> {
        let Some(pager) = self.pager()? else { return Ok(None) };
        let bytes = u64::from(manifest.size.memory_mib) << 20;
        let memory = pager.open(checkpoint.id(), bytes).explain()?;
        let (own_memory, working_set) = (memory.clone(), manifest.working_set.clone());
        // A failure only leaves the pages to be read when they are touched.
        tokio::task::spawn_blocking(move || own_memory.read_ahead(&working_set));
        Ok(Some(memory))
    }

    fn pager(&self) -> Result<Option<Arc<Pager>>> {
        let mut pager = self.pager.lock();
        if pager.as_ref().is_none_or(|pager| pager.process.has_exited()) {
            *pager = match Pager::start(self.store.filesystem().path(), self.cgroups).explain() {
                Ok(started) => {
                    let process = started.process.clone();
                    self.until_closed(async move {
                        process.exited().await;
                        tracing::error!("the pager has died, and the VMs that it served are lost");
                    });
                    Some(Arc::new(started))
                }
                Err(error) if error.code == Code::NoCapacity => return Err(error),
                Err(error) => {
                    tracing::warn!(%error, "memory is unpacked whole; see `warren doctor`");
                    None
                }
            };
        }
        Ok(pager.clone())
    }

    /// Listens for pagers, this server's and earlier ones'.
    pub(super) fn answer_pagers(self: &Arc<Self>) -> Result<()> {
        let listen = || {
            // Through a descriptor, since a socket's path may have only 107 bytes.
            let store = File::open(self.store.filesystem().path())?;
            let socket = format!("/proc/self/fd/{}/{SOCKET}", store.as_raw_fd());
            let partial = format!("{socket}.partial");
            let _ = fs::remove_file(&partial);
            let listener = UnixListener::bind(&partial)?;
            // A pager that found no socket would give up on its VM.
            fs::rename(partial, socket).map(|()| listener)
        };
        let (listener, host) = (listen().explain()?, self.clone());
        let readers = Arc::new(Semaphore::new(READERS));
        self.until_closed(async move {
            loop {
                match listener.accept().await {
                    Ok((pager, _)) => {
                        host.until_closed(host.clone().answer_pager(pager, readers.clone()))
                    }
                    Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
                }
            }
        });
        Ok(())
    }

    /// A connection's requests are all for one checkpoint.
    async fn answer_pager(self: Arc<Self>, pager: UnixStream, readers: Arc<Semaphore>) {
        let (mut pager, mut line, mut image) = (BufReader::new(pager), String::new(), None);
        let answering = async {
            while pager.read_line(&mut line).await? > 0 {
                let request = serde_json::from_str(&std::mem::take(&mut line))?;
                let reply = self.read_for_pager(request, &mut image, &readers).await.unwrap_or_else(|error| {
                    tracing::warn!(%error, "a guest waits for memory that cannot be downloaded");
                    image = None;
                    let is_lost =
                        matches!(error.code, Code::CheckpointDamaged | Code::CheckpointNotFound);
                    vec![if is_lost { Answer::Never } else { Answer::Later } as u8]
                });
                pager.write_all(&reply).await?;
            }
            io::Result::Ok(())
        };
        // The pager connects again if it still wants the pages.
        let _ = answering.await;
    }

    async fn read_for_pager(
        &self,
        Request { checkpoint, first_page, bytes }: Request,
        image: &mut Option<Arc<ImageReader>>,
        readers: &Arc<Semaphore>,
    ) -> Result<Vec<u8>> {
        let image = match image {
            Some(image) => image.clone(),
            None => {
                let checkpoint = self.obtain_to_read(&checkpoint).await?;
                let opened = blocking(move || checkpoint.image(Image::Memory).explain()).await?;
                image.insert(Arc::new(opened)).clone()
            }
        };
        let permit = timeout(READER_WAIT, readers.clone().acquire_owned()).await;
        let permit =
            permit.map_err(|_| Code::StorageUnavailable.because("the object store is slow"))?;
        blocking(move || {
            let _permit = permit;
            let mut reply = vec![Answer::Pages as u8; 1 + bytes];
            image.read_pages(first_page, &mut reply[1..]).explain().map(|()| reply)
        })
        .await
    }
}
