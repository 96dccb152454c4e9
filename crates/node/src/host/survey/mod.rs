//! The checks behind `warren doctor`: what this host can do, and how to fix it. Changes nothing.

mod production;
mod seccomp;
mod vmm;

use std::path::Path;

use serde::Serialize;
use warren_model::Vmm;
use warren_programs::Need;
use warren_store::Filesystem;
use warren_vmm::Cgroups;

use super::{HostConfig, facts, mounts};

/// The oldest host kernel that Firecracker supports.
const OLDEST_KERNEL: (u32, u32) = (5, 10);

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
    let (vmm, of_vmm) = vmm::findings(config);
    let mut findings = vec![root(), kernel()];
    findings.extend(of_vmm);
    let data_dir = config.store.parent().unwrap_or(&config.store);
    let mount = mount(data_dir, &mounts::options_at(data_dir), vmm);
    findings.extend([cgroups(), tap(), fuse(), reflinks(config), mount, programs()]);
    if vmm != Some(Vmm::Qemu) {
        findings.extend(production::findings(Path::new("/")));
    }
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

fn kernel() -> Finding {
    let version @ (major, minor) = facts::kernel_version().unwrap_or_default();
    if version >= OLDEST_KERNEL {
        return Verdict::Good.on("kernel", format!("Linux {major}.{minor}"));
    }
    Verdict::Problem
        .on("kernel", format!("Linux {major}.{minor} is too old"))
        .mended_by(format!("run {}.{} or later", OLDEST_KERNEL.0, OLDEST_KERNEL.1))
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

fn fuse() -> Finding {
    if Path::new("/dev/fuse").exists() {
        Verdict::Good.on("fuse", "/dev/fuse is there")
    } else {
        Verdict::Warning
            .on(
                "fuse",
                "/dev/fuse is missing, so a resume may have to unpack all of a guest's memory",
            )
            .mended_by("run `modprobe fuse`; a container needs --privileged")
    }
}

fn reflinks(config: &HostConfig) -> Finding {
    let nearest = config.store.ancestors().find(|path| path.is_dir()).unwrap_or(Path::new("/"));
    let used_as_it_is =
        std::fs::read_dir(&config.store).is_ok_and(|mut entries| entries.next().is_some());
    if Filesystem::has_image(&config.store) {
        Verdict::Good.on("reflinks", "the store is an XFS image in the data directory")
    } else if Filesystem::has_reflinks_in(nearest) {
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

/// A jail remounts itself without `nodev` and `noexec`, so those matter only outside one.
fn mount(data_dir: &Path, options: &[String], vmm: Option<Vmm>) -> Finding {
    let has = |name| options.iter().any(|option| option.split('=').next() == Some(name));
    let mounted = |how| format!("{} is mounted {how}", data_dir.display());
    if has("ro") {
        Verdict::Problem.on("mount", mounted("read-only")).mended_by("choose another --data-dir")
    } else if has("noexec") && vmm != Some(Vmm::Qemu) {
        Verdict::Problem
            .on("mount", mounted("noexec, so no Firecracker that Warren keeps there can run"))
            .mended_by("remount it with exec, or choose another --data-dir")
    } else if has("compress") || has("compress-force") {
        Verdict::Warning
            .on("mount", mounted("with btrfs's compress, so each capture reads a whole disk"))
            .mended_by("put the data directory on a file system that does not compress")
    } else if has("nodev") || has("noexec") {
        Verdict::Good.on("mount", mounted("nodev or noexec, which each jail lifts for itself"))
    } else {
        Verdict::Good.on("mount", mounted("with no option that gets in the way"))
    }
}

fn programs() -> Finding {
    let mut missing = warren_programs::missing(Need::Run);
    if warren_programs::bundle().is_none() {
        missing.extend(warren_programs::missing(Need::Bootstrap));
    }
    let names = Vec::from_iter(missing.iter().map(|program| program.name)).join(", ");
    if missing.is_empty() {
        Verdict::Good.on("programs", "all are here")
    } else if warren_programs::find("apt-get").is_some() {
        Verdict::Warning.on("programs", format!("missing: {names}")).mended_by("run `warren setup`")
    } else {
        Verdict::Warning
            .on("programs", format!("missing, with no apt-get to fetch them: {names}"))
            .mended_by("run the release archive's warren, with its bundle folder beside it")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mount_options_that_matter_are_named() {
        for (option, verdict, named) in [
            ("ro", Verdict::Problem, "read-only"),
            ("compress=zstd:3", Verdict::Warning, "compress"),
            ("nodev", Verdict::Good, "nodev"),
            ("errors=remount-ro", Verdict::Good, "no option"),
        ] {
            let finding = mount(Path::new("/data"), &[option.into()], Some(Vmm::Firecracker));
            assert!(finding.verdict == verdict && finding.detail.contains(named), "{finding:?}");
        }
    }
}
