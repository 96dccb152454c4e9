//! Firecracker, under its jailer.

mod balloon;
mod copied_memory;
mod version;

use std::fs::{self, File};
use std::io;
use std::io::ErrorKind::{ConnectionRefused, NotFound};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use http::Method;
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::mount::{MountFlags, mount, mount_bind, mount_remount};
use serde_json::{Value, json};
use warren_model::Size;
use warren_store::{Image, Pages};

use self::balloon::UsedBlocks;
use self::copied_memory::Loader;
pub use self::version::has_balloon_flaw;
use crate::error::{Error, Result, Step, blocking};
use crate::jail::{KERNEL_ARGUMENTS, Plan, Start, Vmm};
use crate::monitor::{MAX_MONITOR_REPLY_BYTES, Monitor, Scratch, Since, Snapshot, patiently};
use crate::network::TAP;
use crate::spawn::{Confinement, spawn, spawn_bare};
use crate::{Jail, Process};

const SOCKET: &str = "api.sock";
/// A tmpfs in the jail. Firecracker syncs snapshots with the guest stopped, which is free there.
const SNAPSHOTS: &str = "snapshots";
const SNAPSHOTS_ON_DISK: &str = "snapshots-on-disk";
const SOCKET_POLL: Duration = Duration::from_millis(1);

pub struct Firecracker {
    binary: PathBuf,
    jailer: PathBuf,
    version: String,
    snapshot_version: String,
}

impl Firecracker {
    /// Fails with [`Error::TooOld`] if either program is older than Warren supports.
    pub fn new(binary: &Path, jailer: &Path) -> Result<Self> {
        // The jailer names the jail after the binary's real name, with symlinks resolved.
        let binary = binary.canonicalize().step("find Firecracker")?;
        let jailer = jailer.canonicalize().step("find the jailer")?;
        let recent_version =
            |program: &Path| match crate::process::version_of(program, "--version")? {
                version if version::is_too_old(&version) => {
                    Err(Error::TooOld { program: program.into(), version, oldest: version::OLDEST })
                }
                version => Ok(version),
            };
        let version = recent_version(&binary)?;
        recent_version(&jailer)?;
        let snapshot_version = crate::process::version_of(&binary, "--snapshot-version")?;
        Ok(Self { binary, jailer, version, snapshot_version })
    }

    pub fn binary(&self) -> &Path {
        &self.binary
    }

    pub fn jailer(&self) -> &Path {
        &self.jailer
    }

    fn jailed(&self, jail: &Jail) -> Command {
        let mut command = Command::new(&self.jailer);
        let uid = jail.uid.to_string();
        command.args(["--id", &jail.id, "--uid", &uid, "--gid", &uid]);
        command.arg("--exec-file").arg(&self.binary).arg("--chroot-base-dir").arg(&jail.directory);
        command.arg("--");
        command
    }

    fn bare(&self, root: &Path) -> Command {
        let mut command = Command::new(&self.binary);
        command.current_dir(root).arg("--no-seccomp");
        command
    }
}

#[async_trait]
impl Vmm for Firecracker {
    fn kind(&self) -> warren_model::Vmm {
        warren_model::Vmm::Firecracker
    }

    fn version(&self) -> &str {
        &self.version
    }

    fn snapshot_version(&self) -> Option<&str> {
        Some(&self.snapshot_version)
    }

    fn boots_with_balloon(&self) -> bool {
        !has_balloon_flaw(&self.version)
    }

    async fn start(&self, jail: &mut Jail, plan: Plan) -> Result<(Process, Box<dyn Monitor>)> {
        // Firecracker opens the tap itself, which it cannot while we have it open.
        jail.tap = None;
        let root = jail
            .directory
            .join(self.binary.file_name().unwrap_or_default())
            .join(&jail.id)
            .join("root");
        let mut command = if jail.is_bare() { self.bare(&root) } else { self.jailed(jail) };
        command.env_clear().args(["--api-sock", SOCKET, "--level", "Error"]);

        let copies_memory =
            matches!(plan.start, Start::Load { balloon: true, .. }) && !self.boots_with_balloon();
        let requests = match plan.start {
            Start::Boot { .. } => boot_requests(plan.size, self.boots_with_balloon()),
            Start::Load { .. } => vec![load_request(copies_memory)],
        };
        let (own_jail, own_root) = (jail.clone(), root.clone());
        let (process, used, loader) = blocking(move || {
            let image = furnish(&own_root, &plan)?;
            let used = image.as_ref().map(UsedBlocks::of_image).unwrap_or_default();
            let listen = |image| Loader::listen(&own_root, own_jail.uid, image);
            let loader = image.filter(|_| copies_memory).map(listen).transpose()?;
            let arrange = || arrange_mounts(&own_root);
            let process = if own_jail.is_bare() {
                spawn_bare(&own_jail, command, Vec::new(), arrange)
            } else {
                spawn(&own_jail, command, Confinement::ByJailer, arrange)
            };
            Ok((process?, used, loader))
        })
        .await?;

        let api =
            Api { is_bare: jail.is_bare(), used, ..Api::new(process.clone(), jail.size, jail.uid) };
        let starting = async {
            let began = Instant::now();
            while let Err(error) = crate::monitor::connect(&root.join(SOCKET)).await {
                if !matches!(error.kind(), NotFound | ConnectionRefused) {
                    return Err(error).step("talk to Firecracker");
                }
                // On a slow or busy host, steady polling would take the CPU that the VMM needs.
                tokio::time::sleep(SOCKET_POLL.max(began.elapsed() / 8)).await;
            }
            let requesting = async {
                for (path, body) in requests {
                    api.call(Method::PUT, path, body).await?;
                }
                Ok(())
            };
            let Some(loader) = loader else { return requesting.await };
            tokio::try_join!(requesting, loader.fill())?;
            api.run().await
        };
        let started = tokio::select! {
            started = patiently(starting) => started,
            () = process.exited() => Err(Error::Exited(String::new())),
        };
        if started.is_err() {
            process.kill().await;
        }
        started?;
        // Firecracker has read these, and a kernel takes tens of megabytes.
        for name in ["kernel", "initramfs", "state"] {
            let _ = fs::remove_file(root.join(name));
        }
        Ok((process, Box::new(api)))
    }
}

/// Puts the VM's files into the jail. The VMM owns only the disk; the rest is read-only to it.
/// Returns the memory image, if there is one to load.
fn furnish(root: &Path, plan: &Plan) -> Result<Option<File>> {
    let link =
        |file: &Path, name| fs::hard_link(file, root.join(name)).step("link a file into the jail");
    fs::create_dir_all(root.join(SNAPSHOTS)).step("create the jail")?;
    link(&plan.disk, "disk")?;
    link(&plan.modules.flat(Image::Disk)?.1, "modules")?;
    match &plan.start {
        Start::Boot { kernel, initramfs } => {
            let copy = |file, name| fs::copy(file, root.join(name)).map(drop);
            copy(kernel, "kernel")
                .and_then(|()| copy(initramfs, "initramfs"))
                .step("copy the kernel into the jail")?;
            Ok(None)
        }
        Start::Load { checkpoint, device_state, .. } => {
            let (image, path) = checkpoint.flat(Image::Memory)?;
            link(&path, "memory")?;
            let state = root.join("state");
            fs::write(&state, device_state)
                .and_then(|()| fs::set_permissions(&state, fs::Permissions::from_mode(0o444)))
                .step("write the device state")?;
            Ok(Some(image))
        }
    }
}

/// These mounts are only in the VMM's namespace.
fn arrange_mounts(root: &Path) -> Result<()> {
    // The jail holds the VMM and its `/dev/kvm`, and the store may be mounted `noexec` or `nodev`.
    mount_bind(root, root)
        .and_then(|()| mount_remount(root, MountFlags::BIND | MountFlags::NOSUID, ""))
        .step("let programs and devices work in the jail")?;
    let directory = &root.join(SNAPSHOTS);
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    // A diff snapshot's pages are found from its holes, which huge pages would blur. A kernel
    // without huge pages rejects the option. The VM's cgroup bounds the size.
    mount("tmpfs", directory, "tmpfs", flags, c"mode=0755,size=0,huge=never")
        .or_else(|_| mount("tmpfs", directory, "tmpfs", flags, c"mode=0755,size=0"))
        .step("mount the jail's folder for snapshots")
}

/// A guest whose memory is `copied` waits to be resumed until that is done.
fn load_request(copied: bool) -> (&'static str, Value) {
    let (backend, path) = if copied { ("Uffd", copied_memory::SOCKET) } else { ("File", "memory") };
    let memory = json!({"backend_type": backend, "backend_path": path});
    // A snapshot does not record dirty-page tracking, so each load turns it on again.
    (
        "/snapshot/load",
        json!({"snapshot_path": "state", "mem_backend": memory, "track_dirty_pages": true, "resume_vm": !copied}),
    )
}

fn boot_requests(
    Size { vcpus, memory_mib, .. }: Size,
    balloon: bool,
) -> Vec<(&'static str, Value)> {
    let arguments = format!("{KERNEL_ARGUMENTS} reboot=k");
    let mut requests = vec![
        (
            "/machine-config",
            json!({"vcpu_count": vcpus, "mem_size_mib": memory_mib, "track_dirty_pages": true}),
        ),
        (
            "/boot-source",
            json!({"kernel_image_path": "kernel", "initrd_path": "initramfs", "boot_args": arguments}),
        ),
        // Honouring the guest's flushes keeps its disk sound through a power cut.
        (
            "/drives/disk",
            json!({"drive_id": "disk", "path_on_host": "disk", "is_root_device": false, "cache_type": "Writeback"}),
        ),
        (
            "/drives/modules",
            json!({"drive_id": "modules", "path_on_host": "modules", "is_root_device": false, "is_read_only": true}),
        ),
        (
            "/network-interfaces/eth0",
            json!({"iface_id": "eth0", "host_dev_name": TAP, "guest_mac": crate::network::mac_text(warren_protocol::GUEST_MAC)}),
        ),
    ];
    if balloon {
        // The balloon never inflates. It is there only for free page reporting.
        requests.push((
            "/balloon",
            json!({"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true}),
        ));
    }
    requests.push(("/actions", json!({"action_type": "InstanceStart"})));
    requests
}

pub(crate) struct Api {
    process: Process,
    size: Size,
    uid: u32,
    is_bare: bool,
    used: UsedBlocks,
}

impl Api {
    pub(crate) fn new(process: Process, size: Size, uid: u32) -> Self {
        Self { process, size, uid, is_bare: false, used: UsedBlocks::default() }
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

    async fn call(&self, method: Method, path: &str, body: Value) -> Result<()> {
        let root = self.open_root()?;
        let socket = crate::process::path_of(&root).join(SOCKET);
        let stream = crate::monitor::connect(&socket).await.step("talk to Firecracker")?;
        let exchange = async {
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            let request = http::Request::builder()
                .method(method)
                .uri(path)
                .header("content-type", "application/json");
            let (head, reply) = sender
                .send_request(request.body(Full::new(bytes::Bytes::from(body.to_string())))?)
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
        Box::new(Self {
            is_bare: self.is_bare,
            ..Self::new(self.process.clone(), self.size, self.uid)
        })
    }

    async fn snapshot(&mut self, since: Since, scratch: Scratch) -> Result<Snapshot> {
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
        // Read this first, since writing the snapshot touches the pages. A dead VMM would seem
        // empty, but then the snapshot fails too.
        let emptied = self.used.emptied(&self.process).unwrap_or_default();
        let created = self.call(Method::PUT, "/snapshot/create", request).await;
        ["memory", "state"].into_iter().for_each(remove);
        created?;

        let image_bytes = u64::from(self.size.memory_mib) << 20;
        let mut snapshot = blocking(move || {
            Ok(Snapshot {
                memory: Pages::in_sparse(memory, image_bytes)?,
                repeats_pages: since == Since::Launch,
                device_state: crate::monitor::read_device_state(&state)?,
            })
        })
        .await?;
        // The file has a hole wherever Firecracker wrote nothing, which reads as zeros.
        snapshot.memory.ranges = self.used.advance(&emptied, snapshot.memory.ranges);
        Ok(snapshot)
    }
}
