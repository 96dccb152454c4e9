//! Facts about this machine, read from the kernel.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;

use warren_node_api::major_and_minor;
use warren_vmm::MemoryLimit;

/// Prefixes of the `/proc/cpuinfo` flags for instructions or registers that a guest may come to
/// rely on. The other flags vary with the kernel's version.
const INSTRUCTION_SETS: &[&str] = &[
    "adx",
    "aes",
    "amx",
    "apx",
    "avx",
    "bmi",
    "clflushopt",
    "clwb",
    "f16c",
    "fma",
    "fsgsbase",
    "gfni",
    "hle",
    "movbe",
    "movdir",
    "pclmul",
    "pku",
    "rdpid",
    "rdrand",
    "rdseed",
    "rtm",
    "serialize",
    "sha",
    "sse",
    "ssse",
    "vaes",
    "vpclmul",
    "xsave",
];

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

pub(super) fn memory() -> io::Result<MemoryLimit> {
    let (bytes, available_bytes) =
        (memory_mib("MemTotal")? << 20, memory_mib("MemAvailable")? << 20);
    Ok(MemoryLimit { bytes, available_bytes })
}

/// The CPU's name, family and model. Cloud hosts give different CPUs the same name.
pub(super) fn cpu() -> io::Result<String> {
    let [name, family, model] =
        ["model name", "cpu family", "model"].map(|name| field("/proc/cpuinfo", name));
    Ok(format!("{} (family {}, model {})", name?, family?, model?))
}

pub(super) fn cpu_features() -> io::Result<BTreeSet<String>> {
    let is_instruction_set = |flag: &&str| INSTRUCTION_SETS.iter().any(|it| flag.starts_with(it));
    let flags = field("/proc/cpuinfo", "flags")?;
    Ok(flags.split(' ').filter(is_instruction_set).map(str::to_owned).collect())
}

pub(super) fn kernel_version() -> Option<(u32, u32)> {
    major_and_minor(rustix::system::uname().release().to_str().ok()?)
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
