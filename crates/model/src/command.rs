//! Commands, and the events of their output streams.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Result;
use crate::limits::{self, check_text, invalid};

/// Runs `$1` in bash, which people and models expect, or else in sh. The web console has a copy.
const IN_A_SHELL: &str =
    r#"command -v bash >/dev/null && exec bash -c -- "$1"; exec sh -c -- "$1""#;

/// The arguments that run a script in a sandbox's best shell.
pub fn in_a_shell(script: &str) -> Vec<String> {
    ["sh", "-c", IN_A_SHELL, "sh", script].map(String::from).into()
}

/// A command as a person would type it. For a shell that is given a script, that is the script.
pub fn command_line(cmd: &[String]) -> String {
    let quoted = || shlex::try_join(cmd.iter().map(String::as_str)).unwrap_or_default();
    shell_script(cmd).map_or_else(quoted, Into::into)
}

pub fn shell_script(cmd: &[String]) -> Option<&str> {
    match Vec::from_iter(cmd.iter().map(String::as_str))[..] {
        ["sh", "-c", IN_A_SHELL, "sh", script]
        | ["sh" | "bash" | "/bin/sh" | "/bin/bash", "-c" | "-lc", script]
        | ["sh" | "bash" | "/bin/sh" | "/bin/bash", "-l", "-c", script] => Some(script),
        _ => None,
    }
}

/// A command to run to its end.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    /// The program and its arguments. No shell reads them.
    #[schema(min_items = 1)]
    pub cmd: Vec<String>,
    /// By default the template's `WORKDIR`, or else the user's home.
    pub cwd: Option<String>,
    pub env: Option<BTreeMap<String, String>>,
    /// The template's user by default.
    pub user: Option<String>,
    pub stdin: Option<String>,
    /// Kills the command and all its descendants after this much running time. None by default.
    #[schema(exclusive_minimum = 0, maximum = 315360000)]
    pub timeout_s: Option<f64>,
}

/// A command to start. Its first six fields are those of an exec.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct StartCommand {
    #[schema(min_items = 1)]
    pub cmd: Vec<String>,
    pub cwd: Option<String>,
    pub env: Option<BTreeMap<String, String>>,
    pub user: Option<String>,
    pub stdin: Option<String>,
    #[schema(exclusive_minimum = 0, maximum = 315360000)]
    pub timeout_s: Option<f64>,
    /// Runs it on a terminal of this size.
    pub pty: Option<Pty>,
    /// Keeps its input open for later writes.
    pub open_stdin: Option<bool>,
    /// Slows the command when nobody keeps up with its output, rather than leave a gap.
    pub lossless: Option<bool>,
}

impl From<Exec> for StartCommand {
    fn from(Exec { cmd, cwd, env, user, stdin, timeout_s }: Exec) -> Self {
        Self { cmd, cwd, env, user, stdin, timeout_s, ..Self::default() }
    }
}

impl StartCommand {
    pub fn check(&self) -> Result<()> {
        if self.cmd.first().is_none_or(String::is_empty) {
            return invalid(r#"`cmd` names no program; give one like ["ls", "-l"]"#);
        }
        for (index, argument) in self.cmd.iter().enumerate() {
            check_text(&format!("cmd[{index}]"), argument, limits::ARGUMENT_BYTES)?;
        }
        // Linux counts each argument's pointer and final NUL too.
        let bytes = self.cmd.iter().map(|argument| argument.len() + 9).sum();
        limits::check_total("cmd", bytes, limits::COMMAND_LINE_BYTES, "bytes")?;
        self.cwd.as_deref().map_or(Ok(()), |cwd| limits::check_path("cwd", cwd))?;
        self.env.as_ref().map_or(Ok(()), limits::check_env)?;
        self.user.as_deref().map_or(Ok(()), |user| check_text("user", user, limits::USER_BYTES))?;
        let longest = f64::from(*limits::SECONDS.end());
        if self.timeout_s.is_some_and(|seconds| !(seconds > 0.0 && seconds <= longest)) {
            return invalid(format!("`timeout_s` must be above 0 and at most {longest}"));
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Pty {
    #[schema(maximum = 65535)]
    pub cols: u16,
    #[schema(maximum = 65535)]
    pub rows: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ExecResult {
    pub id: String,
    /// As a shell gives it: 127 for a missing program, 128 plus the number of a fatal signal.
    pub exit_code: i32,
    /// Bytes that are not UTF-8 become U+FFFD. A command's stream carries them unchanged.
    pub stdout: String,
    pub stderr: String,
    pub timed_out: bool,
    pub out_of_memory: bool,
    /// A stream was longer than the limit, and only its start is here.
    pub truncated: bool,
    /// In the first reply after a crash: what the sandbox has lost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub notice: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Command {
    pub id: String,
    pub pid: u32,
    /// Cut off after 4 KiB.
    pub cmd: Vec<String>,
    pub user: String,
    pub pty: bool,
    pub started_at: Timestamp,
    /// Null while it runs.
    pub exit: Option<Exit>,
    /// The bytes that it has written so far, to both streams.
    #[serde(default)]
    pub output_bytes: Option<u64>,
}

/// A part of a command's output.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct CommandOutput {
    /// Bytes that are not UTF-8 become U+FFFD. A command's stream carries them unchanged.
    pub stdout: String,
    pub stderr: String,
    /// The bytes after `offset` that are no longer kept.
    pub missed_bytes: u64,
    /// Pass it as `offset` for what follows.
    pub next_offset: u64,
    /// Set once the command has ended, and all its output has been given.
    pub exit: Option<Exit>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct StartedCommand {
    pub id: String,
    pub pid: u32,
    pub attach: Attach,
    /// In the first reply after a crash: what the sandbox has lost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub notice: Option<String>,
}

/// Opens one command's output, and nothing else.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Attach {
    /// A server-sent event stream. For a terminal it is also a WebSocket.
    pub url: String,
    /// Send it as a bearer token or, from a browser, as `?token=`.
    pub token: String,
    /// A stream that is open by then stays open.
    pub expires_at: Timestamp,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SendStdin {
    /// Base64.
    pub data: Option<String>,
    /// Ends the input after `data`.
    pub close: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SendSignal {
    pub signal: Signal,
}

/// A signal's number, or a name like `SIGINT` or `INT`. It goes to the command's process group;
/// `SIGKILL` ends all its descendants.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "a signal's name or number")]
pub enum Signal {
    Number(i32),
    Name(String),
}

impl Signal {
    pub fn number(&self) -> Result<i32> {
        const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM \
            STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
        let number = match self {
            Self::Number(number) => Some(*number).filter(|number| (1..=64).contains(number)),
            Self::Name(name) => {
                let name = name.to_ascii_uppercase();
                let name = name.strip_prefix("SIG").unwrap_or(&name);
                NAMES
                    .split(' ')
                    .zip(1..)
                    .find_map(|(known, number)| (known == name).then_some(number))
            }
        };
        number.map_or_else(|| invalid("`signal` must be 1 to 64, or a name like SIGTERM"), Ok)
    }
}

/// The data of the `stdout` and `stderr` events.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Output {
    /// Base64.
    pub data: String,
}

/// The data of the `gap` event: output that is no longer kept.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Gap {
    pub bytes: u64,
}

/// The data of the `exit` event, which follows all output.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Exit {
    pub exit_code: i32,
    pub signal: Option<i32>,
    pub timed_out: bool,
    pub out_of_memory: bool,
}

/// An exit code in a few words. A shell gives 128 plus the number of a fatal signal.
pub fn describe_exit(exit_code: i32, timed_out: bool) -> String {
    match exit_code {
        _ if timed_out => "timed out".into(),
        129 => "hung up".into(),
        130 => "interrupted".into(),
        137 => "killed".into(),
        143 => "terminated".into(),
        code => format!("exit {code}"),
    }
}

/// The data of the `interrupted` event, which ends a stream early.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Interrupted {
    pub reason: Interruption,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Interruption {
    Paused,
    RolledBack,
    Deleted,
    Lost,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_line_is_quoted_but_a_shells_script_is_not() {
        let line =
            |words: &[&str]| command_line(&Vec::from_iter(words.iter().map(|&it| it.into())));
        assert_eq!(line(&["grep", "a b", "file"]), "grep 'a b' file");
        assert_eq!(line(&["/bin/bash", "-l", "-c", "echo 'a' >b"]), "echo 'a' >b");
        assert_eq!(command_line(&in_a_shell("ls | wc")), "ls | wc");
    }

    #[test]
    fn signal_names_have_the_numbers_of_linux() {
        let number = |name: &str| Signal::Name(name.into()).number().ok();
        assert_eq!(
            ["int", "SIGKILL", "SIGCONT", "WINCH", "SIG"].map(number),
            [Some(2), Some(9), Some(18), Some(28), None]
        );
    }
}
