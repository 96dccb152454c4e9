//! From the initramfs to a mounted root disk and a working network.
//!
//! A step is fatal only if no request could be served without it, so that a damaged or full disk
//! still boots far enough to give up its files.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::Mode;
use rustix::mount::{MountFlags, MountPropagationFlags, mount_change, mount_move};
use rustix::process::{Resource, Rlimit, chdir, chroot, setrlimit, umask};
use warren_files::failure::{Context, Result};
use warren_protocol::{MODULES_DEVICE, ROOT_DEVICE};

use crate::{cgroup, devices, identity, kernel, modules, network, tolerate};

const NEW_ROOT: &str = "/sysroot";
const DEVICE_WAIT: Duration = Duration::from_secs(10);
const NO_DEVICES: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const NO_PROGRAMS: MountFlags = NO_DEVICES.union(MountFlags::NOEXEC);

/// The other file systems that systemd mounts. A custom kernel may lack any of them.
const OPTIONAL_FILE_SYSTEMS: [(&str, &str, &CStr); 6] = [
    ("mqueue", "/dev/mqueue", c""),
    ("hugetlbfs", "/dev/hugepages", c""),
    ("bpf", "/sys/fs/bpf", c"mode=700"),
    ("debugfs", "/sys/kernel/debug", c""),
    ("securityfs", "/sys/kernel/security", c""),
    ("tracefs", "/sys/kernel/tracing", c""),
];

const SETTINGS: [(&str, &str); 6] = [
    // Well above the workload's own limit, so that a fork bomb leaves threads for the agent.
    ("kernel/threads-max", "131072"),
    // The next three match the values that systemd sets on Debian.
    ("kernel/pid_max", "4194304"),
    ("fs/file-max", "9223372036854775807"),
    ("net/unix/max_dgram_qlen", "512"),
    // The gateway speaks IPv4 only.
    ("net/ipv6/conf/eth0/disable_ipv6", "1"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
];

pub(crate) fn boot() -> Result<()> {
    umask(Mode::from_raw_mode(0o022));
    modules::load_from_initramfs();
    switch_root()?;
    mount_kernel_file_systems()?;
    tolerate(mount_modules());
    tolerate(modules::load_on_demand());
    devices::populate();
    for (name, value) in SETTINGS {
        tolerate(fs::write(Path::new("/proc/sys").join(name), value).context(name));
    }
    raise_limits()?;
    wait_for("/sys/class/net/eth0")?;
    network::configure()?;
    tolerate(identity::write_resolver());
    Ok(())
}

fn switch_root() -> Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"mode=755")?;
    wait_for(ROOT_DEVICE)?;
    mount(ROOT_DEVICE, NEW_ROOT, "ext4", MountFlags::NOATIME, c"")?;
    tolerate(grow_root().context("growing the root file system"));
    // Zeroing inode tables would bloat every checkpoint. `noinit_itable` stops the background
    // zeroing, but if set before the resize it makes the resize zero them at once.
    rustix::mount::mount_remount(NEW_ROOT, MountFlags::NOATIME, "noinit_itable")
        .context(NEW_ROOT)?;
    chdir(NEW_ROOT).context(NEW_ROOT)?;
    fs::create_dir_all("dev").context("/dev")?;
    mount_move("/dev", "dev").context("moving /dev")?;
    mount_move(".", "/").and_then(|()| chroot(".")).and_then(|()| chdir("/")).context(NEW_ROOT)
}

fn grow_root() -> std::io::Result<()> {
    let root = File::open(NEW_ROOT)?;
    let bytes = File::open(ROOT_DEVICE)?.seek(SeekFrom::End(0))?;
    kernel::grow_ext4(&root, bytes / rustix::fs::fstatvfs(&root)?.f_bsize)
}

fn mount_kernel_file_systems() -> Result<()> {
    mount("proc", "/proc", "proc", NO_PROGRAMS, c"")?;
    mount("sysfs", "/sys", "sysfs", NO_PROGRAMS, c"")?;
    mount("cgroup2", cgroup::MOUNT_POINT, "cgroup2", NO_PROGRAMS, c"")?;
    mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, c"gid=5,mode=620,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", "tmpfs", NO_DEVICES, c"mode=1777")?;
    // `/run` stays on the disk, as in a container: images and build steps leave folders there.
    tolerate(fs::create_dir_all("/run").context("/run"));
    for shared in ["/tmp", "/run/lock"] {
        if fs::create_dir(shared).is_ok() {
            tolerate(rustix::fs::chmod(shared, Mode::from_raw_mode(0o1777)).context(shared));
        }
    }
    for (kind, target, options) in OPTIONAL_FILE_SYSTEMS {
        tolerate(mount(kind, target, kind, NO_PROGRAMS, options));
    }
    // Like systemd: container engines rely on shared mount propagation.
    let shared = MountPropagationFlags::SHARED | MountPropagationFlags::REC;
    tolerate(mount_change("/", shared).context("sharing the mounts"));
    Ok(())
}

/// Creates the symlinks that systemd keeps on the disk, unless the image has a file there.
pub(crate) fn make_links() {
    for (link, target) in [("/etc/mtab", "../proc/self/mounts"), ("/run/shm", "/dev/shm")] {
        if fs::symlink_metadata(link).is_err() {
            tolerate(symlink(target, link).context(link));
        }
    }
}

fn mount_modules() -> Result<()> {
    if !Path::new(MODULES_DEVICE).exists() {
        return Ok(());
    }
    mount(MODULES_DEVICE, &modules::directory(), "squashfs", MountFlags::RDONLY, c"")
}

/// Commands inherit these limits. Their cgroup, not `RLIMIT_NPROC`, bounds their process count.
fn raise_limits() -> Result<()> {
    setrlimit(Resource::Nofile, Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) })
        .and_then(|()| setrlimit(Resource::Nproc, Rlimit { current: None, maximum: None }))
        .context("raising limits")
}

fn mount(source: &str, target: &str, kind: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    fs::create_dir_all(target).context(target)?;
    rustix::mount::mount(source, target, kind, flags, options)
        .context(format_args!("mounting {source} on {target}"))
}

/// Drivers may find their devices after their module has loaded.
fn wait_for(device: &str) -> Result<()> {
    let deadline = Instant::now() + DEVICE_WAIT;
    while !Path::new(device).exists() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(5));
    }
    fs::metadata(device).map(drop).context(device)
}
