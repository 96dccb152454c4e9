//! The operator's choices for this machine.

use std::path::PathBuf;

use warren_guest_image::Mirror;

use super::facts;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VmmChoice {
    /// Firecracker where the CPU offers virtualisation. Elsewhere QEMU, unless Firecracker works.
    Auto,
    Firecracker,
    Qemu,
}

#[derive(Clone, Debug)]
pub struct HostConfig {
    pub store: PathBuf,
    /// Holds the kernel, the initramfs, and Firecracker if we installed it.
    pub guest: PathBuf,
    /// `None` on a node that has no shared file system.
    pub volumes: Option<PathBuf>,
    pub vmm: VmmChoice,
    pub kernel: Option<PathBuf>,
    pub firecracker: Option<PathBuf>,
    pub mirror: Mirror,
    /// The memory budget for standbys. An eighth of the host's memory if absent.
    pub standby_memory_mib: Option<u64>,
}

impl HostConfig {
    /// What to do if Firecracker does not work. `None` if it is not to be tried.
    pub(super) fn on_firecracker_failure(&self) -> Option<OnFailure> {
        match self.vmm {
            VmmChoice::Qemu => None,
            // Emulation is not a security boundary, so never fall back to it if the CPU offers
            // virtualisation, or if the operator named a Firecracker.
            VmmChoice::Auto
                if self.firecracker.is_none() && !facts::has_virtualisation_extensions() =>
            {
                Some(OnFailure::Fallback)
            }
            VmmChoice::Auto | VmmChoice::Firecracker => Some(OnFailure::Error),
        }
    }
}

/// What happens if Firecracker does not work on this host.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OnFailure {
    /// The host falls back to QEMU, and does not try again until it reboots.
    Fallback,
    /// The server does not start, and tries again each time.
    Error,
}
