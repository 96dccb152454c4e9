//! The signals that stop a server.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};
use warren_control::DataDir;

use super::server_info::ServerInfo;

pub(super) struct Stops {
    terminate: Signal,
    interrupt: Signal,
    data_dir: DataDir,
}

impl Stops {
    /// From now on SIGQUIT ends the process at once, also during an orderly stop.
    pub(super) fn listen(data_dir: &DataDir) -> io::Result<Self> {
        let (mut quit, own_dir) = (signal(SignalKind::quit())?, data_dir.clone());
        tokio::spawn(async move {
            quit.recv().await;
            ServerInfo::remove(&own_dir);
            tracing::info!("stopped, leaving sandboxes running");
            // Exit as in a crash, which every step survives. Unwinding would cancel steps midway.
            std::process::exit(0);
        });
        let (terminate, interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        Ok(Self { terminate, interrupt, data_dir: data_dir.clone() })
    }

    /// Waits for SIGTERM or SIGINT, then deletes `server.json`.
    pub(super) async fn orderly(&mut self) {
        tokio::select! { _ = self.terminate.recv() => {}, _ = self.interrupt.recv() => {} }
        ServerInfo::remove(&self.data_dir);
    }
}
