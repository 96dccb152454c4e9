//! `warren down`: leaves no process and no mount, and loses no sandbox.

use std::time::Duration;

use anyhow::{Context, Result};
use warren_control::DataDir;
use warren_model::Vmm;
use warren_node::VmmChoice;

use super::config::Config;
use super::server_info::ServerInfo;
use super::setup_lock::SetupLock;
use crate::output::note;
use crate::progress::Progress;

const POLL: Duration = Duration::from_millis(25);

pub(crate) async fn run(mut config: Config) -> Result<()> {
    let data_dir = config.data_dir.clone();
    if !data_dir.path().join("lock").exists() {
        note(format_args!("no server has used {}", data_dir.path().display()));
        return Ok(());
    }
    let progress = Progress::new();
    let setup_lock = SetupLock::take(&data_dir, &progress).await?;
    if let (VmmChoice::Auto, Some(last)) = (&config.vmm, ServerInfo::read(&data_dir)) {
        config.vmm = match last.vmm {
            Vmm::Firecracker => VmmChoice::Firecracker,
            Vmm::Qemu => VmmChoice::Qemu,
        };
    }

    if let Some(server) = &setup_lock.server {
        progress.step("Pausing every sandbox and stopping the server");
        server.terminate()?;
        while server.is_live() {
            tokio::time::sleep(POLL).await;
        }
    }
    // VMs remain if the server was killed, or could not pause them.
    if has_vms(&data_dir) {
        progress.step("Pausing the sandboxes that were left running");
        let control = config.start_standalone(progress.callback()).await?;
        control.shut_down().await.context("a sandbox could not be paused, and is still running")?;
    }

    let _lock = data_dir.lock()?;
    ServerInfo::remove(&data_dir);
    data_dir.unmount()
}

fn has_vms(data_dir: &DataDir) -> bool {
    data_dir.path().join("store/vms").read_dir().is_ok_and(|mut vms| vms.next().is_some())
}
