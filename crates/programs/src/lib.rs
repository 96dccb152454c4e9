//! The other programs that Warren runs on a host, which `programs.txt` lists.
//!
//! Each is looked for in the release's bundle, then on the host, then in [`UNPACKED`]. A missing
//! program is unpacked there by `unpack.sh`. Warren never installs a package, so it neither changes
//! the host's packages nor conflicts with them.

mod tree;

use std::env;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub use tree::Tree;

/// Shared by every data directory. `scripts/prerequisites.sh` names it too.
pub const UNPACKED: &str = "/usr/local/lib/warren";
/// Searched after `PATH`, which lacks the sbin folders for an ordinary user.
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The folder of a bundle that holds its programs.
pub const BUNDLED: &str = "programs";

/// Receives a short line for the user at each slow step.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Every host that runs VMs.
    Run,
    /// To make the guest from Debian's archive, where there is no bundle.
    Bootstrap,
    /// Where Firecracker cannot run.
    Emulate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Program {
    /// A command's name, or the absolute path of a data file.
    pub name: &'static str,
    pub package: &'static str,
    need: Need,
}

fn table() -> impl Iterator<Item = Program> {
    include_str!("programs.txt").lines().filter_map(|line| {
        let mut words = line.split_whitespace();
        let need = match words.next()? {
            "run" => Need::Run,
            "bootstrap" => Need::Bootstrap,
            "emulate" => Need::Emulate,
            _ => return None,
        };
        Some(Program { need, name: words.next()?, package: words.next()? })
    })
}

/// The folder beside this program in which a release carries its guest and its programs.
pub fn bundle() -> Option<PathBuf> {
    Some(env::current_exe().ok()?.with_file_name("bundle")).filter(|folder| folder.is_dir())
}

/// Every copy of a program, in order of preference.
pub fn find_all(name: &str) -> Vec<PathBuf> {
    let ours = |folder: PathBuf| folder.join("bin").join(name.rsplit('/').next().unwrap_or(name));
    let path = env::var_os("PATH").unwrap_or_default();
    let on_host = env::split_paths(&path)
        .chain(env::split_paths(SYSTEM_PATH))
        // Root must not run whatever the current folder holds.
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join(name));
    let bundled = bundle().map(|bundle| ours(bundle.join(BUNDLED)));
    let mut found: Vec<PathBuf> = Vec::new();
    for file in bundled.into_iter().chain(on_host).chain([ours(UNPACKED.into())]) {
        let is_usable = if name.starts_with('/') { file.is_file() } else { is_executable(&file) };
        if is_usable && !found.iter().any(|it| it.canonicalize().ok() == file.canonicalize().ok()) {
            found.push(file);
        }
    }
    found
}

pub fn find(name: &str) -> Option<PathBuf> {
    find_all(name).into_iter().next()
}

pub fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// Finds a program. If it is missing, first gets it and the others with the same need.
pub fn require(name: &str) -> io::Result<PathBuf> {
    if let Some(found) = find(name) {
        return Ok(found);
    }
    if let Some(program) = table().find(|program| program.name == name) {
        provide(program.need, &|_| {})?;
    }
    find(name).ok_or_else(|| io::Error::other(format!("{name} is not on PATH")))
}

pub fn missing(need: Need) -> Vec<Program> {
    table().filter(|program| program.need == need && find(program.name).is_none()).collect()
}

/// Gets whatever is [`missing`]. That needs root, and blocks.
pub fn provide(need: Need, progress: Progress) -> io::Result<()> {
    unpack(Path::new(UNPACKED), &missing(need), progress)
}

/// Puts all that a release runs into a new bundle, whatever this host has.
pub fn add_to_bundle(bundle: &Path, progress: Progress) -> io::Result<()> {
    let programs: Vec<_> = table().filter(|program| program.need != Need::Bootstrap).collect();
    unpack(&bundle.join(BUNDLED), &programs, progress)
}

fn unpack(folder: &Path, programs: &[Program], progress: Progress) -> io::Result<()> {
    if programs.is_empty() {
        return Ok(());
    }
    let names = Vec::from_iter(programs.iter().map(|program| program.name)).join(", ");
    progress(&format!("Unpacking {names} into {}", folder.display()));
    let output = Command::new("/bin/sh")
        .args(["-c", include_str!("unpack.sh"), "unpack"])
        .arg(folder)
        .args(programs.iter().map(|program| format!("{}={}", program.name, program.package)))
        .env("PATH", SYSTEM_PATH)
        .stdin(Stdio::null())
        .output()?;
    if output.status.success() {
        return Ok(());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(format!("cannot get {names}: {}", complaint.trim())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_of_the_table_is_read() {
        let rows = include_str!("programs.txt").lines().filter(|line| !line.starts_with('#'));
        assert_eq!(table().count(), rows.count());
    }

    #[test]
    fn commands_and_files_are_missing_only_when_absent() {
        assert!(find("sh").is_some());
        assert_eq!(find_all("/etc/passwd"), [Path::new("/etc/passwd")]);
        assert_eq!(find("no-such-command"), None);
        assert_eq!(find("/no/such/file"), None);
    }
}
