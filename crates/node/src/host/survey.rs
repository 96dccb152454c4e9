//! What this host can do, and how to mend what it cannot. Changes nothing.

use std::path::Path;

use serde::Serialize;
use warren_model::Vmm;
use warren_store::Volume;
use warren_vmm::Cgroups;

use super::seccomp::{Filters, filters_in};
use super::setup::Trial;
use super::{HostConfig, VmmChoice, facts};

#[derive(Clone, Debug, Serialize)]
pub struct Survey {
    /// The VMM that a server would use. `None` if it could not start one.
    pub vmm: Option<Vmm>,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub topic: String,
    pub verdict: Verdict,
    pub detail: String,
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Good,
    /// Warren works, but not at its best, or only after `warren setup`.
    Warning,
    Problem,
}

impl Verdict {
    fn on(self, topic: &str, detail: impl Into<String>) -> Finding {
        Finding { topic: topic.into(), verdict: self, detail: detail.into(), remedy: None }
    }
}

impl Finding {
    fn mended_by(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }
}

pub async fn survey(config: &HostConfig) -> Survey {
    let kvm = kvm(config);
    let vmm = match (config.vmm, kvm.verdict) {
        (VmmChoice::Auto | VmmChoice::Firecracker, Verdict::Good) => Some(Vmm::Firecracker),
        (VmmChoice::Auto | VmmChoice::Qemu, _) => Some(Vmm::Qemu),
        (VmmChoice::Firecracker, _) => None,
    };
    let mut findings = vec![root(), kvm, vmm_program(config, vmm)];
    findings.extend(vmm.filter(|vmm| *vmm == Vmm::Firecracker).and_then(|_| seccomp(config)));
    findings.extend([cgroups(), tap(), reflinks(config), programs()]);
    Survey { vmm, findings }
}

fn root() -> Finding {
    if rustix::process::geteuid().is_root() {
        Verdict::Good.on("root", "running as root")
    } else {
        Verdict::Warning
            .on("root", "not running as root, so some of these findings may be wrong")
            .mended_by("run `sudo warren doctor`")
    }
}

fn kvm(config: &HostConfig) -> Finding {
    let unusable = |detail| {
        Verdict::Warning.on("kvm", detail).mended_by("use bare metal or turn on nested virtualisation; a PVM host needs its own kernel, given with --kernel")
    };
    // It is root that runs the server.
    let is_only_ours = |error: &std::io::Error| {
        error.kind() == std::io::ErrorKind::PermissionDenied
            && !rustix::process::geteuid().is_root()
    };
    let opened = facts::open_kvm().or_else(|error| is_only_ours(&error).then_some(()).ok_or(error));
    match (opened, Trial::read(config)) {
        (Err(error), _) => unusable(format!("/dev/kvm cannot be opened: {error}")),
        (Ok(()), Some(Trial { failure: Some(failure), .. })) => {
            unusable(format!("/dev/kvm is there, but {failure}"))
        }
        (Ok(()), Some(_)) => Verdict::Good.on("kvm", "a trial guest ran in Firecracker"),
        (Ok(()), None) if config.kernel.is_some() || facts::has_virtualisation_extensions() => {
            Verdict::Good
                .on("kvm", "/dev/kvm is there; `warren setup` confirms it with a trial guest")
        }
        (Ok(()), None) => {
            unusable("/dev/kvm is there, but the CPU offers no virtualisation extensions".into())
        }
    }
}

fn vmm_program(config: &HostConfig, vmm: Option<Vmm>) -> Finding {
    match vmm {
        None => Verdict::Problem
            .on("vmm", "Firecracker was asked for, and needs KVM")
            .mended_by("use --vmm auto"),
        Some(Vmm::Firecracker) => {
            match warren_image::find_firecracker(&config.guest, config.firecracker.as_deref()) {
                Ok(Some(found)) => {
                    Verdict::Good.on("vmm", format!("Firecracker, at {}", found.binary.display()))
                }
                Ok(None) => Verdict::Warning
                    .on("vmm", "Firecracker is not installed")
                    .mended_by("run `warren setup`"),
                Err(error) => Verdict::Problem.on("vmm", format!("{error:#}")),
            }
        }
        Some(Vmm::Qemu) => {
            let finding = Verdict::Warning.on("vmm", "QEMU under emulation: slower than Firecracker, and not a security boundary beyond its jail");
            if warren_image::find_qemu().is_some() {
                finding
            } else {
                finding.mended_by("QEMU is not installed; run `warren setup`")
            }
        }
    }
}

/// `None` if there is no Firecracker to look at.
fn seccomp(config: &HostConfig) -> Option<Finding> {
    let binary =
        warren_image::find_firecracker(&config.guest, config.firecracker.as_deref()).ok()??.binary;
    let warning = |detail: &str| {
        Verdict::Warning.on("seccomp", format!("{} {detail}", binary.display())).mended_by(
            "use the official release: remove this one from PATH, and run `warren setup`",
        )
    };
    Some(match std::fs::read(&binary).map(|program| filters_in(&program)) {
        Ok(Filters::Enforcing) => {
            Verdict::Good.on("seccomp", "Firecracker was built with its filters")
        }
        Ok(Filters::Empty) => warning("was built without a filter, so it may make any system call"),
        Ok(Filters::NotFound) => warning("holds no filter that Warren recognises"),
        Err(error) => warning(&format!("cannot be read: {error}")),
    })
}

fn cgroups() -> Finding {
    use rustix::fs::StatVfsMountFlags;
    let read_only = |path| {
        rustix::fs::statvfs(path)
            .is_ok_and(|stats| stats.f_flag.contains(StatVfsMountFlags::RDONLY))
    };
    let problem = |detail| {
        Verdict::Problem.on("cgroups", detail).mended_by("mount the cpu, memory and pids controllers for writing; a container needs --privileged")
    };
    match Cgroups::detect() {
        Ok(Cgroups::V1) if !read_only("/sys/fs/cgroup/memory") => {
            Verdict::Good.on("cgroups", "v1, with cpu, memory and pids")
        }
        Ok(Cgroups::V2) if !read_only("/sys/fs/cgroup") => {
            Verdict::Good.on("cgroups", "v2, with cpu, memory and pids")
        }
        Ok(_) => problem("/sys/fs/cgroup is read-only".into()),
        Err(error) => problem(error.to_string()),
    }
}

fn tap() -> Finding {
    if Path::new("/dev/net/tun").exists() {
        Verdict::Good.on("network", "/dev/net/tun is there")
    } else {
        Verdict::Problem
            .on("network", "/dev/net/tun is missing")
            .mended_by("run `modprobe tun`; a container needs --privileged")
    }
}

fn reflinks(config: &HostConfig) -> Finding {
    let nearest = config.store.ancestors().find(|path| path.is_dir()).unwrap_or(Path::new("/"));
    let used_as_it_is =
        std::fs::read_dir(&config.store).is_ok_and(|mut entries| entries.next().is_some());
    if Volume::has_image(&config.store) {
        Verdict::Good.on("reflinks", "the store is an XFS image in the data directory")
    } else if Volume::has_reflinks_in(nearest) {
        Verdict::Good.on("reflinks", format!("the file system of {} has them", nearest.display()))
    } else if !used_as_it_is && Path::new("/dev/loop-control").exists() {
        Verdict::Good.on(
            "reflinks",
            format!("{} has none, so the store will be an XFS image there", nearest.display()),
        )
    } else {
        Verdict::Warning
            .on("reflinks", "there are none and no image can be mounted, so each launch copies a whole disk")
            .mended_by("put the data directory on XFS or btrfs; `warren backup` and `warren restore` move it")
    }
}

fn programs() -> Finding {
    let missing = warren_image::missing_programs();
    if missing.is_empty() {
        return Verdict::Good.on("programs", "all are installed");
    }
    let names: Vec<_> =
        missing.iter().map(|program| format!("{} ({})", program.name, program.purpose)).collect();
    let packages: std::collections::BTreeSet<_> =
        missing.iter().map(|program| program.package).collect();
    Verdict::Warning
        .on("programs", format!("missing: {}", names.join(", ")))
        .mended_by(format!("run `warren setup`, or install {}", Vec::from_iter(packages).join(" ")))
}
