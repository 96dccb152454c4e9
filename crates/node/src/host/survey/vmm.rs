//! Which VMM a server would use here, and what is wrong with it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use parking_lot::Mutex;
use warren_guest_image::Release;
use warren_model::Vmm;
use warren_vmm::Firecracker;
use warren_vmm::Vmm as _;

use super::seccomp::{Filters, filters_in};
use super::{Finding, Verdict};
use crate::host::config::OnFailure;
use crate::host::setup::KVM_REMEDY;
use crate::host::trial::Trial;
use crate::host::{HostConfig, facts, vmms};

const USE_OFFICIAL: &str =
    "use the official release: remove this one from PATH, and run `warren setup`";

pub(super) fn findings(config: &HostConfig) -> (Option<Vmm>, Vec<Finding>) {
    let notes = Mutex::new(Vec::new());
    let found = vmms::find_firecracker(config, &|note| notes.lock().push(note.to_owned()));
    match (config.on_firecracker_failure(), kvm_obstacle(config)) {
        (Some(OnFailure::Error), Some(obstacle)) => {
            (None, vec![Verdict::Problem.on("kvm", obstacle).mended_by(KVM_REMEDY)])
        }
        (Some(_), None) => {
            let mut findings = vec![working_kvm(config)];
            findings
                .extend(notes.into_inner().into_iter().map(|it| Verdict::Warning.on("vmm", it)));
            match found {
                Ok(Some(found)) => {
                    findings.extend([version(&found), owners(&found), seccomp(&found)])
                }
                Ok(None) => findings.push(
                    Verdict::Warning
                        .on(
                            "vmm",
                            format!("Firecracker {} is not installed", Release::CURRENT.version),
                        )
                        .mended_by("run `warren setup`"),
                ),
                Err(error) => {
                    findings.push(Verdict::Problem.on("vmm", format!("{error:#}")));
                    return (None, findings);
                }
            }
            (Some(Vmm::Firecracker), findings)
        }
        (_, obstacle) => {
            let kvm = obstacle.map(|it| Verdict::Warning.on("kvm", it).mended_by(KVM_REMEDY));
            (Some(Vmm::Qemu), vec![kvm.unwrap_or_else(|| working_kvm(config)), qemu()])
        }
    }
}

fn kvm_obstacle(config: &HostConfig) -> Option<String> {
    // The server runs as root, so ignore a permission error that only this user gets.
    let is_only_ours = |error: &std::io::Error| {
        error.kind() == std::io::ErrorKind::PermissionDenied
            && !rustix::process::geteuid().is_root()
    };
    if let Some(error) = facts::open_kvm().err().filter(|error| !is_only_ours(error)) {
        return Some(format!("/dev/kvm cannot be opened: {error}"));
    }
    match Trial::read(&config.guest) {
        Some(trial) => trial.failure.map(|failure| format!("/dev/kvm is there, but {failure}")),
        None if config.kernel.is_some() || facts::has_virtualisation_extensions() => None,
        None => Some("/dev/kvm is there, but the CPU offers no virtualisation extensions".into()),
    }
}

fn working_kvm(config: &HostConfig) -> Finding {
    Verdict::Good.on(
        "kvm",
        match Trial::read(&config.guest) {
            Some(_) => "a trial guest ran in Firecracker, and came back from its checkpoints",
            None => "/dev/kvm is there; `warren setup` confirms it with a trial guest",
        },
    )
}

fn qemu() -> Finding {
    let finding = Verdict::Warning.on(
        "vmm",
        "QEMU under emulation: slower than Firecracker, and not a security boundary beyond its jail",
    );
    match warren_programs::find(vmms::QEMU) {
        Some(_) => finding,
        None => finding.mended_by("QEMU is not here yet; run `warren setup`"),
    }
}

fn version(firecracker: &Firecracker) -> Finding {
    let found =
        format!("Firecracker {} at {}", firecracker.version(), firecracker.binary().display());
    if firecracker.boots_with_balloon() {
        return Verdict::Good.on("vmm", found);
    }
    let detail = format!(
        "{found} has CVE-2026-122192, so its guests get no balloon and keep the memory that they free"
    );
    Verdict::Warning.on("vmm", detail).mended_by(USE_OFFICIAL)
}

/// The jailer starts as root, and trusts the files that it is given.
fn owners(firecracker: &Firecracker) -> Finding {
    const STICKY: u32 = 0o1000;
    let is_open = |path: &&Path| {
        path.metadata().is_ok_and(|it| {
            let writers = if it.gid() == 0 { 0o002 } else { 0o022 };
            it.uid() != 0 || (it.mode() & writers != 0 && it.mode() & STICKY == 0)
        })
    };
    match firecracker.binary().ancestors().chain(firecracker.jailer().ancestors()).find(is_open) {
        None => Verdict::Good.on("jailer", "only root can replace Firecracker or its jailer"),
        Some(path) => Verdict::Warning
            .on("jailer", format!("a user who can write {} can become root", path.display()))
            .mended_by(
                "keep Firecracker and its jailer in a folder of root's, such as /usr/local/bin",
            ),
    }
}

fn seccomp(firecracker: &Firecracker) -> Finding {
    let binary = firecracker.binary();
    let warning = |detail: &str| {
        Verdict::Warning
            .on("seccomp", format!("{} {detail}", binary.display()))
            .mended_by(USE_OFFICIAL)
    };
    match std::fs::read(binary).map(|program| filters_in(&program)) {
        Ok(Filters::Enforcing) => {
            Verdict::Good.on("seccomp", "Firecracker was built with its filters")
        }
        Ok(Filters::Empty) => warning("was built without a filter, so it may make any system call"),
        Ok(Filters::NotFound) => warning("holds no filter that Warren recognises"),
        Err(error) => warning(&format!("cannot be read: {error}")),
    }
}
