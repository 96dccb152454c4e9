//! The host's programs that Warren runs: which are missing, and installing them with apt.

use std::env;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::{Progress, process};

/// Searched after `PATH`, which lacks the sbin folders for an ordinary user.
pub(crate) const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Something that the host must have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Program {
    /// A command's name, or the absolute path of a data file.
    pub name: &'static str,
    /// The Debian package that holds it.
    pub package: &'static str,
    /// What it does for Warren, as in "mke2fs formats the base disk".
    pub purpose: &'static str,
}

const fn program(name: &'static str, package: &'static str, purpose: &'static str) -> Program {
    Program { name, package, purpose }
}

/// `scripts/host-packages` names the same packages, for the tests.
const REQUIRED: &[Program] = &[
    program("mmdebstrap", "mmdebstrap", "fetches the guest kernel and the base template"),
    program("gpg", "gpg", "finds the keys that sign Debian's packages"),
    program(
        "/usr/share/keyrings/debian-archive-keyring.gpg",
        "debian-archive-keyring",
        "verifies Debian's packages",
    ),
    program("/etc/ssl/certs/ca-certificates.crt", "ca-certificates", "verifies HTTPS servers"),
    program("unshare", "util-linux", "keeps the mounts of set-up private"),
    program("setpriv", "util-linux", "ends the programs of an interrupted set-up"),
    program("mke2fs", "e2fsprogs", "formats the base disk"),
    program("depmod", "kmod", "indexes the guest kernel's modules"),
    program("mksquashfs", "squashfs-tools", "packs the guest kernel's modules"),
    program("mkfs.xfs", "xfsprogs", "makes a store with reflinks"),
    program("xfs_growfs", "xfsprogs", "grows the store"),
    program("mount", "mount", "mounts the store"),
    program("losetup", "mount", "attaches the store's image"),
];

const QEMU: Program =
    program("qemu-system-x86_64", "qemu-system-x86", "runs sandboxes where KVM does not work");

/// What [`install_programs`] would install.
pub fn missing_programs() -> Vec<Program> {
    REQUIRED.iter().copied().filter(Program::is_missing).collect()
}

/// Installs every missing program, or names them on a host without apt.
pub fn install_programs(progress: Progress) -> Result<()> {
    install(&missing_programs(), progress)
}

pub fn find_qemu() -> Option<PathBuf> {
    find(QEMU.name)
}

/// Installs QEMU unless the host has it.
pub fn install_qemu(progress: Progress) -> Result<PathBuf> {
    if QEMU.is_missing() {
        install(&[QEMU], progress)?;
    }
    require(QEMU.name)
}

impl Program {
    fn is_missing(&self) -> bool {
        let path = Path::new(self.name);
        if path.is_absolute() { !path.is_file() } else { find(self.name).is_none() }
    }
}

pub(crate) fn find(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .chain(env::split_paths(SYSTEM_PATH))
        // Root must not run whatever the current folder holds.
        .filter(|dir| dir.is_absolute())
        .map(|dir| dir.join(name))
        .find(|file| is_executable(file))
}

pub(crate) fn require(name: &str) -> Result<PathBuf> {
    find(name).with_context(|| format!("{name} is not on PATH; install it and try again"))
}

pub(crate) fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

fn install(programs: &[Program], progress: Progress) -> Result<()> {
    if programs.is_empty() {
        return Ok(());
    }
    let Some(apt_get) = find("apt-get") else {
        bail!("this host has no apt-get; install these yourself:{}", describe(programs));
    };
    let mut packages: Vec<_> = programs.iter().map(|program| program.package).collect();
    packages.dedup();
    let listed = packages.join(" ");
    progress(&format!("Installing {listed}"));

    // Not a `Job`: killing dpkg midway would harm the host more than letting it finish.
    let apt = |arguments: &[&str]| {
        let mut command = Command::new(&apt_get);
        command
            .args(["--yes", "--no-install-recommends", "-o", "DPkg::Lock::Timeout=300"])
            .args(arguments)
            .env("PATH", SYSTEM_PATH)
            .env("DEBIAN_FRONTEND", "noninteractive")
            .env("NEEDRESTART_SUSPEND", "1");
        process::run("apt-get", command, |_| {})
    };
    // One broken third-party source fails the update, yet the install may well work.
    let updated = apt(&["update"]);
    apt(&[&["install", "--no-remove"], &packages[..]].concat())
        .map_err(|error| match updated {
            Ok(()) => error,
            Err(cause) => cause.context(error),
        })
        .with_context(|| format!("cannot install programs; run `apt-get install {listed}`"))?;

    let missing: Vec<_> = programs.iter().copied().filter(Program::is_missing).collect();
    ensure!(missing.is_empty(), "still missing; reinstall their packages:{}", describe(&missing));
    Ok(())
}

fn describe(programs: &[Program]) -> String {
    let line = |Program { name, package, purpose }: &Program| {
        format!("\n  {name} (Debian package {package}), which {purpose}")
    };
    programs.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_and_files_are_missing_only_when_absent() {
        assert!(!program("sh", "", "").is_missing());
        assert!(!program("/etc/passwd", "", "").is_missing());
        assert!(program("no-such-command", "", "").is_missing());
        assert!(program("/no/such/file", "", "").is_missing());
    }
}
