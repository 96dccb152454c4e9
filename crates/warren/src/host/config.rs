//! The local server's configuration, and the wiring of a standalone server.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use warren_control::{Control, DataDir, Standalone};
use warren_gateway::IpNet;
use warren_guest_image::Mirror;
use warren_node::{Host, HostConfig, Local, VmmChoice};
use warren_node_api::Progress;

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub data_dir: DataDir,
    pub vmm: VmmChoice,
    /// A guest kernel to use instead of Debian's.
    pub kernel: Option<PathBuf>,
    /// A Firecracker to use instead of the one on `PATH`, or the official release.
    pub firecracker: Option<PathBuf>,
    pub mirror: Mirror,
    /// The most that the sizes of running sandboxes may add up to.
    pub memory_capacity_mib: Option<u64>,
    /// The memory limit for standby VMs. 0 turns them off.
    pub standby_memory_mib: Option<u64>,
    /// Internal ranges that policies may reach, as an exception.
    pub allow_internal: Vec<IpNet>,
}

impl Config {
    pub(crate) fn host(&self) -> HostConfig {
        let Self { data_dir, vmm, kernel, firecracker, mirror, standby_memory_mib, .. } =
            self.clone();
        HostConfig {
            store: data_dir.store(),
            guest: data_dir.guest(),
            volumes: Some(data_dir.volumes()),
            vmm,
            kernel,
            firecracker,
            mirror,
            standby_memory_mib,
        }
    }

    /// Starts control and a node, both in this process.
    pub(crate) async fn start_standalone(self, progress: Progress) -> Result<Arc<Control>> {
        let host_config = self.host();
        let volumes = self.data_dir.volumes();
        let control = Standalone::open(self.data_dir, self.allow_internal).await?;
        std::fs::create_dir_all(volumes)?;
        let gateway = control.gateway().clone();
        let host = Host::open(host_config, gateway.authority(), progress.clone()).await?;
        let capacity_mib = Local::capacity_mib(&host, self.memory_capacity_mib);
        let records = control.record_store(host.vmm(), capacity_mib);
        control.start(Local::start(host, records, gateway, capacity_mib).await?, progress).await
    }
}

pub(super) const EMULATION_WARNING: &str =
    "QEMU's emulator is not a security boundary: run hostile code only on a host with KVM";
