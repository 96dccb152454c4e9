//! The disk of the `base` template: a small Debian in a sparse ext4 image.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};

use crate::Progress;
use crate::process::Job;
use crate::staging::{Staging, make_once};

/// The smallest disk that a sandbox can have. The agent grows it to the size that was asked for.
const DISK_BYTES: u64 = 1 << 30;

const PACKAGES: &str = "bash,ca-certificates,curl,git,iproute2,kmod,less,netbase,procps,\
                        python-is-python3,python3,python3-pip,python3-venv,sudo";

const DPKG_OPTIONS: &[&str] = &[
    "path-exclude=/usr/share/doc/*",
    "path-include=/usr/share/doc/*/copyright",
    "path-exclude=/usr/share/info/*",
    "path-exclude=/usr/share/locale/*/*",
    // The folders stay: some packages fail to install without them.
    "path-exclude=/usr/share/man/*/*",
    // This marker makes pip refuse to install outside a virtual environment.
    "path-exclude=/usr/lib/python3*/EXTERNALLY-MANAGED",
    "force-unsafe-io",
];

/// Builds the disk at `out`, unless that file exists.
///
/// Debian's installers run in a folder beside `out`, so its file system must allow programs and
/// devices, and have about 1 GiB free.
pub fn build_base_disk(out: &Path, progress: Progress) -> Result<()> {
    make_once(out, |staging| {
        let root = staging.path("root");
        install_debian(&root, staging, progress).context(
            "cannot build the base template; this host must reach Debian's mirror, and the data \
             directory needs 1 GiB free on a file system without noexec or nodev",
        )?;
        progress("Writing the base template's disk");
        format_disk(&root, staging).context("cannot write the base template's disk")
    })
}

fn install_debian(root: &Path, staging: &Staging, progress: Progress) -> Result<()> {
    progress("Downloading Debian for the base template");
    let script = staging.path("customize.sh");
    fs::write(&script, include_str!("base_disk/customize.sh"))?;

    let mut mmdebstrap = Job::mmdebstrap(root)?;
    mmdebstrap
        .command
        .args(["--variant=minbase", "--include", PACKAGES])
        .args(DPKG_OPTIONS.iter().map(|option| format!("--dpkgopt={option}")))
        .arg(r#"--customize-hook=chroot "$1" sh < "$1/../customize.sh""#);
    mmdebstrap.watch(|line| {
        if line.starts_with("I: installing essential packages") {
            progress("Installing Debian's core");
        } else if line.starts_with("I: installing remaining packages") {
            progress("Installing Python, git and curl");
        }
    })?;

    // mmdebstrap copies these from the host, and needs them until it ends.
    for (file, content) in [("etc/hostname", "sandbox\n"), ("etc/resolv.conf", "")] {
        let file = root.join(file);
        if file.is_symlink() {
            fs::remove_file(&file)?;
        }
        fs::write(file, content)?;
    }
    Ok(())
}

fn format_disk(root: &Path, staging: &Staging) -> Result<()> {
    // The host's own defaults may name features that the guest's kernel lacks.
    let config = staging.path("mke2fs.conf");
    fs::write(&config, include_str!("base_disk/mke2fs.conf"))?;
    File::create(staging.result())?.set_len(DISK_BYTES)?;

    let mut mke2fs = Job::new("mke2fs")?;
    mke2fs
        .command
        .env("MKE2FS_CONFIG", config)
        .args(["-q", "-t", "ext4", "-T", "default", "-m", "0", "-J", "size=64"])
        // A new sparse file reads as zeros, so nothing needs to be cleared.
        .args(["-E", "lazy_itable_init=1,lazy_journal_init=1,root_owner=0:0", "-d"])
        .args([root, &staging.result()]);
    mke2fs.run()
}
