//! `/dev`, as udev and systemd leave it on Debian.
//!
//! The kernel makes a node for each device that has a driver, and gives most to root alone. The
//! agent adds the nodes that load their driver when they are opened, and sets modes and groups.

use std::fs::{self, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, lchown, symlink};
use std::path::Path;

use rustix::fs::{CWD, Dev, FileType, Mode, makedev, mknodat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount};
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, bind, recv, socket_with};
use warren_files::failure::{Context, Result};
use warren_files::users::Groups;

use crate::{kernel, log, modules, spawn_thread, tolerate};

/// The name, group and mode of character devices, for the drivers that a VM can have.
const RULES: [(&str, &str, u32); 20] = [
    ("fuse", "root", 0o666),
    ("net/tun", "root", 0o666),
    ("vfio/vfio", "root", 0o666),
    ("vsock", "root", 0o666),
    ("autofs", "root", 0o644),
    ("loop-control", "disk", 0o660),
    ("btrfs-control", "disk", 0o660),
    ("kvm", "kvm", 0o660),
    ("vhost-net", "kvm", 0o660),
    ("vhost-vsock", "kvm", 0o660),
    ("udmabuf", "kvm", 0o660),
    ("ptmx", "tty", 0o666),
    ("tty", "tty", 0o666),
    ("tty[0-9]*", "tty", 0o620),
    ("vcs*", "tty", 0o660),
    ("tty[A-Z]*[0-9]", "dialout", 0o660),
    ("mem", "kmem", 0o640),
    ("port", "kmem", 0o640),
    ("nvram", "kmem", 0o640),
    ("input/*", "input", 0o660),
];
const BLOCK_DEVICES: (&str, u32) = ("disk", 0o660);

const LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/core", "/proc/kcore"),
];
const FUSE_CONNECTIONS: &str = "/sys/fs/fuse/connections";
/// The kernel's events are at most 2 KiB, after a line that holds a path.
const EVENT_BYTES: usize = 8 << 10;

pub(crate) fn populate() {
    for (link, target) in LINKS {
        tolerate(symlink(target, link).context(link));
    }
    for (name, kind, number) in modules::table("devname").lines().filter_map(parse_static_node) {
        tolerate(make_node(&Path::new("/dev").join(name), kind, number));
    }
    // Subscribe to uevents before the scan, so that no device is missed in between.
    let events = listen();
    set_up_all();
    tolerate(events.and_then(|events| spawn_thread(move || follow(&events))));
}

/// A line is `MODULE NAME c10:229`, with `b` for a block device.
fn parse_static_node(line: &str) -> Option<(&str, FileType, Dev)> {
    let [_, name, number] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
    let (kind, number) = match number.split_at_checked(1)? {
        ("c", number) => (FileType::CharacterDevice, number),
        ("b", number) => (FileType::BlockDevice, number),
        _ => return None,
    };
    let (major, minor) = number.split_once(':')?;
    Some((name, kind, makedev(major.parse().ok()?, minor.parse().ok()?)))
}

fn make_node(path: &Path, kind: FileType, number: Dev) -> Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all).context(path.display())?;
    match mknodat(CWD, path, kind, Mode::from_raw_mode(0o600), number) {
        Err(Errno::EXIST) => Ok(()),
        outcome => outcome.context(path.display()),
    }
}

fn set_up_all() {
    let groups = Groups::read();
    for folder in ["", "input/", "net/", "vfio/"] {
        for entry in fs::read_dir(format!("/dev/{folder}")).into_iter().flatten().flatten() {
            tolerate(set_access(&format!("{folder}{}", entry.file_name().display()), &groups));
        }
    }
    mount_fuse_connections();
}

/// A group that the image lacks is left as root.
fn set_access(name: &str, groups: &Groups) -> Result<()> {
    let path = format!("/dev/{name}");
    // A device may be gone by the time that its event is read.
    let Ok(kind) = fs::symlink_metadata(&path).map(|found| found.file_type()) else {
        return Ok(());
    };
    let rule = || RULES.into_iter().find(|(pattern, ..)| kernel::matches_pattern(pattern, name));
    let (group, mode) = match kind.is_char_device().then(rule).flatten() {
        Some((_, group, mode)) => (group, mode),
        None if kind.is_block_device() => BLOCK_DEVICES,
        None => return Ok(()),
    };
    lchown(&path, None, groups.id(group)).context(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(mode)).context(&path)
}

/// Mounts `fusectl` once the FUSE driver is loaded. Its files let a user abort a hung mount.
fn mount_fuse_connections() {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    if Path::new(FUSE_CONNECTIONS).exists() {
        match mount("fusectl", FUSE_CONNECTIONS, "fusectl", flags, c"") {
            Err(Errno::BUSY) => {}
            outcome => tolerate(outcome.context(FUSE_CONNECTIONS)),
        }
    }
}

fn listen() -> Result<OwnedFd> {
    const FROM_THE_KERNEL: u32 = 1;
    let (family, kind) = (AddressFamily::NETLINK, SocketType::DGRAM);
    socket_with(family, kind, SocketFlags::CLOEXEC, Some(KOBJECT_UEVENT))
        .and_then(|socket| {
            bind(&socket, &SocketAddrNetlink::new(0, FROM_THE_KERNEL)).map(|()| socket)
        })
        .context("listening for new devices")
}

/// Sets up the devices that appear later, such as loop devices.
fn follow(events: &OwnedFd) {
    let mut buffer = [0; EVENT_BYTES];
    loop {
        match recv(events, &mut buffer, RecvFlags::empty()) {
            Ok((length, _)) => handle(&String::from_utf8_lossy(&buffer[..length])),
            // Some events were dropped.
            Err(Errno::NOBUFS) => set_up_all(),
            Err(Errno::INTR | Errno::NOMEM) => {}
            Err(error) => return log(format_args!("listening for new devices: {error}")),
        }
    }
}

/// An event is `ACTION@PATH` and then `KEY=VALUE` pairs, each ended by a NUL.
fn handle(event: &str) {
    if event.starts_with("add@/module/fuse\0") {
        mount_fuse_connections();
    } else if event.starts_with("add@")
        && let Some(name) = event.split('\0').find_map(|pair| pair.strip_prefix("DEVNAME="))
    {
        tolerate(set_access(name, &Groups::read()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_static_node_is_read_and_any_other_line_is_passed_over() {
        let tun = ("net/tun", FileType::CharacterDevice, makedev(10, 200));
        assert_eq!(parse_static_node("tun net/tun c10:200"), Some(tun));
        for line in ["", "# Some comment", "a b ", "a b c10", "a b é1:2", "a b c1:-2", "a b x1:2"]
        {
            assert_eq!(parse_static_node(line), None, "{line}");
        }
    }
}
