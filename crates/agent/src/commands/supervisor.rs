//! The thread that supervises one command: it collects the output, enforces the timeout, and
//! reports the exit.
//!
//! A command is complete once its main process has exited and its output has been passed on.
//! Processes that it left behind live on. Their later output is read and discarded, so that they neither
//! block nor die of `SIGPIPE`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::process::WaitStatus;
use warren_files::connection::{BATCH_BYTES, PEER_CHECK_INTERVAL};
use warren_files::failure::Context;
use warren_protocol::{Exit, KEPT_OUTPUT_BYTES, Outcome, Stream, bytes_to_redact, redacted_end};

use super::command::Command;
use super::leftovers::Leftovers;
use super::table::Commands;
use crate::cgroup::Cgroup;
use crate::{kernel, tolerate};

/// How far a lossless command may run ahead of its reader. The rest of its kept output is history,
/// from which a reader can resume after losing its connection.
const MAX_OWED_BYTES: usize = KEPT_OUTPUT_BYTES / 4;
/// More than a terminal buffers. Unlike a pipe, a terminal cannot report how much it holds.
const TERMINAL_BYTES: usize = 128 << 10;
/// How long an exit is held back so that killed descendants are gone when it is reported.
const KILL_WAIT: Duration = Duration::from_secs(1);
/// Keeps a nearly expired timeout from spinning while the workload, and its clock, are frozen.
const SHORTEST_WAIT: Duration = Duration::from_millis(10);
const LEFTOVERS_INTERVAL: Duration = Duration::from_millis(5);

pub(super) struct Supervisor {
    pub commands: Arc<Commands>,
    pub command: Arc<Command>,
    pub cgroup: Arc<Cgroup>,
    pub pidfd: OwnedFd,
    pub input_inode: u64,
    /// The output streams that have not reached EOF.
    pub outputs: Vec<(Stream, File)>,
    /// When the command times out, on the workload's clock.
    pub deadline: Option<Duration>,
    pub timed_out: bool,
    pub is_rehearsal: bool,
    pub step: Option<Step>,
}

/// What is needed to report a command's [`Outcome`].
pub(super) struct Step {
    pub env: BTreeMap<String, String>,
    /// The count when it started.
    pub file_changes: u64,
}

impl Supervisor {
    pub(super) fn run(mut self) {
        let mut buffer = vec![0; BATCH_BYTES];
        let status = self.collect(&mut buffer);
        self.collect_from_leftovers(&mut buffer);
        self.drain(&mut buffer);
        self.report(status);
        if !self.is_rehearsal {
            self.commands.machine.flush_soon();
        }

        let Self { command, cgroup, mut outputs, .. } = self;
        // A blocked writer soon notices the exit and unlocks. An idle `Stdin` request may not, and
        // must not stop us reading the pipes: stdin then closes when the command is evicted.
        if let Some(mut input) = command.input.try_lock_for(2 * PEER_CHECK_INTERVAL) {
            input.close();
        }
        drop(command);
        while !outputs.is_empty() {
            wait_for_output(&outputs, None, None);
            outputs.retain(|(_, file)| read(file, &mut buffer).is_some());
        }
        drop(buffer);
        let _ = cgroup.wait_until_empty(None);
    }

    /// Buffers output until the main process has been reaped.
    fn collect(&mut self, buffer: &mut [u8]) -> WaitStatus {
        let mut exited = false;
        loop {
            let limit = if exited { None } else { self.enforce_timeout() };
            let window = self.window();
            let mut state = self.command.state.lock();
            if let Some(status) = state.status {
                return status;
            }
            if exited || state.unsent_bytes() >= window {
                self.command.unblocked.wait_for(&mut state, limit.unwrap_or(Duration::MAX));
                continue;
            }
            drop(state);

            exited = wait_for_output(&self.outputs, Some(&self.pidfd), limit);
            self.keep_next(buffer);
        }
    }

    /// Buffers the output of the processes that outlive the command. Skipped on a terminal, which
    /// hangs up when its session leader exits, as under `ssh`.
    fn collect_from_leftovers(&mut self, buffer: &mut [u8]) {
        let (cgroup, workload) = (self.cgroup.clone(), self.commands.workload.clone());
        self.keep_next(buffer);
        if self.outputs.is_empty() || self.command.has_terminal() {
            return;
        }
        let leftovers = Leftovers::new(&cgroup, self.input_inode, workload.clock(), self.deadline);
        while !self.outputs.is_empty() && leftovers.may_have_output(workload.clock()) {
            let window = self.window();
            let mut state = self.command.state.lock();
            if state.unsent_bytes() >= window {
                self.command.unblocked.wait_for(&mut state, PEER_CHECK_INTERVAL);
                continue;
            }
            drop(state);
            wait_for_output(&self.outputs, None, Some(LEFTOVERS_INTERVAL));
            self.keep_next(buffer);
        }
    }

    fn window(&self) -> u64 {
        MAX_OWED_BYTES.min(self.commands.fair_share() / 2) as u64
    }

    /// Reads each stream once into the output buffer, and drops the streams that are at EOF.
    fn keep_next(&mut self, buffer: &mut [u8]) {
        let mut outputs = std::mem::take(&mut self.outputs);
        outputs.retain(|(stream, file)| {
            read(file, buffer).inspect(|bytes| self.keep(*stream, bytes)).is_some()
        });
        self.outputs = outputs;
    }

    /// Kills the command if it has timed out. Otherwise returns the time until the next check.
    fn enforce_timeout(&mut self) -> Option<Duration> {
        let left = self.deadline?.saturating_sub(self.commands.workload.clock());
        if !left.is_zero() {
            return Some(left.max(SHORTEST_WAIT));
        }
        self.deadline = None;
        let mut state = self.command.state.lock();
        if state.status.is_none() {
            (self.timed_out, state.killed) = (true, true);
            tolerate(self.cgroup.kill().context("ending a command that timed out"));
        }
        None
    }

    /// Buffers only what is in the pipes now, even if a background process keeps writing.
    fn drain(&self, buffer: &mut [u8]) {
        for (stream, file) in &self.outputs {
            let mut left = if self.command.has_terminal() {
                TERMINAL_BYTES
            } else {
                rustix::io::ioctl_fionread(file).unwrap_or(0) as usize
            };
            while left > 0
                && let Some(bytes @ [_, ..]) = read(file, buffer)
            {
                left = left.saturating_sub(bytes.len());
                self.keep(*stream, bytes);
            }
        }
    }

    fn keep(&self, stream: Stream, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        let mut state = self.command.state.lock();
        state.output.push(stream, bytes);
        state.trim(usize::MAX);
        drop(state);
        self.command.progressed.notify_all();
        self.commands.shed_output();
    }

    fn report(&self, status: WaitStatus) {
        if self.command.state.lock().killed {
            let _ = self.cgroup.wait_until_empty(Some(Instant::now() + KILL_WAIT));
        }
        let signal = status.terminating_signal();
        let exit = Exit {
            code: signal.map(|signal| 128 + signal).or(status.exit_status()).unwrap_or_default(),
            signal,
            timed_out: self.timed_out,
            out_of_memory: self.cgroup.get("memory.events", "oom_kill").is_ok_and(|n| n > 0),
        };
        let outcome = self.step.as_ref().map(|step| self.outcome(step, exit));
        // Free the slot first, so that a client that sees the exit can start another command.
        self.commands.retire(&self.command);
        let mut state = self.command.state.lock();
        (state.exit, state.outcome) = (Some(exit), outcome);
        state.terminal = None;
        drop(state);
        self.command.ended.notify_all();
        self.command.progressed.notify_all();
    }

    fn outcome(&self, Step { env, file_changes }: &Step, exit: Exit) -> Outcome {
        let bytes = if self.command.has_terminal() { 0 } else { bytes_to_redact(env) };
        let tail = self.command.state.lock().output.tail(bytes);
        Outcome {
            exit,
            output: redacted_end(&tail, env),
            left_processes: !self.cgroup.is_empty(),
            changed: self.commands.machine.file_changes(false) != *file_changes,
            ..Outcome::default()
        }
    }
}

/// Returns whether the process behind `pidfd` has exited.
fn wait_for_output(
    outputs: &[(Stream, File)],
    pidfd: Option<&OwnedFd>,
    limit: Option<Duration>,
) -> bool {
    let process = pidfd.map(|pidfd| PollFd::new(pidfd, PollFlags::IN));
    let pipes = outputs.iter().map(|(_, file)| PollFd::new(file, PollFlags::IN));
    let mut waits: Vec<_> = process.into_iter().chain(pipes).collect();
    kernel::poll(&mut waits, limit).is_ok() && pidfd.is_some() && !waits[0].revents().is_empty()
}

/// A non-blocking read: empty if nothing is ready, and `None` at EOF.
fn read<'a>(mut file: &File, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    match file.read(buffer) {
        Ok(length @ 1..) => Some(&buffer[..length]),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Some(&[]),
        // A terminal reports EOF as an error.
        _ => None,
    }
}
