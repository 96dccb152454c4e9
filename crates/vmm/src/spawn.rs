//! Starting a VMM inside its namespaces and cgroup.
//!
//! A thread that exists for the purpose enters the namespaces and arranges the mounts, in ordinary
//! code, and the child inherits them. Only what a thread cannot do happens between fork and exec.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::mount::{MountFlags, MountPropagationFlags};
use rustix::process::{Gid, Uid};
use rustix::thread::{self, LinkNameSpaceType, UnshareFlags};

use crate::detach::leave_server;
use crate::error::{Result, Step};
use crate::network::{on_own_thread, unshare};
use crate::{Jail, Process};

/// Who finishes the jail.
pub(crate) enum Confinement {
    /// Firecracker's jailer, which starts as root.
    ByJailer,
    /// We do: the child gets its own `/proc`, and gives up root for good.
    ByUs { inherit: Vec<OwnedFd> },
}

/// `arrange` runs in the new mount namespace, just before the child starts.
pub(crate) fn spawn(
    jail: &Jail,
    mut command: Command,
    confinement: Confinement,
    arrange: impl FnOnce() -> Result<()> + Send,
) -> Result<Process> {
    let cgroup = jail.cgroup.as_ref().ok_or(io::ErrorKind::NotFound).step("find the cgroup")?;
    let (cgroups, uid) = (cgroup.entrances()?, jail.uid);
    command.current_dir("/");
    // SAFETY: the closure only makes system calls. It allocates nothing and takes no lock.
    unsafe { command.pre_exec(move || enter(&cgroups, &confinement, uid)) };
    let namespaces = UnshareFlags::NEWPID | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS;
    start(jail, command, namespaces, arrange)
}

/// Spawns as root, with only network and mount namespaces. The VMM dies with its last handle.
pub(crate) fn spawn_bare(
    jail: &Jail,
    mut command: Command,
    inherit: Vec<OwnedFd>,
    arrange: impl FnOnce() -> Result<()> + Send,
) -> Result<Process> {
    command.process_group(0);
    // SAFETY: the closure only makes system calls. It allocates nothing and takes no lock.
    unsafe { command.pre_exec(move || keep_open(&inherit)) };
    start(jail, command, UnshareFlags::empty(), arrange).map(Process::kill_on_drop)
}

fn start(
    jail: &Jail,
    mut command: Command,
    more_namespaces: UnshareFlags,
    arrange: impl FnOnce() -> Result<()> + Send,
) -> Result<Process> {
    let console = || jail.console.try_clone().step("open the VM's console");
    command.stdin(File::open("/dev/null").step("open /dev/null")?);
    command.stdout(console()?).stderr(console()?);
    let pid = on_own_thread(|| {
        thread::move_into_link_name_space(
            jail.network.namespace(),
            Some(LinkNameSpaceType::Network),
        )
        .step("enter the VM's network")?;
        unshare(UnshareFlags::NEWNS | more_namespaces).step("create the VM's namespaces")?;
        rustix::mount::mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )
        .step("detach the VM's mounts")?;
        arrange()?;
        Ok(command.spawn().step("start the VMM")?.id().cast_signed())
    })?;
    // When the host runs out of memory, a VM should go before the server or anything else does.
    let _ = std::fs::write(format!("/proc/{pid}/oom_score_adj"), "500");
    Process::of_child(pid)
}

fn enter(cgroups: &[File], confinement: &Confinement, uid: u32) -> io::Result<()> {
    leave_server(cgroups, &[libc::SIGTERM])?;
    let Confinement::ByUs { inherit } = confinement else { return Ok(()) };

    keep_open(inherit)?;
    let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    rustix::mount::mount(c"proc", c"/proc", c"proc", flags, c"subset=pid")?;
    let (user, group) = (Uid::from_raw(uid), Gid::from_raw(uid));
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(group, group, group)?;
    thread::set_thread_res_uid(user, user, user)?;
    Ok(thread::set_no_new_privs(true)?)
}

fn keep_open(files: &[OwnedFd]) -> io::Result<()> {
    Ok(files.iter().try_for_each(|file| fcntl_setfd(file, FdFlags::empty()))?)
}
