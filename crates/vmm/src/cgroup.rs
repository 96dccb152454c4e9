//! Each VM's cgroup, v1 or v2. It limits the VMM, and is how the VMM is found again.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use warren_model::Size;

use crate::error::{Result, Step};

const ROOT: &str = "/sys/fs/cgroup";
const PARENT: &str = "warren";
const CPU_PERIOD_MICROS: u32 = 100_000;
/// For the VMM's own threads, beside a whole CPU for each of the guest's.
const CPU_EXTRA_MICROS: u32 = 50_000;
/// For the VMM itself and QEMU's translated code.
const MEMORY_EXTRA_MIB: u64 = 384;
/// QEMU may start 64 threads for disk I/O.
const EXTRA_THREADS: u32 = 96;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cgroups {
    V1,
    V2,
}

#[derive(Clone, Copy, Debug)]
pub struct MemoryLimit {
    pub bytes: u64,
    /// Includes the page cache, which the kernel can reclaim.
    pub available_bytes: u64,
}

impl Cgroups {
    /// Fails unless the CPU, memory and process controllers are all there. Changes nothing.
    pub fn detect() -> Result<Self> {
        let missing = |name| {
            Err(io::Error::other(format!("{ROOT} has no `{name}` controller"))).step("use cgroups")
        };
        match fs::read_to_string(Path::new(ROOT).join("cgroup.controllers")) {
            Ok(offered) => {
                let absent = ["cpu", "memory", "pids"]
                    .into_iter()
                    .find(|name| !offered.split_whitespace().any(|offer| offer == *name));
                absent.map_or(Ok(Self::V2), missing)
            }
            Err(_) => {
                let absent = Self::V1
                    .hierarchies()
                    .iter()
                    .find(|name| !Path::new(ROOT).join(name).join("tasks").exists());
                absent.copied().map_or(Ok(Self::V1), missing)
            }
        }
    }

    /// Makes the parent of every VM's cgroup. It lies outside the server's own, so that a service
    /// manager which restarts the server leaves the VMs alone.
    pub fn prepare(self) -> Result<()> {
        let root = Path::new(ROOT);
        for hierarchy in self.hierarchies() {
            fs::create_dir_all(root.join(hierarchy).join(PARENT))
                .step("create the VMs' parent cgroup")?;
        }
        if self == Self::V2 {
            let delegate = |cgroup: &Path| {
                fs::write(cgroup.join("cgroup.subtree_control"), "+cpu +memory +pids")
            };
            // In a container the root is an ordinary cgroup, which cannot both hold processes and
            // delegate controllers.
            if delegate(root).is_err() && root.join("cgroup.type").exists() {
                move_processes(root, &root.join("init"))
                    .step("empty the container's root cgroup")?;
            }
            delegate(root)
                .and_then(|()| delegate(&root.join(PARENT)))
                .step("enable the cgroup controllers")?;
            for cgroup in [root, &root.join(PARENT)] {
                // The io controller is optional. Without it, only the disk's scheduler shares I/O.
                let _ = fs::write(cgroup.join("cgroup.subtree_control"), "+io");
            }
        }
        Ok(())
    }

    /// The limits on the memory of all VMs together: an operator's on their parent cgroup, and the
    /// enclosing container's. Limits of `above_bytes` or more are left out.
    pub fn memory_limits(self, above_bytes: u64) -> Vec<MemoryLimit> {
        let (root, used_file, prefix) = match self {
            Self::V1 => (Path::new(ROOT).join("memory"), "memory.usage_in_bytes", "total_"),
            Self::V2 => (ROOT.into(), "memory.current", ""),
        };
        let limit_of = |cgroup: PathBuf| {
            let read = |name| fs::read_to_string(cgroup.join(name)).ok();
            let number = |name| read(name)?.trim().parse::<u64>().ok();
            let limit_file = if self == Self::V1 { "memory.limit_in_bytes" } else { "memory.max" };
            let bytes = number(limit_file).filter(|bytes| *bytes < above_bytes)?;
            let stat = read("memory.stat")?;
            let count = |name| counter(&stat, &format!("{prefix}{name}"));
            let cached = count("active_file")? + count("inactive_file")?;
            let used = number(used_file)?.saturating_sub(cached);
            Some(MemoryLimit { bytes, available_bytes: bytes.saturating_sub(used) })
        };
        [root.join(PARENT), root].into_iter().filter_map(limit_of).collect()
    }

    /// Pagers outlive the server as VMs do. They all share one cgroup, which is never removed.
    pub(crate) fn of_pagers(self) -> Cgroup {
        self.of_vm("pagers")
    }

    pub(crate) fn of_vm(self, id: &str) -> Cgroup {
        Cgroup { version: self, id: id.into() }
    }

    fn hierarchies(self) -> &'static [&'static str] {
        match self {
            Self::V1 => &["cpu", "cpuacct", "memory", "pids"],
            Self::V2 => &[""],
        }
    }
}

fn counter(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))?.parse().ok()
}

fn move_processes(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for pid in fs::read_to_string(from.join("cgroup.procs"))?.lines() {
        // It may have exited.
        let _ = fs::write(to.join("cgroup.procs"), pid);
    }
    Ok(())
}

#[derive(Clone, Debug)]
pub(crate) struct Cgroup {
    version: Cgroups,
    id: String,
}

impl Cgroup {
    pub(crate) fn create(&self) -> Result<()> {
        self.directories().try_for_each(fs::create_dir_all).step("create the VM's cgroup")
    }

    pub(crate) fn limit(&self, size: Size) -> Result<()> {
        let quota = size.vcpus * CPU_PERIOD_MICROS + CPU_EXTRA_MICROS;
        // Twice the guest's memory, since a snapshot or a shared image of it is charged here too.
        let memory = ((2 * u64::from(size.memory_mib) + MEMORY_EXTRA_MIB) << 20).to_string();
        let threads = (size.vcpus + EXTRA_THREADS).to_string();
        let limits = match self.version {
            Cgroups::V1 => {
                [("cpu.cfs_quota_us", quota.to_string()), ("memory.limit_in_bytes", memory)]
            }
            Cgroups::V2 => {
                [("cpu.max", format!("{quota} {CPU_PERIOD_MICROS}")), ("memory.max", memory)]
            }
        };
        for (name, value) in limits.into_iter().chain([("pids.max", threads)]) {
            fs::write(self.file(name), value).step("limit the VM's cgroup")?;
        }
        Ok(())
    }

    /// The files to which a new process writes `0` in order to join.
    pub(crate) fn entrances(&self) -> Result<Vec<File>> {
        // Moving one thread, as v1 allows, spares the kernel a wait of milliseconds.
        let membership = if self.version == Cgroups::V1 { "tasks" } else { "cgroup.procs" };
        let open =
            |directory: PathBuf| File::options().write(true).open(directory.join(membership));
        self.directories().map(open).collect::<io::Result<_>>().step("open the VM's cgroup")
    }

    /// Empty if the cgroup does not exist.
    pub(crate) fn pids(&self) -> Result<Vec<i32>> {
        match fs::read_to_string(self.file("pids.max").with_file_name("cgroup.procs")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            listed => Ok(listed
                .step("list the VM's processes")?
                .lines()
                .filter_map(|pid| pid.parse().ok())
                .collect()),
        }
    }

    pub(crate) fn cpu_time(&self) -> Option<Duration> {
        let read = |name| fs::read_to_string(self.file(name)).ok();
        match self.version {
            Cgroups::V1 => read("cpuacct.usage")?.trim().parse().ok().map(Duration::from_nanos),
            Cgroups::V2 => counter(&read("cpu.stat")?, "usage_usec").map(Duration::from_micros),
        }
    }

    pub(crate) fn divide_share(&self, parts: u32) {
        // (file, full weight, minimum). Full is 64 times the default, which leaves room to divide.
        let weights: &[(&str, u32, u32)] = match self.version {
            Cgroups::V1 => &[("cpu.shares", 65_536, 2)],
            Cgroups::V2 => &[("cpu.weight", 6400, 1), ("io.weight", 6400, 1)],
        };
        for (name, whole, least) in weights {
            // The VM may have ended, and not every kernel weighs I/O.
            let file = File::options().write(true).open(self.file(name));
            let weight = (whole / parts.max(1)).max(*least).to_string();
            let _ = file.and_then(|mut file| file.write_all(weight.as_bytes()));
        }
    }

    /// Fails while a process is in it.
    pub(crate) fn remove(&self) -> io::Result<()> {
        self.directories().try_for_each(|directory| match fs::remove_dir(directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        })
    }

    fn directories(&self) -> impl Iterator<Item = PathBuf> {
        self.version
            .hierarchies()
            .iter()
            .map(|hierarchy| Path::new(ROOT).join(hierarchy).join(PARENT).join(&self.id))
    }

    fn file(&self, name: &str) -> PathBuf {
        let controller = name.split('.').next().filter(|_| self.version == Cgroups::V1);
        Path::new(ROOT).join(controller.unwrap_or_default()).join(PARENT).join(&self.id).join(name)
    }
}
