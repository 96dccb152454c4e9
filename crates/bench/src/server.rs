//! The server under test: this program's own `serve`, on a scratch data directory.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde::Deserialize;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, Connection, SqliteConnection};
use tokio::time::{sleep, timeout};
use warren_control::DataDir;

use crate::api::{Api, TIMEOUT};
use crate::host;
use crate::scratch::entries;

const POLL: Duration = Duration::from_millis(50);
/// A server that is still busy after this many polls is measured as it is.
const QUIET_TRIES: u32 = 40;
/// Effectively unlimited: idle guests touch little memory, and the server still watches the host's.
const CAPACITY_MIB: &str = "100000000";
const QUOTED_LINES: usize = 10;

#[derive(Clone, clap::Args)]
pub(crate) struct Machinery {
    /// What runs the VMs
    #[arg(long, env = "WARREN_VMM", default_value = "auto")]
    #[arg(value_parser = ["auto", "firecracker", "qemu"])]
    vmm: String,
    /// A guest kernel to use in place of Debian's
    #[arg(long, env = "WARREN_KERNEL", value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// A Firecracker, with its jailer beside it, in place of the one on PATH or the official release
    #[arg(long, env = "WARREN_FIRECRACKER", value_name = "FILE")]
    firecracker: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Standbys {
    On,
    Off,
}

/// Dropping this kills the server, and leaves its VMs to `Scratch::remove`.
pub(crate) struct Server {
    pub api: Api,
    pub machinery: Machinery,
    data_dir: DataDir,
    running: Option<(Child, Standbys)>,
}

/// Part of a VM's `vm.json`.
#[derive(Deserialize)]
pub(crate) struct VmMetadata {
    pub sandbox: Option<String>,
    pub standby: bool,
    pub pid: i32,
    pub memory_base: Option<String>,
}

impl Server {
    pub(crate) fn new(data_dir: &Path, machinery: Machinery) -> Result<Self> {
        let api = Api::new("http://127.0.0.1:0", "")?;
        Ok(Self { api, machinery, data_dir: DataDir::new(data_dir)?, running: None })
    }

    pub(crate) fn path(&self) -> &Path {
        self.data_dir.path()
    }

    pub(crate) fn store(&self) -> PathBuf {
        self.path().join("store")
    }

    pub(crate) fn pid(&self) -> Result<u32> {
        Ok(self.running.as_ref().context("the server is not running")?.0.id())
    }

    fn log(&self) -> PathBuf {
        self.path().with_extension("log")
    }

    pub(crate) async fn restore(&self, backup: &Path) -> Result<()> {
        warren_control::restore(backup, &self.data_dir).await.context("cannot restore the backup")
    }

    /// Opens the server's database. Use it only while the server is stopped.
    pub(crate) async fn database(&self) -> Result<SqliteConnection> {
        Ok(SqliteConnectOptions::new().filename(self.path().join("warren.db")).connect().await?)
    }

    pub(crate) async fn stored_sandboxes(&self) -> Result<u32> {
        let mut db = self.database().await?;
        let count = sqlx::query_scalar("SELECT COUNT(*) FROM sandboxes").fetch_one(&mut db).await?;
        db.close().await?;
        Ok(count)
    }

    /// Starts the server, or restarts it if it is running with the other standby setting.
    pub(crate) async fn start(&mut self, standbys: Standbys) -> Result<()> {
        if self.running.as_ref().is_some_and(|(_, current)| *current == standbys) {
            return Ok(());
        }
        self.stop().await?;
        let child = self.command(standbys)?.spawn().context("cannot start the server")?;
        self.running = Some((child, standbys));
        let url = loop {
            if let Some(url) = self.announced_url() {
                break url;
            }
            ensure!(!self.has_exited()?, "the server did not start{}", self.last_words());
            sleep(POLL).await;
        };
        self.api = Api::new(&url, fs::read_to_string(self.data_dir.admin_key())?.trim())?;
        Ok(())
    }

    fn command(&self, standbys: Standbys) -> Result<Command> {
        let Machinery { vmm, kernel, firecracker } = &self.machinery;
        let mut command = Command::new(std::env::current_exe()?);
        // These variables configure the real server: its ports, its certificate, its data.
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"WARREN_") {
                command.env_remove(name);
            }
        }
        command.args(["serve", "--listen", "127.0.0.1:0", "--vmm", vmm]);
        command.args(["--memory-capacity-mib", CAPACITY_MIB]).arg("--data-dir").arg(self.path());
        // One row's guest reads from a port of this process, and its policy allows no other.
        command.args(["--allow-internal", "127.0.0.1/32", "--allow-internal", "::1/128"]);
        for (flag, file) in [("--kernel", kernel), ("--firecracker", firecracker)] {
            command.args(file.iter().flat_map(|file| [flag.as_ref(), file.as_os_str()]));
        }
        if standbys == Standbys::Off {
            // Room for spare jails, and for no standby.
            command.args(["--standby-memory-mib", "100"]);
        }
        let log = File::options().create(true).append(true).open(self.log())?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0);
        Ok(command)
    }

    fn announced_url(&self) -> Option<String> {
        let record = fs::read(self.path().join("server.json")).ok()?;
        let record: serde_json::Value = serde_json::from_slice(&record).ok()?;
        (record["pid"] == self.pid().ok()?).then_some(record["url"].as_str()?.into())
    }

    fn has_exited(&mut self) -> Result<bool> {
        if let Some((child, _)) = &mut self.running
            && child.try_wait()?.is_some()
        {
            self.running = None;
        }
        Ok(self.running.is_none())
    }

    pub(crate) async fn stop(&mut self) -> Result<()> {
        if let Some((child, _)) = &self.running {
            kill_process(Pid::from_child(child), Signal::TERM)?;
        }
        let stopping = async {
            while !self.has_exited()? {
                sleep(POLL).await;
            }
            Ok(())
        };
        timeout(TIMEOUT, stopping).await.context("the server does not stop")?
    }

    /// Waits for the server's background work to end, so that it does not slow the next sample.
    pub(crate) async fn settle(&self) -> Result<()> {
        let filling = async {
            while self.api.node().await?.standbys_starting > 0 {
                sleep(POLL).await;
            }
            anyhow::Ok(())
        };
        timeout(TIMEOUT, filling).await.context("the standbys are still starting")??;
        for _ in 0..QUIET_TRIES {
            let before = host::cpu_ticks(self.pid()?)?;
            sleep(POLL).await;
            if host::cpu_ticks(self.pid()?)? == before {
                break;
            }
        }
        Ok(())
    }

    pub(crate) fn vms(&self) -> impl Iterator<Item = VmMetadata> {
        let directories = entries(&self.store().join("vms")).into_iter();
        directories
            .filter_map(|vm| serde_json::from_slice(&fs::read(vm.join("vm.json")).ok()?).ok())
    }

    pub(crate) fn vm_of(&self, sandbox: &str) -> Result<VmMetadata> {
        let found = self.vms().find(|vm| vm.sandbox.as_deref() == Some(sandbox));
        found.with_context(|| format!("sandbox {sandbox} has no VM"))
    }

    /// The checkpoint that a create launches, which is made now if need be.
    pub(crate) async fn template_boot(&self) -> Result<String> {
        let sandbox = self.api.create_and_run().await?;
        self.settle().await?;
        let boot = self.vm_of(&sandbox)?.memory_base;
        self.api.delete(&sandbox).await?;
        boot.context("a new sandbox was booted, not restored")
    }

    /// The tail of the server's log, formatted to be appended to an error message.
    pub(crate) fn last_words(&self) -> String {
        let log = fs::read_to_string(self.log()).unwrap_or_default();
        let lines: Vec<_> = log.lines().filter(|line| !line.contains(" INFO ")).collect();
        match &lines[lines.len().saturating_sub(QUOTED_LINES)..] {
            [] => String::new(),
            last => format!("; the server said:\n{}", last.join("\n")),
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((child, _)) = &mut self.running {
            let _ = kill_process_group(Pid::from_child(child), Signal::KILL);
            let _ = child.wait();
        }
    }
}
