//! Runs the host's programs, and quotes the end of their output when they fail.

use std::collections::VecDeque;
use std::env;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::thread::{CapabilitySet, capabilities};
use warren_programs::{Need, SYSTEM_PATH, UNPACKED, require};

use crate::staging::Staging;
use crate::{Mirror, Progress};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
/// Enough for apt to name the cause and for mmdebstrap to add its own epilogue.
const QUOTED_LINES: usize = 15;
/// Remounts one folder with `dev,exec,suid`, whatever the options of its file system.
const LIFT_MOUNT_OPTIONS: &str = r#""$1" --bind "$2" "$2" && "$1" -o remount,bind,dev,exec,suid "$2" \
    && shift 2 && exec "$@""#;

/// A program that runs with a plain environment, and dies with this process.
pub(crate) struct Job {
    name: &'static str,
    pub(crate) command: Command,
}

impl Job {
    pub(crate) fn new(name: &'static str) -> Result<Self> {
        Self::wrapped(Vec::new(), name)
    }

    /// mmdebstrap, set to install Debian into the folder `root` of `staging`.
    pub(crate) fn mmdebstrap(
        staging: &Staging,
        root: &Path,
        mirror: &Mirror,
        progress: Progress,
    ) -> Result<Self> {
        warren_programs::provide(Need::Bootstrap, progress)?;
        let mut job = Self::installer(staging, "mmdebstrap")?;
        job.command
            .args(["--mode=root", "--format=directory", "--architectures=amd64"])
            .args(["--skip=check/signed-by", "--keyring"])
            .arg(require(KEYRING)?)
            .arg(Mirror::SUITE)
            .arg(root)
            .args(mirror.sources());
        Ok(job)
    }

    /// A program that runs Debian's installers in a root file system within `staging`.
    ///
    /// Installers mount file systems and start many processes. In their own namespaces the kernel
    /// removes all of those however the job ends, and cleaning `staging` cannot enter a mount.
    fn installer(staging: &Staging, name: &'static str) -> Result<Self> {
        // Without CAP_SYS_ADMIN, as in `docker build`, mmdebstrap mounts nothing either.
        if !capabilities(None)?.effective.contains(CapabilitySet::SYS_ADMIN) {
            return Self::new(name);
        }
        let mut wrapper = vec![require("unshare")?.into_os_string()];
        let options = ["--mount-proc", "--pid", "--fork", "--kill-child"];
        let script = ["sh", "-c", LIFT_MOUNT_OPTIONS, "sh"];
        wrapper.extend(options.into_iter().chain(script).map(OsString::from));
        wrapper.extend([require("mount")?, staging.path("")].map(OsString::from));
        Self::wrapped(wrapper, name)
    }

    fn wrapped(wrapper: Vec<OsString>, name: &'static str) -> Result<Self> {
        let mut command = Command::new(require("setpriv")?);
        command
            .args(["--pdeathsig", "KILL", "sh", "-c", r#"umask 022 && exec "$@""#, "sh"])
            .args(wrapper)
            .arg(require(name)?)
            .env_clear()
            .envs(env::vars_os().filter(|(name, _)| {
                name.to_str().is_some_and(|name| name.to_lowercase().ends_with("_proxy"))
            }))
            .env("PATH", format!("{SYSTEM_PATH}:{UNPACKED}/bin"))
            .env("LC_ALL", "C.UTF-8");
        Ok(Self { name, command })
    }

    pub(crate) fn run(self) -> Result<()> {
        self.watch(|_| {})
    }

    pub(crate) fn watch(self, on_line: impl FnMut(&str)) -> Result<()> {
        run(self.name, self.command, on_line)
    }
}

/// Runs `command` to its end, passing on each line that it prints.
fn run(name: &str, mut command: Command, mut on_line: impl FnMut(&str)) -> Result<()> {
    let (output, writer) = io::pipe()?;
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    let mut child = command.spawn().with_context(|| format!("cannot start {name}"))?;
    // `command` holds the pipe's write end, which would keep the read below from ending.
    drop(command);

    let mut last_lines = VecDeque::new();
    for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).trim_end().to_owned();
        on_line(&line);
        if last_lines.len() == QUOTED_LINES {
            last_lines.pop_front();
        }
        last_lines.push_back(line);
    }
    let status = child.wait()?;
    ensure!(status.success(), "{name} failed ({status}):\n{}", Vec::from(last_lines).join("\n"));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_quotes_the_end_of_the_output() {
        let mut job = Job::new("sh").unwrap();
        job.command.args(["-c", "seq 1000; echo no space >&2; exit 3"]);
        let error = job.run().unwrap_err().to_string();
        assert!(error.starts_with("sh failed (exit status: 3):\n987\n"), "{error}");
        assert!(error.ends_with("1000\nno space"), "{error}");
    }
}
