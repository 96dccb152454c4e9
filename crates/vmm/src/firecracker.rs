//! Firecracker, under its jailer.

mod api;
mod balloon;
mod copied_memory;
mod version;

use std::fs::{self, File};
use std::io::ErrorKind::{ConnectionRefused, NotFound};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use http::Method;
use rustix::mount::{MountFlags, mount, mount_bind, mount_remount};
use serde_json::{Value, json};
use warren_model::Size;
use warren_store::Image;

pub(crate) use self::api::Api;
use self::api::{SNAPSHOTS, SOCKET};
use self::copied_memory::Loader;
pub use self::version::has_balloon_flaw;
use crate::error::{Error, Result, Step, blocking};
use crate::jail::{KERNEL_ARGUMENTS, Memory, Plan, Start, Vmm};
use crate::monitor::{Monitor, patiently};
use crate::network::TAP;
use crate::spawn::{Confinement, spawn, spawn_bare};
use crate::{Jail, Process};

const SOCKET_POLL: Duration = Duration::from_millis(1);

pub struct Firecracker {
    binary: PathBuf,
    /// The file that the jailer puts into each jail.
    for_jails: PathBuf,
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
        Ok(Self { for_jails: binary.clone(), binary, jailer, version, snapshot_version })
    }

    /// Keeps a copy of the program in `directory`, on the jails' file system. The jailer's own copy
    /// for each VM is then a reflink, which writes nothing.
    pub fn share_from(&mut self, directory: &Path) -> Result<()> {
        let copy = directory.join(self.binary.file_name().unwrap_or_default());
        if directory.exists() {
            fs::remove_dir_all(directory).step("remove an earlier copy of Firecracker")?;
        }
        fs::create_dir(directory)
            .and_then(|()| fs::copy(&self.binary, &copy))
            .step("copy Firecracker into the store")?;
        self.for_jails = copy;
        Ok(())
    }

    pub fn binary(&self) -> &Path {
        &self.binary
    }

    pub fn jailer(&self) -> &Path {
        &self.jailer
    }

    fn root_of(&self, jail: &Jail) -> PathBuf {
        let name = self.binary.file_name().unwrap_or_default();
        jail.directory.join(name).join(&jail.id).join("root")
    }

    fn jailed(&self, jail: &Jail) -> Command {
        let mut command = Command::new(&self.jailer);
        let uid = jail.uid.to_string();
        command.args(["--id", &jail.id, "--uid", &uid, "--gid", &uid]);
        command
            .arg("--exec-file")
            .arg(&self.for_jails)
            .arg("--chroot-base-dir")
            .arg(&jail.directory);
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

    fn can_page(&self, balloon: bool) -> bool {
        !balloon || self.boots_with_balloon()
    }

    async fn prepare(&self, jail: &mut Jail) -> Result<()> {
        // Firecracker opens the tap itself, which it cannot while we have it open.
        jail.tap = None;
        let root = self.root_of(jail);
        let mut command = if jail.is_bare() { self.bare(&root) } else { self.jailed(jail) };
        command.env_clear().args(["--api-sock", SOCKET, "--level", "Error"]);
        let (own_jail, own_root) = (jail.clone(), root.clone());
        let process = blocking(move || {
            fs::create_dir_all(own_root.join(SNAPSHOTS)).step("create the jail")?;
            let arrange = || arrange_mounts(&own_root);
            if own_jail.is_bare() {
                spawn_bare(&own_jail, command, Vec::new(), arrange)
            } else {
                spawn(&own_jail, command, Confinement::ByJailer, arrange)
            }
        })
        .await?;
        let listening = async {
            let began = Instant::now();
            while let Err(error) = crate::monitor::connect(&root.join(SOCKET)).await {
                if !matches!(error.kind(), NotFound | ConnectionRefused) {
                    return Err(error).step("talk to Firecracker");
                }
                // On a slow or busy host, steady polling would take the CPU that the VMM needs.
                tokio::time::sleep(SOCKET_POLL.max(began.elapsed() / 8)).await;
            }
            Ok(())
        };
        or_kill(&process, listening).await?;
        jail.process = Some(process);
        Ok(())
    }

    async fn start(&self, jail: &mut Jail, plan: Plan) -> Result<(Process, Box<dyn Monitor>)> {
        let process = jail.process.take().ok_or(NotFound).step("find the prepared Firecracker")?;
        let (root, uid) = (self.root_of(jail), jail.uid);
        let copies_memory =
            matches!(plan.start, Start::Load { balloon, .. } if !self.can_page(balloon));
        let requests = match plan.start {
            Start::Boot { .. } => boot_requests(plan.size, self.boots_with_balloon()),
            Start::Load { .. } => vec![load_request(copies_memory)],
        };
        let mut api = Api::new(process.clone(), plan.size, uid);
        api.is_bare = jail.is_bare();
        let (own_root, own_process) = (root.clone(), process.clone());
        let furnishing = blocking(move || {
            let image = furnish(&own_root, &own_process, &plan)?.filter(|_| copies_memory);
            image.map(|image| Loader::listen(&own_root, uid, image)).transpose()
        });
        // Awaited to its end, so that no thread is left writing in a jail that is being removed.
        let furnished = furnishing.await;
        let starting = async {
            let requesting = async {
                for (path, body) in requests {
                    api.call(Method::PUT, path, body).await?;
                }
                Ok(())
            };
            let Some(loader) = furnished? else { return requesting.await };
            tokio::try_join!(requesting, loader.fill())?;
            api.run().await
        };
        or_kill(&process, starting).await?;
        // Firecracker has read these, and a kernel takes tens of megabytes.
        for name in ["kernel", "initramfs", "state"] {
            let _ = fs::remove_file(root.join(name));
        }
        Ok((process, Box::new(api)))
    }
}

/// Ends Firecracker if the step fails, and fails at once if Firecracker exits.
async fn or_kill(process: &Process, step: impl Future<Output = Result<()>>) -> Result<()> {
    let outcome = tokio::select! {
        outcome = patiently(step) => outcome,
        () = process.exited() => Err(Error::Exited(String::new())),
    };
    if outcome.is_err() {
        process.kill().await;
    }
    outcome
}

/// Puts the VM's files into the jail. The VMM owns only the disk; the rest is read-only to it.
/// Returns the memory image, if it is whole.
fn furnish(root: &Path, process: &Process, plan: &Plan) -> Result<Option<File>> {
    let link =
        |file: &Path, name| fs::hard_link(file, root.join(name)).step("link a file into the jail");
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
        Start::Load { memory, device_state, .. } => {
            let state = root.join("state");
            fs::write(&state, device_state)
                .and_then(|()| fs::set_permissions(&state, fs::Permissions::from_mode(0o444)))
                .step("write the device state")?;
            match memory {
                Memory::Whole(checkpoint) => {
                    let (image, path) = checkpoint.flat(Image::Memory)?;
                    link(&path, "memory").map(|()| Some(image))
                }
                Memory::Paged(paged) => {
                    File::create_new(root.join("memory")).step("create a mount point")?;
                    paged.mount_for(process, "/memory").map(|()| None)
                }
            }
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
