//! What the kernel says of this machine.

use std::fs::{self, File};
use std::io;

fn field(file: &str, name: &str) -> io::Result<String> {
    let text = fs::read_to_string(file)?;
    let value =
        text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name);
    value
        .map(|(_, value)| value.trim().to_owned())
        .ok_or_else(|| io::Error::other(format!("{file} has no {name}")))
}

/// A field of `/proc/meminfo`.
pub(super) fn memory_mib(name: &str) -> io::Result<u64> {
    let kib: u64 =
        field("/proc/meminfo", name)?.trim_end_matches(" kB").parse().map_err(io::Error::other)?;
    Ok(kib >> 10)
}

/// Cloud hosts give many CPUs one name, so their numbers are part of it.
pub(super) fn cpu() -> io::Result<String> {
    let [name, family, model] =
        ["model name", "cpu family", "model"].map(|name| field("/proc/cpuinfo", name));
    Ok(format!("{} (family {}, model {})", name?, family?, model?))
}

pub(super) fn has_virtualisation_extensions() -> bool {
    field("/proc/cpuinfo", "flags")
        .is_ok_and(|flags| flags.split(' ').any(|flag| flag == "vmx" || flag == "svm"))
}

pub(super) fn open_kvm() -> io::Result<()> {
    File::options().read(true).write(true).open("/dev/kvm").map(drop)
}

pub(super) fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}
