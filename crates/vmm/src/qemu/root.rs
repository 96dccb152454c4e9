//! The root that QEMU sees: a copy of its program, libraries and firmware, and nothing else.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::mount::{self, MountFlags, UnmountFlags};
use warren_programs::Tree;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Result, Step};

const FIRMWARE: [&str; 4] = ["bios-microvm.bin", "pvh.bin", "linuxboot_dma.bin", "kvmvapic.bin"];
/// Some distributions ship the emulator as this module, in one of `LIBRARY_FOLDERS`.
const MODULE: &str = "qemu/accel-tcg-x86_64.so";
const LIBRARY_FOLDERS: [&str; 3] = ["lib/x86_64-linux-gnu", "lib64", "lib"];

pub(super) struct Root {
    directory: PathBuf,
    /// The program that starts QEMU on the host, outside this root.
    launcher: PathBuf,
    /// QEMU's path inside this root.
    binary: PathBuf,
    library_path: PathBuf,
}

impl Root {
    /// Earlier copies stay, since adopted VMs may be running in them. Each is named after the
    /// files that it was made from, so there is one for each upgrade of QEMU or its libraries.
    pub(super) fn prepare(launcher: &Path, parent: &Path) -> Result<Self> {
        let tree = Tree::of(launcher).step("find QEMU")?;
        let inside =
            |file: &Path| Path::new("/").join(file.strip_prefix(&tree.root).unwrap_or(file));
        let prefix = tree.binary.ancestors().nth(2).unwrap_or(Path::new("/"));
        let module = LIBRARY_FOLDERS
            .iter()
            .map(|folder| prefix.join(folder).join(MODULE))
            .find(|module| module.exists());
        let programs: Vec<_> = [tree.binary.clone()].into_iter().chain(module).collect();
        let libraries: BTreeSet<_> = programs
            .iter()
            .map(|program| tree.libraries_of(program).step("list QEMU's libraries"))
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect();
        let library_path = std::env::join_paths(
            libraries
                .iter()
                .filter_map(|library| library.parent().map(inside))
                .collect::<BTreeSet<_>>(),
        );

        // Each is (where it is on the host, where it goes in the root).
        let mut files: Vec<_> = programs
            .into_iter()
            .chain(libraries.iter().cloned())
            .map(|file| (file.clone(), inside(&file)))
            .collect();
        let folders =
            Command::new(launcher).args(["-L", "help"]).output().step("list QEMU's firmware")?;
        let folders = String::from_utf8_lossy(&folders.stdout);
        for name in FIRMWARE {
            let found = folders
                .lines()
                .map(|folder| Path::new(folder).join(name))
                .find(|file| file.exists());
            files.extend(found.map(|file| (file, Path::new("/firmware").join(name))));
        }

        let stamps = files.iter().map(|(file, _)| {
            fs::metadata(file)
                .map(|metadata| format!("{file:?} {} {}", metadata.len(), metadata.mtime()))
        });
        let stamps = stamps.collect::<io::Result<String>>().step("read QEMU's files")?;
        let directory = parent.join(format!("{:016x}", xxh3_64(stamps.as_bytes())));
        if !directory.exists() {
            copy_all(&files, &parent.join("partial"), &directory)
                .step("copy QEMU into its jail")?;
        }
        Ok(Self {
            directory,
            launcher: launcher.into(),
            binary: inside(&tree.binary),
            library_path: library_path.unwrap_or_default().into(),
        })
    }

    pub(super) fn command(&self) -> Command {
        let mut command = Command::new(&self.binary);
        command.env_clear().env("LD_LIBRARY_PATH", &self.library_path).args(["-L", "/firmware"]);
        command
    }

    /// The same program, to run among the host's files.
    pub(super) fn bare_command(&self) -> Command {
        let mut command = Command::new(&self.launcher);
        command.env_clear();
        command
    }

    /// Makes this directory the thread's read-only root, and detaches every other mount.
    pub(super) fn enter(&self) -> Result<()> {
        let enter = || {
            mount::mount_bind(&self.directory, &self.directory)?;
            mount::mount_remount(
                &self.directory,
                MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV,
                "",
            )?;
            rustix::process::chdir(&self.directory)?;
            rustix::process::pivot_root(".", ".")?;
            mount::unmount(".", UnmountFlags::DETACH)
        };
        enter().step("enter QEMU's jail")
    }
}

fn copy_all(files: &[(PathBuf, PathBuf)], partial: &Path, finished: &Path) -> io::Result<()> {
    if partial.exists() {
        fs::remove_dir_all(partial)?;
    }
    fs::create_dir_all(partial.join("proc"))?;
    for (source, target) in files {
        let target = partial.join(target.strip_prefix("/").unwrap_or(target));
        fs::create_dir_all(target.parent().unwrap_or(partial))?;
        fs::copy(source, &target)?;
        // Whatever the umask, the VM's uid must be able to read it.
        for path in target.ancestors().take_while(|path| path.starts_with(partial)) {
            fs::set_permissions(path, Permissions::from_mode(0o755))?;
        }
    }
    rustix::fs::syncfs(fs::File::open(partial)?)?;
    fs::rename(partial, finished)
}
