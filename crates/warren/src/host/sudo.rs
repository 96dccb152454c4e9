//! Running this program again as root.
//!
//! sudo drops the environment. The variables that a server needs are passed on standard input to
//! the hidden command `elevated`: that needs no permission in sudoers, and keeps a proxy's password
//! out of process lists and sudo's log.

use std::convert::Infallible;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};

pub(crate) const UNAVAILABLE: &str = "this needs root, and sudo cannot be run";

type Variables = Vec<(OsString, OsString)>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Password {
    MayAsk,
    NeverAsk,
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub(crate) fn this_program() -> Result<PathBuf> {
    env::current_exe().context("cannot find this program's own file")
}

/// Returns only if we are root already, or with an error.
pub(crate) fn become_root() -> Result<()> {
    if is_root() {
        return Ok(());
    }
    let mut sudo = command(Password::MayAsk, Vec::new())?;
    Err(sudo.args(env::args_os().skip(1)).exec()).context(UNAVAILABLE)
}

pub(crate) fn needs_no_password() -> bool {
    command(Password::NeverAsk, Vec::new()).is_ok_and(|mut sudo| {
        let status = sudo.arg("--version").stdout(Stdio::null()).stderr(Stdio::null()).status();
        status.is_ok_and(|status| status.success())
    })
}

/// A command that runs this program under sudo, with `variables` added to those that it forwards.
/// The caller appends the arguments.
pub(crate) fn command(password: Password, mut variables: Variables) -> Result<Command> {
    variables.extend(env::vars_os().filter(|(name, _)| crosses(name)));
    let mut input = File::from(memfd_create("variables", MemfdFlags::CLOEXEC)?);
    io::Write::write_all(&mut input, &serde_json::to_vec(&variables)?)?;
    input.rewind()?;

    let mut sudo = Command::new("sudo");
    match password {
        Password::MayAsk => sudo.args(["-p", "warren needs root to run VMs. Password for %p: "]),
        Password::NeverAsk => sudo.arg("-n"),
    };
    sudo.arg("--").arg(this_program()?).args(["elevated", "--"]).stdin(input);
    Ok(sudo)
}

/// The root side of [`command`]: restores the variables, and re-executes this program.
pub(crate) fn continue_elevated(arguments: &[OsString]) -> Result<Infallible> {
    anyhow::ensure!(is_root(), "sudo did not make us root; check its runas_default setting");
    let variables: Variables =
        serde_json::from_reader(io::stdin()).context("no variables came through sudo")?;
    let mut again = Command::new(this_program()?);
    again.args(arguments).envs(variables.into_iter().filter(|(name, _)| crosses(name)));
    Err(again.stdin(Stdio::null()).exec().into())
}

fn crosses(variable: &OsStr) -> bool {
    match variable.to_str() {
        None | Some("WARREN_URL" | "WARREN_API_KEY") => false,
        Some("SSL_CERT_FILE" | "SSL_CERT_DIR") => true,
        Some(name) => name.starts_with("WARREN_") || name.to_ascii_lowercase().ends_with("_proxy"),
    }
}

/// Offers `local-grant` the user's earlier key, so that each start does not add another.
pub(crate) const KEPT_KEY: &str = "WARREN_KEPT_KEY";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_servers_settings_reach_root() {
        let names = [
            "WARREN_VMM",
            "WARREN_API_KEY",
            "https_proxy",
            "NO_PROXY",
            "LD_PRELOAD",
            "PATH",
            "SSL_CERT_FILE",
        ];
        let crossing: Vec<_> = names.into_iter().filter(|name| crosses(name.as_ref())).collect();
        assert_eq!(crossing, ["WARREN_VMM", "https_proxy", "NO_PROXY", "SSL_CERT_FILE"]);
    }
}
