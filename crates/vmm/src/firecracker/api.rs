//! Controls a running Firecracker through its HTTP API.

use std::fs::File;
use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use http::Method;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustix::fs::{AtFlags, Mode, OFlags};
use serde_json::{Value, json};
use warren_model::Size;
use warren_store::Pages;

use super::balloon::EmptyBlocks;
use crate::Process;
use crate::error::{Error, Result, Step};
use crate::monitor::{
    MAX_MONITOR_REPLY_BYTES, Monitor, PendingSnapshot, Scratch, Since, Snapshot, patiently,
};

pub(super) const SOCKET: &str = "api.sock";
/// A tmpfs in the jail. Firecracker syncs snapshots with the guest stopped, which is free there.
pub(super) const SNAPSHOTS: &str = "snapshots";
const SNAPSHOTS_ON_DISK: &str = "snapshots-on-disk";

#[derive(Clone)]
pub(crate) struct Api {
    process: Process,
    size: Size,
    uid: u32,
    pub(super) is_bare: bool,
    empty: Arc<Mutex<EmptyBlocks>>,
    /// Kept between requests, which shortens the time that a guest is stopped.
    idle_connection: Arc<Mutex<Option<SendRequest<Full<Bytes>>>>>,
}

impl Api {
    pub(crate) fn new(process: Process, size: Size, uid: u32) -> Self {
        let (empty, idle_connection) = Default::default();
        Self { process, size, uid, is_bare: false, empty, idle_connection }
    }

    /// The jail as the VMM sees it, with the mounts that only it has.
    fn open_root(&self) -> Result<File> {
        let link = if self.is_bare { "cwd" } else { "root" };
        let root = File::open(format!("/proc/{}/{link}", self.process.pid()));
        // Checked after opening, so the pid cannot have been reused.
        if self.process.has_exited() {
            Err(Error::Exited(String::new()))
        } else {
            root.step("open the jail")
        }
    }

    async fn connection(&self) -> Result<SendRequest<Full<Bytes>>> {
        let idle = self.idle_connection.lock().take();
        if let Some(mut sender) = idle
            && sender.ready().await.is_ok()
        {
            return Ok(sender);
        }
        let root = self.open_root()?;
        let socket = crate::process::path_of(&root).join(SOCKET);
        let stream = crate::monitor::connect(&socket).await.step("talk to Firecracker")?;
        let handshake = http1::handshake(TokioIo::new(stream)).await;
        let (sender, connection) =
            handshake.map_err(io::Error::other).step("talk to Firecracker")?;
        tokio::spawn(connection);
        Ok(sender)
    }

    pub(super) async fn call(&self, method: Method, path: &str, body: Value) -> Result<()> {
        let mut sender = patiently(self.connection()).await?;
        let exchange = async {
            let request = http::Request::builder()
                .method(method)
                .uri(path)
                .header("content-type", "application/json");
            let (head, reply) = sender
                .send_request(request.body(Full::new(Bytes::from(body.to_string())))?)
                .await?
                .into_parts();
            let reply = Limited::new(reply, MAX_MONITOR_REPLY_BYTES).collect().await?.to_bytes();
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>((head.status, reply))
        };
        let (status, reply) = patiently(async {
            exchange.await.map_err(io::Error::other).step("talk to Firecracker")
        })
        .await?;
        if status.is_success() {
            *self.idle_connection.lock() = Some(sender);
            return Ok(());
        }
        let fault: Value = serde_json::from_slice(&reply).unwrap_or_default();
        Err(Error::Refused {
            request: path.into(),
            reason: fault["fault_message"].as_str().unwrap_or(status.as_str()).into(),
        })
    }
}

#[async_trait]
impl Monitor for Api {
    async fn stop(&self) -> Result<()> {
        self.call(Method::PATCH, "/vm", json!({"state": "Paused"})).await
    }

    async fn run(&self) -> Result<()> {
        self.call(Method::PATCH, "/vm", json!({"state": "Resumed"})).await
    }

    async fn limit_disk(&self, bytes_per_s: Option<u64>) -> Result<()> {
        // A bucket of size 0 sets no limit.
        let bandwidth = json!({"size": bytes_per_s.unwrap_or(0), "refill_time": 1000});
        let drive = json!({"drive_id": "disk", "rate_limiter": {"bandwidth": bandwidth}});
        self.call(Method::PATCH, "/drives/disk", drive).await
    }

    fn another(&self) -> Box<dyn Monitor> {
        Box::new(self.clone())
    }

    async fn snapshot(&mut self, since: Since, scratch: Scratch) -> Result<PendingSnapshot> {
        // Only a tmpfs reports a diff's holes reliably, so a snapshot on disk must be a full one.
        let (since, place) = match scratch {
            Scratch::Memory => (since, SNAPSHOTS),
            Scratch::Disk => (Since::Launch, SNAPSHOTS_ON_DISK),
        };
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let root = self.open_root()?;
        if scratch == Scratch::Disk {
            // It may be there already.
            let _ = rustix::fs::mkdirat(&root, place, Mode::empty());
        }
        let folder = rustix::fs::openat(root, place, flags, Mode::empty())
            .step("open the jail's folder for snapshots")?;
        rustix::fs::fchmod(&folder, Mode::from_raw_mode(0o755))
            .step("open the jail's folder for snapshots")?;
        let remove = |name| _ = rustix::fs::unlinkat(&folder, name, AtFlags::empty());
        // We make the files and keep them open, so the VMM cannot have us read another.
        let create = |name| {
            remove(name);
            let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = File::from(
                rustix::fs::openat(&folder, name, flags, Mode::RUSR | Mode::WUSR)
                    .step("create a snapshot's file")?,
            );
            std::os::unix::fs::fchown(&file, Some(self.uid), Some(self.uid))
                .step("hand a snapshot's file to the VMM")
                .map(|()| file)
        };
        let (memory, state) = (create("memory")?, create("state")?);
        // Writing a diff clears the dirty bitmap, so a lost diff calls for a full snapshot.
        let kind = if since == Since::Launch { "Full" } else { "Diff" };
        let request = json!({"snapshot_type": kind, "mem_file_path": format!("{place}/memory"), "snapshot_path": format!("{place}/state")});
        let image_bytes = u64::from(self.size.memory_mib) << 20;
        if since == Since::Launch {
            *self.empty.lock() = EmptyBlocks::default();
        }
        // Read this first, since writing the snapshot touches the pages. A dead VMM would seem
        // empty, but then the snapshot fails too.
        let emptied = self.empty.lock().emptied(&self.process, image_bytes).unwrap_or_default();
        let created = self.call(Method::PUT, "/snapshot/create", request).await;
        ["memory", "state"].into_iter().for_each(remove);
        created?;

        let empty = self.empty.clone();
        Ok(Box::new(move || {
            let mut memory = Pages::in_sparse(memory, image_bytes)?;
            // The file has a hole wherever Firecracker wrote nothing, which reads as zeros.
            memory.ranges = empty.lock().advance(&emptied, memory.ranges);
            let device_state = crate::monitor::read_device_state(&state)?;
            Ok(Snapshot { memory, repeats_pages: since == Since::Launch, device_state })
        }))
    }
}
