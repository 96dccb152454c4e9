//! `server.json`, through which clients find the server. A killed server leaves it behind, and its
//! pid and port may be reused, so check [`ServerInfo::is_live`] before using either.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};
use warren_control::DataDir;
use warren_model::Vmm;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ServerInfo {
    pub url: String,
    pub pid: i32,
    /// The boot id and start time, which tell the server from a later process with the same pid.
    started: String,
    pub vmm: Vmm,
}

impl ServerInfo {
    pub(crate) fn of_this_process(url: String, vmm: Vmm) -> Result<Self> {
        let pid = rustix::process::getpid().as_raw_pid();
        Ok(Self {
            url,
            pid,
            started: start_of(pid).context("cannot read /proc; is it mounted?")?,
            vmm,
        })
    }

    /// Reads the record, even if its server is dead.
    pub(crate) fn read(data_dir: &DataDir) -> Option<Self> {
        serde_json::from_slice(&fs::read(path(data_dir)).ok()?).ok()
    }

    pub(crate) fn live(data_dir: &DataDir) -> Option<Self> {
        Self::read(data_dir).filter(Self::is_live)
    }

    pub(crate) fn publish(&self, data_dir: &DataDir) -> Result<()> {
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(data_dir.path())?;
            file.write_all(&serde_json::to_vec(self)?)?;
            file.persist(path(data_dir))?;
            anyhow::Ok(())
        };
        write().with_context(|| format!("cannot write {}", path(data_dir).display()))
    }

    /// Deletes the record. The caller must hold the directory's lock.
    pub(crate) fn remove(data_dir: &DataDir) {
        let _ = fs::remove_file(path(data_dir));
    }

    pub(crate) fn is_live(&self) -> bool {
        start_of(self.pid).is_some_and(|started| started == self.started)
    }

    /// Sends SIGTERM, if the server lives.
    pub(crate) fn terminate(&self) -> Result<()> {
        let Some(pid) = Pid::from_raw(self.pid.max(0)) else { return Ok(()) };
        // Open the pidfd before the check, so that the pid cannot be reused before the signal.
        let sent = pidfd_open(pid, PidfdFlags::empty()).and_then(|process| {
            if self.is_live() { pidfd_send_signal(process, Signal::TERM) } else { Ok(()) }
        });
        match sent {
            Err(Errno::SRCH) => Ok(()),
            sent => sent.with_context(|| format!("cannot signal the server, process {}", self.pid)),
        }
    }
}

fn path(data_dir: &DataDir) -> PathBuf {
    data_dir.path().join("server.json")
}

/// The boot id and start tick of a process, or `None` if it has exited.
fn start_of(pid: i32) -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // The program's name, which may hold anything, ends at the last bracket.
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    let (state, tick) = (fields.next()?, fields.nth(18)?);
    (!matches!(state, "Z" | "X")).then(|| format!("{}/{tick}", boot.trim()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use super::*;

    /// Calls `terminate` on a new process, then kills it, and returns the signal that ended it.
    fn fatal_signal(started: impl Fn(i32) -> String) -> Option<i32> {
        let mut process = Command::new("sleep").arg("60").spawn().unwrap();
        let pid = process.id().cast_signed();
        let record = ServerInfo { url: String::new(), pid, started: started(pid), vmm: Vmm::Qemu };
        record.terminate().unwrap();
        process.kill().unwrap();
        let signal = process.wait().unwrap().signal();
        assert!(!record.is_live());
        signal
    }

    #[test]
    fn only_the_recorded_process_is_signalled() {
        assert_eq!(fatal_signal(|pid| start_of(pid).unwrap()), Some(libc::SIGTERM));
        assert_eq!(fatal_signal(|_| "another boot/1".into()), Some(libc::SIGKILL));
    }
}
