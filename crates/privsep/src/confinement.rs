//! How a worker gives up root, the host's files and the host's network.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{self, DumpableBehavior, Gid, Uid};
use rustix::thread::{self, UnshareFlags};

use crate::filter;

/// VMMs take their uids from the same range, in the same way.
const FIRST_UID: u32 = 0x7000_0000;

pub struct Folder {
    pub path: PathBuf,
    pub read_only: bool,
}

/// All the files that a worker can reach.
pub enum Root {
    One(Folder),
    /// As `/0`, `/1` and so on.
    Numbered(Vec<Folder>),
}

/// Confines the calling thread, which must be the process's only one, and all that it starts.
/// Returns the socket to the server.
pub fn confine() -> io::Result<UnixStream> {
    let server = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let id = enter_namespaces()?;
    enter_root(Root::Numbered(Vec::new()))?;
    become_user(id, id)?;
    filter::install(&[])?;
    Ok(server)
}

/// As [`confine`], but it may use the files in `root`, with the rights of `owner`.
pub fn confine_to(root: Root, owner: u32) -> io::Result<()> {
    let id = enter_namespaces()?;
    enter_root(root)?;
    become_user(id, owner)?;
    filter::install(filter::FILES)
}

/// Returns a uid that no other process has, since each live namespace has a unique inode number.
fn enter_namespaces() -> io::Result<u32> {
    let namespaces = UnshareFlags::NEWNET | UnshareFlags::NEWNS | UnshareFlags::NEWIPC;
    // SAFETY: only `FILES` is unsound.
    unsafe { thread::unshare_unsafe(namespaces) }?;
    let namespace = std::fs::metadata("/proc/thread-self/ns/net")?.ino() as u32;
    Ok(FIRST_UID + (namespace & 0x07FF_FFFF))
}

fn enter_root(root: Root) -> io::Result<()> {
    // Any directory would do as the mount point, and every host has this one.
    const POINT: &str = "/proc";
    let bind = |Folder { path, read_only }: Folder, point: &str| {
        let mut flags = MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV;
        flags.insert(MountFlags::NOEXEC | MountFlags::NOATIME);
        flags.set(MountFlags::RDONLY, read_only);
        mount::mount_bind(path, point).and_then(|()| mount::mount_remount(point, flags, ""))
    };
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    match root {
        Root::One(folder) => bind(folder, POINT)?,
        Root::Numbered(folders) => {
            mount::mount("tmpfs", POINT, "tmpfs", MountFlags::empty(), c"mode=555")?;
            for (number, folder) in folders.into_iter().enumerate() {
                let point = format!("{POINT}/{number}");
                std::fs::create_dir(&point)?;
                bind(folder, &point)?;
            }
        }
    }
    process::chdir(POINT)?;
    process::pivot_root(".", ".")?;
    Ok(mount::unmount(".", UnmountFlags::DETACH)?)
}

/// Signals go by the real id, so workers that share `effective` cannot reach each other.
fn become_user(real: u32, effective: u32) -> io::Result<()> {
    let ([real_user, user], group) =
        ([real, effective].map(Uid::from_raw), Gid::from_raw(effective));
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(group, group, group)?;
    thread::set_thread_res_uid(real_user, user, real_user)?;
    // A core dump could hold secrets.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(thread::set_no_new_privs(true)?)
}
