//! How a worker gives up root, the host's files and the host's network.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{self, DumpableBehavior, Gid, Uid};
use rustix::thread::{self, UnshareFlags};

use crate::filter;

/// VMMs take their uids from the same range, in the same way.
const FIRST_UID: u32 = 0x7000_0000;

/// Confines the calling thread, which must be the process's only one, and all that it starts.
/// Returns the socket to the server.
pub fn confine() -> io::Result<UnixStream> {
    let server = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let namespaces = UnshareFlags::NEWNET | UnshareFlags::NEWNS | UnshareFlags::NEWIPC;
    // SAFETY: only `FILES` is unsound.
    unsafe { thread::unshare_unsafe(namespaces) }?;
    // Each live namespace has a unique inode number, which makes the uid unique.
    let namespace = std::fs::metadata("/proc/thread-self/ns/net")?.ino() as u32;
    enter_empty_root()?;
    become_user(FIRST_UID + (namespace & 0x07FF_FFFF))?;
    filter::install()?;
    Ok(server)
}

fn enter_empty_root() -> io::Result<()> {
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    // Any directory would do as the mount point, and every host has this one.
    mount::mount("tmpfs", "/proc", "tmpfs", MountFlags::RDONLY, None)?;
    process::chdir("/proc")?;
    process::pivot_root(".", ".")?;
    Ok(mount::unmount(".", UnmountFlags::DETACH)?)
}

fn become_user(id: u32) -> io::Result<()> {
    let (user, group) = (Uid::from_raw(id), Gid::from_raw(id));
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(group, group, group)?;
    thread::set_thread_res_uid(user, user, user)?;
    // A core dump could hold secrets.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(thread::set_no_new_privs(true)?)
}
