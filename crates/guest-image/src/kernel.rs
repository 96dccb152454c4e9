//! A guest kernel with its modules, kept as one folder that never changes once it is made.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::bzimage::{self, MAX_KERNEL_BYTES};
use crate::process::Job;
use crate::staging::{self, Staging, make_once};
use crate::{Mirror, Progress, bundle, sha256_hex};

/// What the agent needs before it can mount the other modules.
const BOOT_MODULES: &[&str] =
    &["virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon", "squashfs", "tcp_diag"];

/// The prefix of the folder that holds an operator's own kernel.
pub(crate) const OWN_PREFIX: &str = "own-kernel-";

pub(crate) const ELF: &str = "vmlinux";
pub(crate) const MODULES: &str = "modules.squashfs";
/// A folder of the boot modules, named so that they sort in the order of loading.
const BOOT: &str = "boot";

pub(crate) struct Kernel {
    pub(crate) dir: PathBuf,
}

impl Kernel {
    /// Debian's cloud kernel: the bundle's, or else as it was when first fetched into `parent`.
    pub(crate) fn debian(parent: &Path, mirror: &Mirror, progress: Progress) -> Result<Self> {
        let kernel = Self { dir: parent.join("debian-kernel") };
        let Some(bundled) = bundle::part(bundle::KERNEL).map(|dir| Self { dir }) else {
            return Self::fetch(kernel.dir, mirror, progress);
        };
        // A copy, since jailed VMMs may be unable to read the bundle and backups must be whole.
        if kernel.dir.exists() && kernel.digests().ok() != Some(bundled.digests()?) {
            staging::remove(&kernel.dir)?;
        }
        make_once(&kernel.dir, |staging| {
            progress("Copying the release's guest kernel");
            Ok(staging::copy_tree(&bundled.dir, &staging.result())?)
        })?;
        Ok(kernel)
    }

    pub(crate) fn fetch(dir: PathBuf, mirror: &Mirror, progress: Progress) -> Result<Self> {
        make_once(&dir, |staging| fetch_debian(staging, mirror, progress))?;
        Ok(Self { dir })
    }

    /// An operator's kernel, which must have its drivers built in.
    pub(crate) fn own(parent: &Path, file: &Path, progress: Progress) -> Result<Self> {
        let unusable = || format!("cannot use {} as the guest kernel", file.display());
        let image = read_image(file).with_context(unusable)?;
        let dir = parent.join(format!("{OWN_PREFIX}{}", sha256_hex(&image)));
        make_once(&dir, |staging| {
            progress(&format!("Preparing the guest kernel {}", file.display()));
            let elf = bzimage::to_elf(image).with_context(unusable)?;
            let no_modules = staging.path("modules");
            fs::create_dir(&no_modules)?;
            assemble(&staging.result(), &elf, &no_modules, &[])
        })?;
        Ok(Self { dir })
    }

    /// The SHA-256 of [`ELF`] and of [`MODULES`], as recorded so that no start has to read them.
    pub(crate) fn digests(&self) -> Result<[String; 2]> {
        Ok([self.digest(ELF)?, self.digest(MODULES)?])
    }

    fn digest(&self, name: &str) -> Result<String> {
        let file = self.dir.join(name);
        let recorded = || {
            file.metadata()?;
            fs::read_to_string(file.with_added_extension("sha256"))
        };
        recorded().with_context(|| {
            format!("{} is incomplete; delete it, and it is made again", self.dir.display())
        })
    }

    /// The file name and content of each module to load at boot, in order.
    pub(crate) fn boot_modules(&self) -> Result<Vec<(String, Vec<u8>)>> {
        let mut modules = Vec::new();
        for entry in fs::read_dir(self.dir.join(BOOT))? {
            let entry = entry?;
            modules.push((entry.file_name().display().to_string(), fs::read(entry.path())?));
        }
        modules.sort();
        Ok(modules)
    }
}

fn read_image(file: &Path) -> Result<Vec<u8>> {
    let metadata = file.metadata()?;
    ensure!(metadata.is_file(), "it is not a file");
    ensure!(metadata.len() <= MAX_KERNEL_BYTES as u64, "it is over {} GiB", MAX_KERNEL_BYTES >> 30);
    let mut image = Vec::new();
    File::open(file)?.read_to_end(&mut image)?;
    Ok(image)
}

fn fetch_debian(staging: &Staging, mirror: &Mirror, progress: Progress) -> Result<()> {
    let root = staging.path("root");
    let mut mmdebstrap = Job::mmdebstrap(staging, &root, mirror, progress)?;
    progress("Downloading Debian's cloud kernel");
    mmdebstrap.command.args(["--variant=extract", "--include=linux-image-cloud-amd64"]);
    mmdebstrap
        .run()
        .with_context(|| format!("cannot download the guest kernel; {}", Mirror::ADVICE))?;

    let release = fs::read_dir(root.join("boot"))?
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .find_map(|name| name.strip_prefix("vmlinuz-").map(str::to_owned))
        .context("Debian's kernel package holds no vmlinuz")?;
    progress(&format!("Packing Linux {release} and its modules"));
    let elf = bzimage::to_elf(read_image(&root.join(format!("boot/vmlinuz-{release}")))?)
        .context("cannot unpack Debian's kernel")?;

    // depmod looks in /lib or in /usr/lib, as its distribution chose.
    let base = staging.path("depmod");
    fs::create_dir(&base)?;
    symlink(root.join("lib"), base.join("lib"))?;
    symlink(&root, base.join("usr"))?;
    let mut depmod = Job::new("depmod")?;
    depmod.command.args(["--config", "/dev/null", "--basedir"]).arg(&base).arg(&release);
    depmod.run()?;

    let modules = root.join("lib/modules").join(&release);
    let dependencies = fs::read_to_string(modules.join("modules.dep"))?;
    let built_in = fs::read_to_string(modules.join("modules.builtin"))?;
    let boot_modules = load_order(BOOT_MODULES, &dependencies, &built_in)?;
    assemble(&staging.result(), &elf, &modules, &boot_modules)
}

fn assemble(dir: &Path, elf: &[u8], modules: &Path, boot_modules: &[&str]) -> Result<()> {
    fs::create_dir_all(dir.join(BOOT))?;
    for (position, path) in boot_modules.iter().enumerate() {
        let name = format!("{position:02}-{}.ko", module_name(path));
        fs::copy(modules.join(path), dir.join(BOOT).join(name))?;
    }
    fs::write(dir.join(ELF), elf)?;

    let mut mksquashfs = Job::new("mksquashfs")?;
    mksquashfs
        .command
        .args([modules, &dir.join(MODULES)])
        .args(["-comp", "lz4", "-all-root", "-root-mode", "755", "-no-xattrs", "-no-progress"])
        // Without dates, packing the same modules again gives the same digest.
        .env("SOURCE_DATE_EPOCH", "0");
    mksquashfs.run()?;

    for file in [dir.join(ELF), dir.join(MODULES)] {
        fs::write(file.with_added_extension("sha256"), sha256_hex(&fs::read(&file)?))?;
    }
    Ok(())
}

/// The paths of the `wanted` modules, each after those that it needs.
fn load_order<'a>(wanted: &[&str], dependencies: &'a str, built_in: &str) -> Result<Vec<&'a str>> {
    let modules: HashMap<_, _> = dependencies
        .lines()
        .filter_map(|line| line.split_once(':'))
        .map(|(path, needs)| (module_name(path), (path, needs)))
        .collect();
    let mut order = Vec::new();
    for &name in wanted {
        if built_in.lines().any(|path| module_name(path) == name) {
            continue;
        }
        let (path, needs) =
            modules.get(name).with_context(|| format!("the kernel has no module {name}"))?;
        // depmod lists indirect needs too, the most basic last.
        for path in needs.split_whitespace().rev().chain([*path]) {
            if !order.contains(&path) {
                order.push(path);
            }
        }
    }
    Ok(order)
}

fn module_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, file)| file).trim_end_matches(".ko")
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEPENDENCIES: &str = "k/net.ko: k/ring.ko k/bus.ko\nk/blk.ko: k/ring.ko k/bus.ko\n\
                                k/ring.ko: k/bus.ko\nk/bus.ko:\n";

    #[test]
    fn modules_load_once_and_after_what_they_need() {
        let order = load_order(&["blk", "ext4", "net"], DEPENDENCIES, "k/ext4.ko\n").unwrap();
        assert_eq!(order, ["k/bus.ko", "k/ring.ko", "k/blk.ko", "k/net.ko"]);
    }

    #[test]
    fn a_module_that_the_kernel_lacks_is_named() {
        let error = load_order(&["balloon"], DEPENDENCIES, "").unwrap_err();
        assert_eq!(error.to_string(), "the kernel has no module balloon");
    }
}
