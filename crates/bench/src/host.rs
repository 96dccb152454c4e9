//! Facts about this machine and its processes, read from the kernel.

use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;
use warren_model::{NodeInfo, Vmm, word};

#[derive(Serialize)]
pub(crate) struct Host {
    version: &'static str,
    optimised: bool,
    cpu: String,
    cpus: usize,
    memory_mib: u64,
    kernel: String,
    reflinks: bool,
    vmm: Vmm,
    vmm_version: String,
    /// The guests' CPU is emulated, by the VMM or beneath this host.
    emulated: bool,
}

impl Host {
    pub(crate) fn describe(node: &NodeInfo) -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION"),
            optimised: !cfg!(debug_assertions),
            cpu: node.cpu.clone(),
            cpus: cpus(),
            memory_mib: memory_mib(),
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            reflinks: node.reflinks,
            vmm: node.vmm,
            vmm_version: node.vmm_version.clone(),
            emulated: node.vmm == Vmm::Qemu || runs_in_an_emulator(),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { version, cpu, cpus, memory_mib, kernel, vmm_version, .. } = self;
        let build = if self.optimised { "" } else { ", a debug build" };
        let store = if self.reflinks { "" } else { ", no reflinks" };
        let how = if self.emulated { "under emulation" } else { "on hardware virtualisation" };
        writeln!(out, "Warren {version}{build}")?;
        writeln!(out, "Host: {cpus} x {cpu}, {memory_mib} MiB, Linux {kernel}{store}")?;
        write!(out, "VMM: {} {vmm_version}, {how}", word(&self.vmm))
    }
}

/// QEMU's emulator (TCG) puts its signature in CPUID's hypervisor leaf.
fn runs_in_an_emulator() -> bool {
    std::arch::x86_64::__cpuid(0x4000_0000).ebx.to_le_bytes() == *b"TCGT"
}

pub(crate) fn cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub(crate) fn memory_mib() -> u64 {
    sum_mib("/proc/meminfo", &["MemTotal"]).unwrap_or_default() as u64
}

/// Adds up some fields of a file such as `/proc/meminfo`. A missing field counts as 0.
pub(crate) fn sum_mib(file: &str, fields: &[&str]) -> Result<f64> {
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {file}"))?;
    let wanted =
        text.lines().filter_map(|line| line.split_once(':')).filter(|it| fields.contains(&it.0));
    let kib = wanted.map(|(_, value)| value.trim().trim_end_matches(" kB").parse::<f64>());
    Ok(kib.sum::<Result<f64, _>>()? / 1024.0)
}

/// The user and system CPU time of all the process's threads, in clock ticks.
pub(crate) fn cpu_ticks(pid: u32) -> Result<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields = stat.rsplit_once(") ").context("a process's status has no name")?.1.split(' ');
    Ok(fields.skip(11).take(2).map(str::parse::<u64>).sum::<Result<_, _>>()?)
}

/// Each floor VM takes a few descriptors.
pub(crate) fn raise_open_files() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .context("cannot raise the limit on open files")
}

pub(crate) fn find_program(name: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    let mut files = folders.map(|folder| folder.join(name));
    files.find(|file| file.is_file()).with_context(|| format!("{name} is not installed"))
}

/// Runs a program to its end. A Ctrl-C does not reach it, so it leaves nothing half made.
pub(crate) fn run(command: &mut std::process::Command) -> Result<()> {
    use std::os::unix::process::CommandExt;
    let name = Path::new(command.get_program()).display().to_string();
    let output = command.process_group(0).output().with_context(|| format!("cannot run {name}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    anyhow::ensure!(
        output.status.success(),
        "{name} ended with {}: {}",
        output.status,
        complaint.lines().last().unwrap_or_default()
    );
    Ok(())
}
