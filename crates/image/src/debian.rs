//! The disks of the built-in templates: each a small Debian in a sparse ext4 image.

use std::fmt;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};

use crate::Progress;
use crate::process::Job;
use crate::staging::{Staging, make_once};

const PACKAGES: &str = "bash,ca-certificates,curl,git,iproute2,kmod,less,netbase,procps,\
                        python-is-python3,python3,python3-pip,python3-venv,sudo";

/// Without munkres, matplotlib would bring SciPy and a C++ compiler.
const INTERPRETER_PACKAGES: &str = "nodejs,python3-ipykernel,python3-matplotlib,python3-munkres,\
                                    python3-openpyxl,python3-pandas";
const INTERPRETER_FOLDER: &str = "interpreter";
const INTERPRETER_FILES: [(&str, &str); 6] = [
    ("contexts.py", include_str!("debian/interpreter/contexts.py")),
    ("repl.js", include_str!("debian/interpreter/repl.js")),
    ("repl.sh", include_str!("debian/interpreter/repl.sh")),
    ("repl_kernel.py", include_str!("debian/interpreter/repl_kernel.py")),
    ("server.py", include_str!("debian/interpreter/server.py")),
    ("start.sh", include_str!("debian/interpreter/start.sh")),
];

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

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Flavour {
    Base,
    /// The base, with Jupyter's kernels behind a server, pandas, matplotlib and Node.
    Interpreter,
}

impl fmt::Display for Flavour {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Base { "base" } else { "interpreter" })
    }
}

impl Flavour {
    /// The smallest that a sandbox can have. The agent grows it to the size that was asked for.
    fn disk_gib(self) -> u64 {
        if self == Self::Base { 1 } else { 2 }
    }
}

/// Builds the disk at `out`, unless that file exists.
///
/// Debian's installers run in a folder beside `out`, so its file system must allow programs and
/// devices, and have as much free as the disk is large.
pub fn build_debian_disk(flavour: Flavour, out: &Path, progress: Progress) -> Result<()> {
    make_once(out, |staging| {
        let root = staging.path("root");
        let gib = flavour.disk_gib();
        install_debian(flavour, &root, staging, progress).with_context(|| format!(
            "cannot build the {flavour} template; this host must reach Debian's mirror, and the \
             data directory needs {gib} GiB free on a file system without noexec or nodev",
        ))?;
        progress(&format!("Writing the {flavour} template's disk"));
        format_disk(&root, gib, staging).context("cannot write the template's disk")
    })
}

fn install_debian(
    flavour: Flavour,
    root: &Path,
    staging: &Staging,
    progress: Progress,
) -> Result<()> {
    progress(&format!("Downloading Debian for the {flavour} template"));
    fs::write(staging.path("base.sh"), include_str!("debian/base.sh"))?;

    let mut mmdebstrap = Job::mmdebstrap(root)?;
    mmdebstrap
        .command
        .args(["--variant=minbase", "--include", PACKAGES])
        .args(DPKG_OPTIONS.iter().map(|option| format!("--dpkgopt={option}")))
        .arg(r#"--customize-hook=chroot "$1" sh < "$1/../base.sh""#);
    if flavour == Flavour::Interpreter {
        fs::write(staging.path("interpreter.sh"), include_str!("debian/interpreter.sh"))?;
        fs::create_dir(staging.path(INTERPRETER_FOLDER))?;
        for (name, content) in INTERPRETER_FILES {
            fs::write(staging.path(INTERPRETER_FOLDER).join(name), content)?;
        }
        mmdebstrap.command.args(["--include", INTERPRETER_PACKAGES]).args([
            r#"--customize-hook=cp -r "$1/../interpreter" "$1/opt/""#,
            r#"--customize-hook=chroot "$1" sh < "$1/../interpreter.sh""#,
        ]);
    }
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

fn format_disk(root: &Path, gib: u64, staging: &Staging) -> Result<()> {
    // The host's own defaults may name features that the guest's kernel lacks.
    let config = staging.path("mke2fs.conf");
    fs::write(&config, include_str!("debian/mke2fs.conf"))?;
    File::create(staging.result())?.set_len(gib << 30)?;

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
