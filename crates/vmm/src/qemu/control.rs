//! Controls a running QEMU through QMP.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create, open};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use warren_model::Size;

use super::memory::{Fingerprints, written_pages};
use crate::Process;
use crate::error::{Error, Result, Step, blocking};
use crate::monitor::{
    MAX_MONITOR_REPLY_BYTES, Monitor, PendingSnapshot, Scratch, Since, Snapshot, patiently,
};

const LOAD_POLL: Duration = Duration::from_millis(1);

pub(crate) struct Control {
    directory: PathBuf,
    process: Process,
    size: Size,
    /// The pages' hashes at the last snapshot. `None` when that snapshot is not known.
    saved: Option<Fingerprints>,
    /// Keeps the image available to VMs that are launched from the same checkpoint.
    _image: Option<Arc<File>>,
}

impl Control {
    pub(super) fn new(directory: &Path, process: Process, size: Size, image: Arc<File>) -> Self {
        Self {
            saved: Some(Fingerprints::default()),
            _image: Some(image),
            ..Self::adopt(directory, process, size)
        }
    }

    pub(crate) fn adopt(directory: &Path, process: Process, size: Size) -> Self {
        Self { directory: directory.into(), process, size, saved: None, _image: None }
    }

    /// Waits for the snapshot to load, before any packet is sent. Loading changes the tap's header
    /// length, so an earlier packet reaches the guest garbled, and TCP waits a second to resend it.
    pub(super) async fn wait_until_loaded(&self) -> Result<()> {
        let loading = patiently(async {
            while self.execute("query-status", json!({})).await?["status"] == "inmigrate" {
                tokio::time::sleep(LOAD_POLL).await;
            }
            Ok(())
        });
        let loaded = loading.await;
        if loaded.is_err() {
            // Its socket closes as it dies, and its console says why.
            self.process.kill().await;
        }
        loaded.map_err(|_| Error::Exited(String::new()))
    }

    /// One connection for each command, so that there is nothing to restore after a failure.
    async fn execute(&self, command: &str, arguments: Value) -> Result<Value> {
        let id = u64::from_le_bytes(warren_model::random_bytes()).to_string();
        let exchange = async {
            let mut stream = crate::monitor::connect(&self.directory.join(SOCKET)).await?;
            let requests = [
                json!({"execute": "qmp_capabilities"}),
                json!({"execute": command, "arguments": arguments, "id": id}),
            ];
            stream
                .write_all(requests.map(|request| format!("{request}\n")).concat().as_bytes())
                .await?;
            let mut lines = BufReader::new(stream.take(MAX_MONITOR_REPLY_BYTES as u64)).lines();
            // A greeting and events come too, and perhaps the reply to a server that was killed.
            while let Some(line) = lines.next_line().await? {
                let reply: Value = serde_json::from_str(&line).unwrap_or_default();
                if reply["id"] == id {
                    return Ok(reply);
                }
            }
            Err(io::Error::from(io::ErrorKind::UnexpectedEof))
        };
        let reply = patiently(async { exchange.await.step("talk to QEMU") }).await?;
        match reply["error"]["desc"].as_str() {
            Some(reason) => Err(Error::Refused { request: command.into(), reason: reason.into() }),
            None => Ok(reply["return"].clone()),
        }
    }
}

#[async_trait]
impl Monitor for Control {
    async fn stop(&self) -> Result<()> {
        self.execute("stop", json!({})).await.map(drop)
    }

    async fn run(&self) -> Result<()> {
        self.execute("cont", json!({})).await.map(drop)
    }

    async fn limit_disk(&self, bytes_per_s: Option<u64>) -> Result<()> {
        let limits = json!({"device": "disk", "bps": bytes_per_s.unwrap_or(0),
            "bps_rd": 0, "bps_wr": 0, "iops": 0, "iops_rd": 0, "iops_wr": 0});
        self.execute("block_set_io_throttle", limits).await.map(drop)
    }

    fn another(&self) -> Box<dyn Monitor> {
        Box::new(Self::adopt(&self.directory, self.process.clone(), self.size))
    }

    async fn snapshot(&mut self, since: Since, scratch: Scratch) -> Result<PendingSnapshot> {
        let path = std::fs::read_to_string(self.directory.join(DEVICE_STATE_PATH))
            .step("find the device state")?;
        // Despite its name, this saves any machine's devices, without its memory.
        self.execute("xen-save-devices-state", json!({"filename": path, "live": false})).await?;
        let device_state = crate::monitor::read_device_state(
            &File::open(self.directory.join(DEVICE_STATE)).step("open the device state")?,
        )?;

        let saved = self.saved.take().filter(|_| since == Since::LastSnapshot);
        let repeats_pages = saved.is_none();
        let (process, bytes) = (self.process.clone(), u64::from(self.size.memory_mib) << 20);
        let directory = self.directory.clone();
        let (memory, saved) = blocking(move || {
            let file = match scratch {
                Scratch::Memory => memfd_create("snapshot", MemfdFlags::CLOEXEC),
                Scratch::Disk => {
                    open(directory, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::RUSR)
                }
            };
            let (file, mut saved) =
                (file.step("create a snapshot's file")?, saved.unwrap_or_default());
            let pages = written_pages(&process, bytes, &mut saved, file.into());
            Ok((pages.step("read the guest's memory")?, saved))
        })
        .await?;
        self.saved = Some(saved);
        Ok(Box::new(move || Ok(Snapshot { memory, repeats_pages, device_state })))
    }
}

/// This file holds the path to which QEMU writes the device state, for a server that adopts the VM.
pub(super) const DEVICE_STATE_PATH: &str = "device-state-path";

pub(super) const DEVICE_STATE: &str = "device-state";

pub(super) const SOCKET: &str = "qmp.sock";
