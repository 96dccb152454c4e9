//! A server in the background. Until it is ready, it reports to the command that started it, in
//! lines of JSON on its standard output. It carries on if that command goes away.

use std::io::{self, Write};
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};
use warren_control::DataDir;

use super::server_info::ServerInfo;
use super::{log, sudo};
use crate::progress::Progress;

#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    Step(String),
    Ready(ServerInfo),
    Failed(String),
}

impl Report {
    pub(crate) fn send(&self) {
        if let Ok(line) = serde_json::to_string(self) {
            let _ = writeln!(io::stdout(), "{line}");
        }
    }
}

/// The caller must hold the directory's [`SetupLock`](super::setup_lock::SetupLock).
pub(crate) async fn start(data_dir: &DataDir, progress: &Progress) -> Result<ServerInfo> {
    let mut server = tokio::process::Command::new(sudo::this_program()?)
        .args(["serve", "--detached", "--data-dir"])
        .arg(data_dir.path())
        .env_remove("WARREN_API_KEY")
        .env_remove(crate::host::sudo::KEPT_KEY)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        // The server uses our stderr only until it has read its settings and opened its log.
        .stderr(Stdio::inherit())
        .spawn()?;
    let mut lines =
        BufReader::new(server.stdout.take().context("the server has no output")?).lines();
    while let Some(line) = lines.next_line().await? {
        match serde_json::from_str(&line)? {
            Report::Step(step) => progress.step(&step),
            Report::Ready(server) => return Ok(server),
            Report::Failed(why) => bail!(why),
        }
    }
    bail!("it ended ({}); see {}", server.wait().await?, log::path(data_dir).display())
}

/// Leaves the parent's terminal session, and closes inherited pipes and locks. It must be called
/// before this process opens anything.
#[allow(unsafe_code)]
pub(crate) fn detach() -> Result<()> {
    // SAFETY: nothing has been opened yet, so no Rust value owns any of these descriptors.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    rustix::process::setsid().context("cannot leave the terminal's session")?;
    Ok(())
}
