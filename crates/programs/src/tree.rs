//! The files behind a program, for a jail that must hold a copy of it.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{BUNDLED, UNPACKED, bundle};

const LOADER: &str = "lib64/ld-linux-x86-64.so.2";
const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";

/// The file system that a program was installed or unpacked in.
pub struct Tree {
    /// `/` for one of the host's own programs.
    pub root: PathBuf,
    /// The real executable. The path that was found may be a launcher script or a link.
    pub binary: PathBuf,
}

impl Tree {
    /// `program` is a path from [`crate::find`].
    pub fn of(program: &Path) -> io::Result<Self> {
        let program = program.canonicalize()?;
        let mut ours = bundle().map(|it| it.join(BUNDLED)).into_iter().chain([UNPACKED.into()]);
        let Some(folder) =
            ours.find_map(|it| it.canonicalize().ok().filter(|it| program.starts_with(it)))
        else {
            return Ok(Self { root: "/".into(), binary: program });
        };
        let inside = Path::new("usr/bin").join(program.file_name().unwrap_or_default());
        let mut roots = folder.read_dir()?.flatten().map(|entry| entry.path());
        let root = roots.find(|root| root.join(&inside).is_file()).ok_or_else(|| {
            io::Error::other(format!("{} is incomplete; delete it", folder.display()))
        })?;
        Ok(Self { binary: root.join(inside), root })
    }

    /// The loader and the libraries that a program or a module of this tree needs.
    pub fn libraries_of(&self, file: &Path) -> io::Result<Vec<PathBuf>> {
        let mut lister = Command::new("ldd");
        if self.root != Path::new("/") {
            lister = Command::new(self.root.join(LOADER));
            lister.args(["--inhibit-cache", "--library-path"]).arg(self.root.join(LIBRARIES));
            lister.arg("--list");
        }
        let output = lister.arg(file).output()?;
        Ok(String::from_utf8_lossy(&output.stdout).lines().filter_map(listed_path).collect())
    }
}

/// Parses a line of `ldd`'s output: `NAME => PATH (ADDRESS)` or `PATH (ADDRESS)`.
fn listed_path(line: &str) -> Option<PathBuf> {
    let (path, _) = line.rsplit(" => ").next()?.trim().rsplit_once(" (")?;
    path.starts_with('/').then(|| path.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listed_path_may_hold_spaces() {
        let listing = "\tlinux-vdso.so.1 (0x1)\n\tlibz.so.1 => /my files (2)/libz.so.1 (0x2)\n\
                       \t/lib64/ld.so (0x3)\n\tlibgone.so => not found";
        let paths: Vec<_> = listing.lines().filter_map(listed_path).collect();
        assert_eq!(paths, [Path::new("/my files (2)/libz.so.1"), Path::new("/lib64/ld.so")]);
    }
}
