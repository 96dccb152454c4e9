//! The server's end of the pager: starting it, and handing its files to VMMs.
//!
//! Its file system is mounted in a namespace of its own, which only this process refers to. So it
//! has no name on the host, and lasts for as long as the server or a VMM that uses it.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use rustix::fs::{Advice, CWD, Mode, OFlags};
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags,
    MoveMountFlags, OpenTreeFlags, UnmountFlags,
};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use warren_store::PAGE;

use crate::detach::spawn_helper;
use crate::error::{Result, Step};
use crate::network::{on_own_thread, unshare};
use crate::{Cgroups, Process};

/// Reading ahead waits after this many pages, so that a guest's own faults never queue behind more.
const PAGES_IN_FLIGHT: u32 = 512;

pub struct Pager {
    pub process: Process,
    root: OwnedFd,
    namespace: File,
}

/// A checkpoint's memory, as a file of the pager's.
#[derive(Clone)]
pub struct PagedMemory {
    pub pager: Arc<Pager>,
    pub(crate) file: Arc<File>,
    name: String,
}

impl Pager {
    /// Runs this program as `warren pager`. Blocks.
    pub fn start(store: &Path, cgroups: Cgroups) -> Result<Self> {
        let (device, root) = mount_unattached().step("mount a FUSE file system")?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("warren").arg("pager").env_clear().current_dir(store);
        // Once only the pager has the device, its death fails every request.
        command.stdin(device).stdout(Stdio::null()).stderr(Stdio::null());
        let cgroup = cgroups.of_pagers();
        cgroup.create()?;
        // Guests wait for it, so it gets as much CPU as a whole project does.
        cgroup.divide_share(1);
        let process = spawn_helper(command, &cgroup)?;
        // The OOM killer would take many sandboxes with it.
        let _ = std::fs::write(format!("/proc/{}/oom_score_adj", process.pid()), "-999");
        let namespace = on_own_thread(|| {
            namespace_of(&root, store).step("give the pager's files a namespace")
        })?;
        Ok(Self { process, root, namespace })
    }

    /// Reads nothing yet. Blocks.
    pub fn open(self: &Arc<Self>, checkpoint: &str, bytes: u64) -> Result<PagedMemory> {
        let name = warren_pager::file_name(checkpoint, bytes);
        let file = rustix::fs::openat(&self.root, &name, OFlags::CLOEXEC, Mode::empty())
            .step("open the guest's memory")?;
        Ok(PagedMemory { pager: self.clone(), file: Arc::new(file.into()), name })
    }
}

fn mount_unattached() -> std::io::Result<(File, OwnedFd)> {
    // This loads the kernel's module, which makes the device.
    let context = mount::fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
    let device = File::options().read(true).write(true).open("/dev/fuse")?;
    let number = device.as_raw_fd().to_string();
    for (key, value) in
        [("fd", &*number), ("rootmode", "40000"), ("user_id", "0"), ("group_id", "0")]
    {
        mount::fsconfig_set_string(&context, key, value)?;
    }
    mount::fsconfig_set_flag(&context, "allow_other")?;
    mount::fsconfig_create(&context)?;
    let inert = MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    Ok((device, mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, inert)?))
}

/// Moves this thread into a new mount namespace that holds nothing but `root`.
fn namespace_of(root: &OwnedFd, any_directory: &Path) -> std::io::Result<File> {
    unshare(UnshareFlags::NEWNS)?;
    let namespace = File::open("/proc/thread-self/ns/mnt")?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount::move_mount(
        root,
        "",
        CWD,
        any_directory,
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS,
    )?;
    rustix::process::fchdir(root)?;
    rustix::process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(namespace)
}

impl PagedMemory {
    /// Brings these runs of pages into the page cache. Blocks, and gives up at the first failure.
    pub fn read_ahead(&self, runs: &[(u32, u32)]) -> std::io::Result<()> {
        let (offset, mut in_flight) = (|page: u32| u64::from(page) * PAGE as u64, 0);
        for &(start, end) in runs {
            // The kernel cuts a longer request short.
            for first in (start..end).step_by(16) {
                let pages = (end - first).min(16);
                let bytes = offset(pages).try_into().ok();
                rustix::fs::fadvise(&*self.file, offset(first), bytes, Advice::WillNeed)?;
                in_flight += pages;
                if in_flight >= PAGES_IN_FLIGHT {
                    in_flight = 0;
                    self.file.read_exact_at(&mut [0], offset(first))?;
                }
            }
        }
        Ok(())
    }

    /// Mounts the file, read-only, over `path` in the jail of a VMM that has no guest yet. Blocks.
    pub(crate) fn mount_for(&self, vmm: &Process, path: &str) -> Result<()> {
        let mount_it = || {
            let jail = File::open(format!("/proc/{}/ns/mnt", vmm.pid()))?;
            // Checked after opening, so the pid cannot have been reused.
            if vmm.has_exited() {
                return Err(std::io::Error::other("the VMM exited"));
            }
            let enter = |namespace: &File| {
                move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))
            };
            unshare(UnshareFlags::FS)?;
            enter(&self.pager.namespace)?;
            let cloned = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
            let file = mount::open_tree(&self.pager.root, &self.name, cloned)?;
            enter(&jail)?;
            mount::move_mount(file, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
            let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NOEXEC;
            Ok(mount::mount_remount(path, MountFlags::BIND | flags, "")?)
        };
        on_own_thread(|| mount_it().step("give the VMM the guest's memory"))
    }
}
