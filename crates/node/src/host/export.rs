//! Export and import: a checkpoint as one file, streamed at its client's pace.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::io::{StreamReader, SyncIoBridge};
use warren_admission::Permit;
use warren_model::{CheckpointId, Code, Error, ProjectId, Result, Size};
use warren_node_api::{ByteStream, Contents, ImportedCheckpoint, Tenant};
use warren_store::{Delta, Image, Import, Imported, Manifest, Store};

use super::uplink::Uplink;
use super::{Host, MODULES_PREFIX, capture};
use crate::errors::{Explain, blocking};

const QUEUE_LIMIT: Duration = Duration::from_secs(60);
/// A client that sends or reads nothing for this long is given up.
const STALL_LIMIT: Duration = Duration::from_secs(60);
const PIECE_BYTES: usize = 256 << 10;
/// An imported disk may unpack to this much more than its project's quota, for its template's part.
const TEMPLATE_BYTES: u64 = 2 << 30;

fn stalled() -> Error {
    let seconds = STALL_LIMIT.as_secs();
    Code::Interrupted.because(format!("the client did nothing for {seconds} s, or hung up"))
}

/// Sends what is written to a client, from a blocking thread.
struct Pieces(mpsc::Sender<Bytes>, Handle);

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sending = self.0.send_timeout(Bytes::copy_from_slice(bytes), STALL_LIMIT);
        self.1.block_on(sending).map(|()| bytes.len()).map_err(|_| io::Error::other(stalled()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Host {
    pub(crate) async fn export(
        &self,
        project: &ProjectId,
        id: &CheckpointId,
        contents: Contents,
        details: serde_json::Value,
    ) -> Result<ByteStream> {
        let permit = self.transfer_permit(project).await?;
        let checkpoint = self.obtain(id).await?;
        let machine = self.manifest_of(id).await?.machine;
        let modules = match machine.filter(|_| contents == Contents::DiskAndMemory) {
            Some(machine) => Some(self.obtain(&machine.modules).await?),
            None => None,
        };
        let (sender, mut pieces) = mpsc::channel(4);
        let out = BufWriter::with_capacity(PIECE_BYTES, Pieces(sender, Handle::current()));
        let writing = tokio::spawn(blocking(move || {
            let _permit = permit;
            checkpoint.export(modules.as_ref(), details, out).explain()
        }));
        let failure = stream::once(writing).filter_map(async |written| {
            written.unwrap_or_else(|error| Err(Code::Internal.because(error))).err().map(Err)
        });
        Ok(stream::poll_fn(move |context| pieces.poll_recv(context)).map(Ok).chain(failure).boxed())
    }

    pub(crate) async fn import(
        &self,
        Tenant { project, ceilings }: Tenant,
        contents: Contents,
        file: ByteStream,
    ) -> Result<ImportedCheckpoint> {
        let permit = self.transfer_permit(&project).await?;
        let pieces = stream::unfold(file, async |mut file| {
            let piece = timeout(STALL_LIMIT, file.next()).await.unwrap_or(Some(Err(stalled())))?;
            Some((piece.map_err(io::Error::other), file))
        });
        let input = SyncIoBridge::new(StreamReader::new(pieces.fuse().boxed()));
        let import = blocking(move || Import::begin(input).explain()).await?;

        let Manifest { size, machine, names, .. } = &import.header.manifest;
        Size::default().with(Some(size.vcpus), Some(size.memory_mib), Some(size.disk_mib))?;
        let keeps_memory = match machine {
            Some(saved) if contents == Contents::DiskAndMemory => {
                Uplink::new(None, names.clone())?;
                self.check_fits(*size).is_ok() && self.vmms.reader_of(saved).await.is_ok()
            }
            _ => false,
        };
        let admit_disk = move |bytes| match ceilings.storage_mib {
            Some(mib) if bytes > (u64::from(mib) << 20) + TEMPLATE_BYTES => {
                let detail = format!("the disk in the file is larger than the quota of {mib} MiB");
                let cause = io::Error::other(Code::QuotaExceeded.because(detail));
                Err(warren_store::Error::Io { step: "import the file", cause })
            }
            _ => Ok(()),
        };
        let store = self.store.clone();
        blocking(move || {
            let _permit = permit;
            store_import(&store, import.finish(&store, keeps_memory, admit_disk).explain()?)
        })
        .await
    }

    async fn transfer_permit(&self, project: &ProjectId) -> Result<Permit> {
        timeout(QUEUE_LIMIT, self.admission.transfers.take(project)).await.map_err(|_| {
            Code::TooManyRequests
                .because("the project has too many exports and imports under way; try again")
        })
    }
}

fn store_import(store: &Arc<Store>, imported: Imported) -> Result<ImportedCheckpoint> {
    let Imported { header, disk, memory } = imported;
    let (mut manifest, mut device_state) = (capture::manifest(header.manifest.size), Vec::new());
    let mut draft = store.draft(&CheckpointId::generate());
    draft.add(Image::Disk, Delta { parent: None, pages: &disk, compare_with: None }).explain()?;
    if let Some((mut memory, mut machine)) = memory.zip(header.manifest.machine) {
        // Named after its contents, so that no file can replace another kernel's modules.
        machine.modules = format!("{MODULES_PREFIX}{:.48}", memory.modules_digest);
        if store.hold(&machine.modules).is_err() {
            capture::store_disk(store, &machine.modules, &memory.modules)?;
        }
        let (names, mut working_set) = (header.manifest.names, header.manifest.working_set);
        let pages = (memory.pages.image_bytes / warren_store::PAGE as u64) as u32;
        let bounds = working_set.iter().flat_map(|(start, end)| [*start, *end]);
        if !bounds.chain([pages]).is_sorted() {
            working_set.clear();
        }
        memory.pages.put_first(&working_set);
        let delta = Delta { parent: None, pages: &memory.pages, compare_with: None };
        draft.add(Image::Memory, delta).explain()?;
        let (machine, had_volumes) = (Some(machine), header.manifest.had_volumes);
        manifest =
            Manifest { machine, names, working_set, imported: true, had_volumes, ..manifest };
        device_state = memory.device_state;
    }
    let (captured, _) = capture::publish(draft, &manifest, &device_state)?;
    Ok(ImportedCheckpoint { captured, details: header.details })
}
