//! Commands, as the agent sees them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Output kept for each command, newest last, also after it exits.
pub const KEPT_OUTPUT_BYTES: usize = 4 << 20;
/// Output kept for all of a sandbox's commands together. Ended commands lose theirs first.
pub const KEPT_OUTPUT_TOTAL_BYTES: usize = 32 << 20;
pub const MAX_RUNNING_COMMANDS: usize = 256;
/// Ended commands that stay listed; the oldest is forgotten first.
pub const MAX_ENDED_COMMANDS: usize = 1000;

/// A program that cannot be found or run is no failure of the request: as in a shell, the command
/// says why on its stderr and exits with 127 or 126.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CommandSpec {
    /// Chosen by the host.
    pub id: String,
    pub argv: Vec<String>,
    /// Laid over `PATH`, `HOME`, `USER`, `LOGNAME`, `SHELL`, `LANG` and, on a terminal, `TERM`.
    pub env: BTreeMap<String, String>,
    /// A name or a number, with an optional `:group`.
    pub user: String,
    /// Resolved like a [`UserPath`](crate::Place); the user's home if absent.
    pub cwd: Option<String>,
    pub stdin: Option<String>,
    /// Keeps stdin open after `stdin` is written. A terminal's input always stays open.
    pub open_stdin: bool,
    pub terminal: Option<TerminalSize>,
    pub timeout_ms: Option<u64>,
    /// Slows the command rather than drop output that no reader has been sent.
    pub lossless: bool,
    /// A template's start command. It is not counted as running, so that the sandbox can be idle.
    #[serde(default)]
    pub service: bool,
    /// The command is a step, so its [`Outcome`] is kept. With `follow`, that precedes its exit.
    #[serde(default)]
    pub step: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CommandInfo {
    pub id: String,
    /// Zero for a program that could not be run.
    pub pid: u32,
    /// Cut off after 4 KiB.
    pub argv: Vec<String>,
    pub user: String,
    pub terminal: bool,
    pub started_unix_ms: i64,
    pub exit: Option<Exit>,
    /// The offset of the end of its output so far.
    #[serde(default)]
    pub output_end: Option<u64>,
}

/// What a command did, for the sandbox's history.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub exit: Exit,
    /// The end of both streams, without variables' values. Empty for a terminal, which echoes input.
    pub output: String,
    /// Files changed while it ran.
    pub changed: bool,
    pub left_processes: bool,
    /// As of this reply.
    pub activity: Activity,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    /// Rises when files change.
    pub file_changes: u64,
    /// Files have changed since the last `Freeze` or `Wake`.
    pub unsaved: bool,
    /// Without any, only a request can change a file.
    pub has_processes: bool,
    /// The ids of the commands that are running.
    pub running: Vec<String>,
}

/// A terminal's output is all `Stdout`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// As a shell gives it: 128 plus the signal's number after a signal.
    pub code: i32,
    pub signal: Option<i32>,
    pub timed_out: bool,
    /// The kernel killed one of the command's processes for want of memory.
    pub out_of_memory: bool,
}
