//! Kernel modules: those that the boot needs, and those that the kernel asks for later.
//!
//! When a program first uses a device, file system or protocol, the kernel runs a helper to load
//! its module. Most images have no `modprobe`, so the helper is the agent's own program.

use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::io::Errno;
use warren_files::failure::{Context, Result, failure};
use warren_protocol::{BOOT_MODULES_LIST, FailureKind};

use crate::{kernel, tolerate};

/// A link to the agent's program. It is in `/dev` so that it takes nothing from the disk.
pub(crate) const HELPER: &str = "/dev/.modprobe";
const MODPROBE: &str = "/sbin/modprobe";
/// systemd's module options. Without them, `ip link add dummy0 type dummy` finds its name taken.
const OPTIONS: [(&str, &str); 3] =
    [("bonding", "max_bonds=0"), ("dummy", "numdummies=0"), ("ifb", "numifbs=0")];

pub(crate) fn directory() -> String {
    format!("/lib/modules/{}", rustix::system::uname().release().to_string_lossy())
}

/// Reads one of `depmod`'s tables. Empty with a custom kernel, which has none.
pub(crate) fn table(name: &str) -> String {
    fs::read_to_string(format!("{}/modules.{name}", directory())).unwrap_or_default()
}

pub(crate) fn load_from_initramfs() {
    for path in fs::read_to_string(BOOT_MODULES_LIST).unwrap_or_default().lines() {
        // The initramfs stays in memory, so delete each module once it is loaded.
        tolerate(insert(path).and_then(|()| fs::remove_file(path).context(path)));
    }
}

pub(crate) fn load_on_demand() -> Result<()> {
    symlink("/proc/1/exe", HELPER).context(HELPER)?;
    fs::write("/proc/sys/kernel/modprobe", HELPER).context("kernel/modprobe")
}

/// The entry point when the kernel runs the agent as its helper, with the arguments `-q -- NAME`.
pub(crate) fn serve_request(arguments: impl Iterator<Item = OsString>) -> Result<()> {
    let mut words = arguments.filter_map(|word| word.into_string().ok());
    let request = words.find(|word| !word.starts_with('-')).unwrap_or_default();
    let (aliases, dependencies) = (table("alias"), table("dep"));
    let files = files_for(&request, &aliases, &dependencies);

    // Prefer the image's modprobe, which reads /etc/modprobe.d. `exec` returns only on failure.
    let options = files.last().and_then(|file| options_of(file));
    let _ = Command::new(MODPROBE).args(["-q", "--", &request]).args(options).exec();

    if files.is_empty() {
        return Err(failure(FailureKind::FileNotFound, format!("there is no module {request}")));
    }
    // One alias may name several modules, of which only some suit this processor.
    let outcomes = files.iter().map(|file| insert(&format!("{}/{file}", directory())));
    outcomes.reduce(Result::or).unwrap_or(Ok(()))
}

/// The module files for a name or an alias, each after its dependencies.
fn files_for<'a>(request: &str, aliases: &str, dependencies: &'a str) -> Vec<&'a str> {
    let aliased = aliases.lines().filter_map(|line| {
        let (pattern, module) = line.strip_prefix("alias ")?.split_once(' ')?;
        kernel::matches_pattern(pattern, request).then_some(module)
    });
    let wanted: Vec<_> = aliased.chain([request]).map(|name| name.replace('-', "_")).collect();
    let modules = dependencies.lines().filter_map(|line| line.split_once(':'));
    modules
        .filter(|(file, _)| wanted.contains(&name_of(file)))
        // depmod lists transitive dependencies too, in reverse load order.
        .flat_map(|(file, needs)| needs.split_whitespace().rev().chain([file]))
        .collect()
}

fn name_of(file: &str) -> String {
    let name = Path::new(file).file_prefix().unwrap_or_default();
    name.to_string_lossy().replace('-', "_")
}

fn options_of(file: &str) -> Option<&'static str> {
    OPTIONS.into_iter().find(|(name, _)| *name == name_of(file)).map(|(_, options)| options)
}

fn insert(path: &str) -> Result<()> {
    const COMPRESSED: i32 = 4;
    let flags = if path.ends_with(".ko") { 0 } else { COMPRESSED };
    let options = CString::new(options_of(path).unwrap_or_default()).context(path)?;
    match rustix::system::finit_module(File::open(path).context(path)?, &options, flags) {
        Err(Errno::EXIST) => Ok(()),
        outcome => outcome.context(path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_or_an_alias_gives_its_module_after_what_that_needs() {
        let aliases = "# Aliases\nalias block-major-7-* loop\nalias rtnl-link-br my_bridge\n";
        let dependencies = "k/loop.ko.xz:\nk/my-bridge.ko: k/stp.ko k/llc.ko\nk/stp.ko: k/llc.ko\n";
        let files = |request| files_for(request, aliases, dependencies);
        assert_eq!(files("block-major-7-3"), ["k/loop.ko.xz"]);
        for request in ["rtnl-link-br", "my-bridge", "my_bridge"] {
            assert_eq!(files(request), ["k/llc.ko", "k/stp.ko", "k/my-bridge.ko"]);
        }
        for request in ["", "*", "block-major-70-3", "../k/loop", "a\0b"] {
            assert!(files(request).is_empty(), "{request}");
        }
    }
}
