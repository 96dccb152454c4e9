//! The lock that serialises starting, setting up and stopping a data directory's server.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::time::Duration;

use anyhow::{Context, Result};
use warren_control::DataDir;

use super::server_info::ServerInfo;
use crate::progress::Progress;

const POLL: Duration = Duration::from_millis(50);
/// How many polls pass before the user is told about the wait.
const QUIET_POLLS: u32 = 4;

/// While it is held, no other command starts, sets up or stops the directory's server.
pub(crate) struct SetupLock {
    /// The running server. `None` means that nothing was using the directory.
    pub server: Option<ServerInfo>,
    _lock: File,
}

impl SetupLock {
    /// Waits for other commands to release the lock, and for a server that is starting or stopping.
    pub(crate) async fn take(data_dir: &DataDir, progress: &Progress) -> Result<Self> {
        let cannot = || format!("cannot use {} as the data directory", data_dir.path().display());
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(data_dir.path())
            .with_context(cannot)?;
        let path = data_dir.path().join("start.lock");
        let lock = File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(path)
            .with_context(cannot)?;

        let (mut ours, mut polls) = (false, 0);
        loop {
            ours = ours
                || match lock.try_lock() {
                    Ok(()) => true,
                    Err(TryLockError::WouldBlock) => false,
                    Err(TryLockError::Error(error)) => return Err(error).with_context(cannot),
                };
            if ours {
                let server = ServerInfo::live(data_dir);
                if server.is_some() || data_dir.try_lock()?.is_some() {
                    return Ok(Self { server, _lock: lock });
                }
            }
            polls += 1;
            if polls == QUIET_POLLS {
                progress.step(&format!(
                    "Waiting for another warren that is using {}",
                    data_dir.path().display()
                ));
            }
            tokio::time::sleep(POLL).await;
        }
    }
}
