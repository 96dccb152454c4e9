//! Checks the host against Firecracker's production guide, as far as `/proc` and `/sys` show.
//!
//! None of these stops Warren, so none is more than a warning.

use std::fs;
use std::path::{Path, PathBuf};

use warren_node_api::major_and_minor;

use super::{Finding, Verdict};

/// `root` holds `proc` and `sys`.
pub(super) fn findings(root: &Path) -> Vec<Finding> {
    let kernel = Kernel(root.into());
    [smt, ksm, swap, vulnerabilities, console, vm_creation].map(|check| check(&kernel)).into()
}

struct Kernel(PathBuf);

impl Kernel {
    /// Empty if this kernel has no such file.
    fn read(&self, file: impl AsRef<Path>) -> String {
        fs::read_to_string(self.0.join(file)).unwrap_or_default().trim().to_owned()
    }
}

fn smt(kernel: &Kernel) -> Finding {
    if kernel.read("sys/devices/system/cpu/smt/active") != "1" {
        return Verdict::Good.on("smt", "no two guests share a core at once");
    }
    Verdict::Warning
        .on("smt", "guests can share a core, which lets one spy on another")
        .mended_by("add `nosmt` to the kernel's command line")
}

fn ksm(kernel: &Kernel) -> Finding {
    if kernel.read("sys/kernel/mm/ksm/run") != "1" {
        return Verdict::Good.on("ksm", "equal pages are not merged");
    }
    Verdict::Warning
        .on("ksm", "equal pages are merged, which can reveal what another process holds")
        .mended_by("write 2 to /sys/kernel/mm/ksm/run, and turn off any ksm service")
}

fn swap(kernel: &Kernel) -> Finding {
    let swaps = kernel.read("proc/swaps");
    let areas = swaps.lines().skip(1).filter_map(|line| line.split_whitespace().next());
    let is_safe = |area: &str| {
        let device = area.strip_prefix("/dev/").unwrap_or_default();
        device.starts_with("zram")
            || kernel.read(format!("sys/block/{device}/dm/uuid")).starts_with("CRYPT-")
    };
    match Vec::from_iter(areas.filter(|area| !is_safe(area))).join(", ").as_str() {
        "" => Verdict::Good.on("swap", "no memory is swapped to a disk in the clear"),
        areas => Verdict::Warning
            .on("swap", format!("guests' memory and the gateway's secrets may be left on {areas}"))
            .mended_by("run `swapoff --all` and take swap out of /etc/fstab, or encrypt it"),
    }
}

fn vulnerabilities(kernel: &Kernel) -> Finding {
    let folder = kernel.0.join("sys/devices/system/cpu/vulnerabilities");
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    // A flaw that is mitigated except for SMT says "SMT vulnerable", which `smt` reports.
    let open = entries.filter(|entry| kernel.read(entry.path()).contains("Vulnerable"));
    let mut names = Vec::from_iter(open.map(|entry| entry.file_name().display().to_string()));
    names.sort();
    if names.is_empty() {
        return Verdict::Good.on("cpu", "the kernel reports no unmitigated flaw");
    }
    Verdict::Warning
        .on("cpu", format!("the kernel reports these as unmitigated: {}", names.join(", ")))
        .mended_by("update the kernel and the CPU's microcode, and boot without `mitigations=off`")
}

fn console(kernel: &Kernel) -> Finding {
    // The level at which `quiet` leaves the console. A new tap is logged at a higher one.
    const QUIET: u8 = 4;
    let level =
        kernel.read("proc/sys/kernel/printk").split_whitespace().next().map(str::parse::<u8>);
    let is_serial = kernel.read("proc/consoles").lines().any(|line| line.starts_with("ttyS"));
    if !is_serial || level.is_some_and(|level| level.is_ok_and(|level| level <= QUIET)) {
        return Verdict::Good.on("console", "launches do not wait for a serial console");
    }
    Verdict::Warning
        .on("console", "the kernel logs to a serial console, which slows each launch")
        .mended_by("add `quiet loglevel=1` to the kernel's command line")
}

/// From Linux 6.1 until 6.13, KVM moves a thread of each new VM between cgroups, which is slow.
fn vm_creation(kernel: &Kernel) -> Finding {
    let version = major_and_minor(&kernel.read("proc/sys/kernel/osrelease"));
    if !version.is_some_and(|version| ((6, 1)..(6, 13)).contains(&version))
        || kernel.read("sys/module/kvm/parameters/nx_huge_pages") == "never"
        || kernel.read("proc/self/mounts").contains("favordynmods")
    {
        return Verdict::Good.on("launch", "KVM makes a VM without waiting for cgroups");
    }
    let is_immune =
        kernel.read("sys/devices/system/cpu/vulnerabilities/itlb_multihit") == "Not affected";
    Verdict::Warning.on("launch", "on this kernel, KVM waits for cgroups at each new VM").mended_by(
        if is_immune {
            "add `kvm.nx_huge_pages=never` to the kernel's command line"
        } else {
            "add `cgroup_favordynmods=true` to the kernel's command line"
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADVISED: &[(&str, &str)] = &[
        ("proc/consoles", "ttyS0 -W- (EC p a) 4:64"),
        ("proc/self/mounts", "cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods 0 0"),
        ("proc/swaps", "Filename Type\n/dev/zram0 partition\n/dev/dm-1 partition"),
        ("proc/sys/kernel/osrelease", "6.1.0-40-amd64"),
        ("proc/sys/kernel/printk", "1 4 1 7"),
        ("sys/block/dm-1/dm/uuid", "CRYPT-PLAIN-swap"),
        ("sys/devices/system/cpu/smt/active", "0"),
        ("sys/devices/system/cpu/vulnerabilities/mds", "Mitigation: Clear; SMT vulnerable"),
        ("sys/kernel/mm/ksm/run", "0"),
    ];

    fn warnings(changes: &[(&str, &str)]) -> Vec<String> {
        let root = tempfile::tempdir().unwrap();
        for (file, content) in ADVISED.iter().chain(changes) {
            fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
            fs::write(root.path().join(file), format!("{content}\n")).unwrap();
        }
        let warned = findings(root.path()).into_iter().filter(|it| it.remedy.is_some());
        warned.map(|finding| finding.topic).collect()
    }

    #[test]
    fn each_departure_from_the_guide_gives_its_own_warning() {
        assert_eq!(warnings(&[]), [""; 0]);
        for (topic, file, content) in [
            ("smt", "sys/devices/system/cpu/smt/active", "1"),
            ("ksm", "sys/kernel/mm/ksm/run", "1"),
            ("swap", "sys/block/dm-1/dm/uuid", "LVM-abc"),
            ("swap", "proc/swaps", "Filename Type\n/swapfile file"),
            ("cpu", "sys/devices/system/cpu/vulnerabilities/mds", "Vulnerable: no microcode"),
            ("console", "proc/sys/kernel/printk", "7 4 1 7"),
            ("launch", "proc/self/mounts", "cgroup2 /sys/fs/cgroup cgroup2 rw 0 0"),
        ] {
            assert_eq!(warnings(&[(file, content)]), [topic]);
        }
    }
}
