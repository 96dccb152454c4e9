//! What every VM boots: a kernel, its modules, and an initramfs that holds the agent.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use warren_protocol::BOOT_MODULES_LIST;

use crate::kernel::{self, Kernel};
use crate::staging::{self, make_once};
use crate::{Mirror, Progress, cpio, sha256_hex};

static AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));

const INITRAMFS_PREFIX: &str = "initramfs-";

/// The files have mode 0644, and the digests are SHA-256 in lower-case hex.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Guest {
    /// An uncompressed ELF.
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    /// A squashfs image, for [`warren_protocol::MODULES_DEVICE`].
    pub modules: PathBuf,
    pub modules_digest: String,
    /// Changes with the kernel, the modules or the agent.
    pub fingerprint: String,
}

/// Prepares the guest in `dir`, with Debian's cloud kernel unless `own_kernel` names an ELF or a
/// bzImage. An earlier initramfs or own kernel is removed.
///
/// Without a bundle, Debian's kernel is fetched once. Delete `dir` to get the newest.
pub fn prepare_guest(
    dir: &Path,
    own_kernel: Option<&Path>,
    mirror: &Mirror,
    progress: Progress,
) -> Result<Guest> {
    prepare(dir, own_kernel, mirror, AGENT, progress)
}

fn prepare(
    dir: &Path,
    own_kernel: Option<&Path>,
    mirror: &Mirror,
    agent: &[u8],
    progress: Progress,
) -> Result<Guest> {
    let kernel = match own_kernel {
        Some(file) => Kernel::own(dir, file, progress)?,
        None => Kernel::debian(dir, mirror, progress)?,
    };
    let [kernel_digest, modules_digest] = kernel.digests()?;
    let parts = [kernel_digest, modules_digest.clone(), sha256_hex(agent)];
    let fingerprint = sha256_hex(parts.concat().as_bytes());

    let initramfs = dir.join(format!("{INITRAMFS_PREFIX}{fingerprint}.cpio"));
    make_once(&initramfs, |staging| {
        progress("Packing the guest agent");
        Ok(fs::write(staging.result(), pack_initramfs(agent, &kernel.boot_modules()?))?)
    })
    .context("cannot make the guest's initramfs")?;
    remove_superseded(dir, [&initramfs, &kernel.dir])?;

    Ok(Guest {
        kernel: kernel.dir.join(kernel::ELF),
        initramfs,
        modules: kernel.dir.join(kernel::MODULES),
        modules_digest,
        fingerprint,
    })
}

fn pack_initramfs(agent: &[u8], modules: &[(String, Vec<u8>)]) -> Vec<u8> {
    let mut archive = cpio::Archive::default();
    archive.file("/init", 0o755, agent);
    archive.directory("/dev");
    archive.character_device("/dev/console", 5, 1);
    archive.directory("/modules");
    let mut list = String::new();
    for (name, content) in modules {
        let path = format!("/modules/{name}");
        archive.file(&path, 0o644, content);
        list.extend([&path, "\n"]);
    }
    archive.file(BOOT_MODULES_LIST, 0o644, list.as_bytes());
    archive.finish()
}

fn remove_superseded(dir: &Path, current: [&Path; 2]) -> Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let (path, name) = (entry.path(), entry.file_name().display().to_string());
        let replaceable =
            name.starts_with(INITRAMFS_PREFIX) || name.starts_with(kernel::OWN_PREFIX);
        // Another caller may be using the staging folder of a current file.
        let wanted = |kept: &&Path| path == *kept || path == kept.with_added_extension("partial");
        if replaceable && !current.iter().any(wanted) {
            // A leftover only wastes space, and the next start tries again.
            let _ = staging::remove(&path);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::bzimage::tests::elf;

    fn prepare_own(dir: &Path, kernel: &str, agent: &str, progress: Progress) -> Guest {
        let file = dir.join("vmlinux");
        fs::write(&file, elf(kernel)).unwrap();
        prepare(&dir.join("guest"), Some(&file), &Mirror::default(), agent.as_bytes(), progress)
            .unwrap()
    }

    #[test]
    fn a_prepared_guest_is_not_made_again() {
        let dir = tempfile::tempdir().unwrap();
        let first = prepare_own(dir.path(), "kernel", "agent", &|_| {});
        assert_eq!(prepare_own(dir.path(), "kernel", "agent", &|step| panic!("{step}")), first);
        assert_eq!(fs::read(&first.kernel).unwrap(), elf("kernel"));
        assert_eq!(sha256_hex(&fs::read(&first.modules).unwrap()), first.modules_digest);
        for file in [first.kernel, first.initramfs, first.modules] {
            assert_eq!(file.metadata().unwrap().mode() & 0o7777, 0o644);
        }
    }

    #[test]
    fn a_new_agent_or_kernel_replaces_the_old() {
        let dir = tempfile::tempdir().unwrap();
        let first = prepare_own(dir.path(), "kernel", "agent", &|_| {});
        let new_agent = prepare_own(dir.path(), "kernel", "new agent", &|_| {});
        assert_ne!(new_agent.fingerprint, first.fingerprint);
        assert!(!first.initramfs.exists() && first.kernel.exists());
        let new_kernel = prepare_own(dir.path(), "new kernel", "new agent", &|_| {});
        assert_ne!(new_kernel.fingerprint, new_agent.fingerprint);
        assert!(!first.kernel.exists() && new_kernel.kernel.exists());
    }

    #[test]
    fn equal_inputs_give_equal_files() {
        let dirs = [tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap()];
        let [a, b] = dirs.each_ref().map(|dir| prepare_own(dir.path(), "kernel", "agent", &|_| {}));
        assert_eq!(a.fingerprint, b.fingerprint);
        assert_eq!(fs::read(a.initramfs).unwrap(), fs::read(b.initramfs).unwrap());
    }
}
