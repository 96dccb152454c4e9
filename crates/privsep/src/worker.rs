//! The server's handle on a worker's process.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::Arc;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStderr, Command};

use crate::{Calls, Link};

/// How much of a worker's standard error reaches the server's log.
const STDERR_BYTES: u64 = 64 << 10;

/// Dropping it kills the process. A worker also exits when the server does, as its link then ends.
pub struct Worker {
    pub link: Arc<Link>,
    pub calls: Calls,
    _process: Child,
}

impl Worker {
    pub fn start(arguments: &[&str]) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = command(arguments);
        let process =
            spawn(command.stdin(OwnedFd::from(theirs)).kill_on_drop(true), &arguments.join(" "))?;
        let (link, calls) = Link::new(ours)?;
        Ok(Self { link, calls, _process: process })
    }
}

/// This program, with `arguments` and with nothing else of the server's.
pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("warren").args(arguments).env_clear().current_dir("/");
    // Ctrl-C is for the server, which needs its workers while it stops.
    command.stdout(Stdio::null()).process_group(0);
    command
}

/// What the process writes to standard error goes to the server's log, under `name`.
pub fn spawn(command: &mut Command, name: &str) -> io::Result<Child> {
    let mut process = command.stderr(Stdio::piped()).spawn()?;
    if let Some(stderr) = process.stderr.take() {
        tokio::spawn(log_lines(name.into(), stderr));
    }
    Ok(process)
}

async fn log_lines(worker: String, stderr: ChildStderr) {
    let mut lines = BufReader::new(stderr.take(STDERR_BYTES)).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        tracing::warn!(worker, line, "a worker reports trouble");
    }
}
