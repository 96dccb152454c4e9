//! The disk of the `base` template: a small Debian in a sparse ext4 image.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};

use crate::process::Job;
use crate::staging::{Staging, make_once};
use crate::{Mirror, Progress, bundle};

const PACKAGES: &str = "bash,ca-certificates,curl,git,iproute2,kmod,less,netbase,openssh-client,\
                        procps,python-is-python3,python3,python3-pip,python3-venv,rsync,sudo";

/// The smallest disk that its sandboxes can have. The agent grows it on request.
const DISK_GIB: u64 = 1;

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
/// The disk is assembled in a folder beside `out`, which needs free space equal to the disk's size.
pub fn build_base_disk(out: &Path, mirror: &Mirror, progress: Progress) -> Result<()> {
    make_once(out, |staging| {
        let root = staging.path("root");
        let assemble = || {
            match bundle::part(bundle::BASE) {
                Some(packed) => unpack_base(&packed, &root, mirror, progress)?,
                None => install_base(staging, &root, mirror, progress)?,
            }
            progress("Writing the base template's disk");
            format_disk(&root, staging)
        };
        assemble().with_context(|| {
            format!("cannot build the base template, which needs {DISK_GIB} GiB free in the data directory")
        })
    })
}

/// Makes the file from which a release builds `base`, unless it exists.
pub(crate) fn pack_base(out: &Path, mirror: &Mirror, progress: Progress) -> Result<()> {
    make_once(out, |staging| {
        let root = staging.path("root");
        install_base(staging, &root, mirror, progress)?;
        progress("Packing the base template");
        let mut mksquashfs = Job::new("mksquashfs")?;
        mksquashfs.command.args([root, staging.result()]).args(["-comp", "zstd", "-no-progress"]);
        mksquashfs.run()
    })
}

fn unpack_base(packed: &Path, root: &Path, mirror: &Mirror, progress: Progress) -> Result<()> {
    progress("Unpacking the release's Debian");
    let mut unsquashfs = Job::new("unsquashfs")?;
    unsquashfs.command.args(["-no-progress", "-dest"]).args([root, packed]);
    unsquashfs.run()?;
    let sources = mirror.sources();
    if !sources.is_empty() {
        fs::write(root.join("etc/apt/sources.list"), sources.join("\n") + "\n")?;
    }
    Ok(())
}

fn install_base(staging: &Staging, root: &Path, mirror: &Mirror, progress: Progress) -> Result<()> {
    fs::write(staging.path("base.sh"), include_str!("debian/base.sh"))?;
    let mut mmdebstrap = Job::mmdebstrap(staging, root, mirror, progress)?;
    progress("Downloading Debian");
    mmdebstrap
        .command
        .args(["--variant=minbase", "--include", PACKAGES])
        .args(DPKG_OPTIONS.iter().map(|option| format!("--dpkgopt={option}")))
        .arg(r#"--customize-hook=chroot "$1" sh < "$1/../base.sh""#);
    let installed = mmdebstrap.watch(|line| {
        if line.starts_with("I: installing essential packages") {
            progress("Installing Debian's core");
        } else if line.starts_with("I: installing remaining packages") {
            progress("Installing Python, git and curl");
        }
    });
    installed.context(Mirror::ADVICE)?;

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
    fs::write(&config, include_str!("debian/mke2fs.conf"))?;
    File::create(staging.result())?.set_len(DISK_GIB << 30)?;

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
