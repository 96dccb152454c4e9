//! The commands that work on this machine's data directory, as root.

pub(crate) mod cluster;
mod config;
pub(crate) mod detached;
pub(crate) mod doctor;
pub(crate) mod down;
pub(crate) mod log;
mod node;
pub(crate) mod serve;
pub(crate) mod server_info;
pub(crate) mod setup;
pub(crate) mod setup_lock;
mod stops;
pub(crate) mod sudo;
mod traces;

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use warren_control::DataDir;
use warren_guest_image::Mirror;
use warren_node::VmmChoice;

use self::config::Config;
use crate::output::note;
use crate::progress::Progress;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// What runs the VMs
    #[arg(long, env = "WARREN_VMM", default_value = "auto")]
    vmm: Vmm,
    /// A guest kernel to use in place of Debian's
    #[arg(long, env = "WARREN_KERNEL", value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// A Firecracker, with its jailer beside it, in place of the one on PATH or the official release
    #[arg(long, env = "WARREN_FIRECRACKER", value_name = "FILE")]
    firecracker: Option<PathBuf>,
    #[command(flatten)]
    mirror: MirrorOptions,
    /// The most that running sandboxes' sizes may add up to [default: 5 times the host's memory]
    #[arg(long, env = "WARREN_MEMORY_CAPACITY_MIB", value_name = "MIB")]
    memory_capacity_mib: Option<u64>,
    /// The most memory for VMs and jails that are made ahead of need; 0 turns them off [default: an
    /// eighth of the host's]
    #[arg(long, env = "WARREN_STANDBY_MEMORY_MIB", value_name = "MIB")]
    standby_memory_mib: Option<u64>,
}

#[derive(clap::Args)]
pub(crate) struct MirrorOptions {
    /// A mirror of Debian's archive, for the guest kernel and the built-in templates
    #[arg(long, env = "WARREN_DEBIAN_MIRROR", value_name = "URL", value_parser = Mirror::parse_url)]
    debian_mirror: Option<String>,
    /// A mirror of Debian's security updates [default: --debian-mirror with -security added]
    #[arg(long, env = "WARREN_DEBIAN_SECURITY_MIRROR", value_name = "URL")]
    #[arg(value_parser = Mirror::parse_url, requires = "debian_mirror")]
    debian_security_mirror: Option<String>,
}

impl MirrorOptions {
    fn mirror(&self) -> Mirror {
        Mirror { main: self.debian_mirror.clone(), security: self.debian_security_mirror.clone() }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Vmm {
    /// Firecracker, or QEMU where the CPU offers no virtualisation
    Auto,
    /// Needs KVM
    Firecracker,
    /// Emulation: works anywhere, but is slow, and no security boundary
    Qemu,
}

impl Options {
    pub(crate) fn config(&self, data_dir: DataDir) -> Result<Config> {
        let absolute = |path: &Option<PathBuf>| path.as_ref().map(std::path::absolute).transpose();
        Ok(Config {
            data_dir,
            allow_internal: Vec::new(),
            vmm: match self.vmm {
                Vmm::Auto => VmmChoice::Auto,
                Vmm::Firecracker => VmmChoice::Firecracker,
                Vmm::Qemu => VmmChoice::Qemu,
            },
            kernel: absolute(&self.kernel)?,
            firecracker: absolute(&self.firecracker)?,
            mirror: self.mirror.mirror(),
            memory_capacity_mib: self.memory_capacity_mib,
            standby_memory_mib: self.standby_memory_mib,
        })
    }
}

/// Exits when it is done, so that it never has a runtime's idle threads.
pub(crate) fn run_pager() -> Result<Infallible> {
    rustix::thread::set_name(c"warren-pager")?;
    warren_pager::serve(std::io::stdin().as_fd().try_clone_to_owned()?, Path::new("."))?;
    std::process::exit(0)
}

pub(crate) fn run_gateway() -> Result<Infallible> {
    warren_gateway::run_worker()?;
    std::process::exit(0)
}

pub(crate) fn run_volume_worker(job: &str) -> Result<Infallible> {
    warren_volume::run_worker(job)?;
    std::process::exit(0)
}

pub(crate) fn bundle(folder: &Path, options: &MirrorOptions) -> Result<()> {
    let folder = std::path::absolute(folder)?;
    warren_guest_image::make_bundle(&folder, &options.mirror(), &*Progress::new().callback())
}

pub(crate) async fn backup(data_dir: &DataDir, destination: &Path) -> Result<()> {
    Progress::during("Backing up", warren_control::backup(data_dir, destination))
        .await
        .context("the backup failed")?;
    note(format_args!("backed up to {}", destination.display()));
    Ok(())
}

pub(crate) async fn restore(backup: &Path, data_dir: &DataDir) -> Result<()> {
    Progress::during("Restoring", warren_control::restore(backup, data_dir))
        .await
        .context("the restore failed")?;
    note(format_args!("restored to {}", data_dir.path().display()));
    Ok(())
}
