//! `warren setup`: does ahead of time all that the first sandbox would have to wait for.

use anyhow::{Context, Result};
use warren_model::{Vmm, word};

use super::config::{Config, EMULATION_WARNING};
use super::setup_lock::SetupLock;
use crate::output::note;
use crate::progress::Progress;

pub(crate) async fn run(config: Config) -> Result<()> {
    let directory = config.data_dir.path().display().to_string();
    let progress = Progress::new();
    let setup_lock = SetupLock::take(&config.data_dir, &progress).await?;
    if let Some(server) = &setup_lock.server {
        drop(progress);
        note(format_args!("all is set up: a server at {} is using {directory}", server.url));
        return Ok(());
    }

    // Control is dropped, not shut down, so VMs that an earlier server left keep running.
    let control = config.start_standalone(progress.callback()).await?;
    progress.step("Booting the base template");
    control.templates.boot_base().await.context("cannot boot the base template")?;
    drop(progress);
    note(format_args!(
        "all is set up in {directory}; sandboxes run on {}",
        word(&control.fleet.vmm())
    ));
    if control.fleet.vmm() == Vmm::Qemu {
        note(EMULATION_WARNING);
    }
    Ok(())
}
