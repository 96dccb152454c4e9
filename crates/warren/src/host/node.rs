//! `warren serve --role node`: a node's start and its stop.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tracing::{info, warn};
use warren_cluster::{ExitReason, Member};
use warren_control::DataDir;
use warren_model::word;

use super::server_info::ServerInfo;
use super::stops::Stops;

pub(super) async fn serve(
    member: Arc<Member>,
    listener: TcpListener,
    data_dir: &DataDir,
    first_directory: &Path,
) -> Result<()> {
    let (mut stops, address) = (Stops::listen(data_dir)?, listener.local_addr()?);
    let joined = || {
        ServerInfo::of_this_process(String::new(), member.vmm())?.publish(data_dir)?;
        info!(%address, vmm = %word(&member.vmm()), version = %env!("CARGO_PKG_VERSION"), "joined");
        Ok(())
    };
    let leaving = async {
        stops.orderly().await;
        info!("draining");
        member.leave().await
    };
    let parting = tokio::select! {
        parting = member.clone().run(listener, joined) => parting,
        left = leaving => return left.inspect(|()| info!("stopped")),
    };
    ServerInfo::remove(data_dir);
    let ExitReason::Lost = parting?;
    warn!("the lease has ended, so the node starts again");
    // The program's file may have been replaced by an upgrade.
    let program = env::current_exe().ok().filter(|path| path.exists());
    let mut again = Command::new(program.unwrap_or_else(|| "/proc/self/exe".into()));
    Err(again.args(env::args_os().skip(1)).current_dir(first_directory).exec())
        .context("cannot start again")
}
