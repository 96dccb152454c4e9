//! One command: its state, its readers, and the requests that act on it.

use std::fs::File;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use parking_lot::{Condvar, Mutex};
use rustix::io::Errno;
use rustix::process::{Pid, WaitStatus};
use warren_files::connection::{Batch, Connection, PEER_CHECK_INTERVAL};
use warren_files::failure::{Context, Result, failure};
use warren_protocol::{
    CommandInfo, CommandSpec, Exit, Failure, FailureKind, Outcome, Reply, TerminalSize,
};

use super::input::Input;
use super::output::Output;
use super::streams;
use crate::cgroup::Cgroup;
use crate::kernel;

const MAX_LISTED_ARGV_BYTES: usize = 4 << 10;
/// The send buffer's size, which the kernel doubles. Buffered bytes count as sent but are lost with
/// the socket, so it must be small next to the history from which a reader resumes.
const READER_SOCKET_BYTES: usize = 128 << 10;
/// Seldom, so that a long job does not keep an idle guest's CPU awake.
const OUTCOME_CHECK_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) struct Command {
    /// The immutable fields. The mutable ones are in `state`.
    info: CommandInfo,
    pub(super) is_service: bool,
    /// Lives for as long as any of the command's processes.
    cgroup: Weak<Cgroup>,
    pub(super) input: Mutex<Input>,
    pub(super) state: Mutex<State>,
    /// Wakes readers when there is more output, or an exit.
    pub(super) progressed: Condvar,
    pub(super) ended: Condvar,
    /// Wakes the supervisor when output was sent, or the process was reaped.
    pub(super) unblocked: Condvar,
}

pub(super) struct State {
    pub pid: Option<Pid>,
    pub terminal: Option<File>,
    pub output: Output,
    /// How the main process ended. `exit` is set later, once all output has been collected.
    pub status: Option<WaitStatus>,
    pub exit: Option<Exit>,
    /// Set along with `exit`, if the command is a step.
    pub outcome: Option<Outcome>,
    /// All its processes have been sent `SIGKILL`.
    pub killed: bool,
    lossless: bool,
    /// The furthest offset that any reader has been sent.
    sent: u64,
    /// The offset sent to the connection that started the command, while that follows the output.
    followed: Option<u64>,
    readers: usize,
}

impl State {
    /// The offset from which output may not be dropped.
    fn owed_from(&self) -> Option<u64> {
        let awaited = self.lossless && (self.exit.is_none() || self.readers > 0);
        self.followed.or(awaited.then_some(self.sent))
    }

    pub(super) fn unsent_bytes(&self) -> u64 {
        self.owed_from().map_or(0, |offset| self.output.end().saturating_sub(offset))
    }

    pub(super) fn trim(&mut self, memory: usize) {
        self.output.trim(memory, self.owed_from().unwrap_or(u64::MAX));
    }
}

/// A connection that is being sent a command's output.
pub(super) struct Reader<'a> {
    command: &'a Command,
    follows: bool,
}

impl Command {
    pub(super) fn new(
        spec: &CommandSpec,
        cgroup: &Arc<Cgroup>,
        input: File,
        terminal: Option<File>,
        output: Output,
        follow: bool,
    ) -> Arc<Self> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Arc::new(Self {
            info: CommandInfo {
                id: spec.id.clone(),
                pid: 0,
                argv: cut_off(&spec.argv),
                user: spec.user.clone(),
                terminal: terminal.is_some(),
                started_unix_ms: now.as_millis() as i64,
                exit: None,
                output_end: None,
            },
            is_service: spec.service,
            cgroup: Arc::downgrade(cgroup),
            input: Mutex::new(Input::new(input)),
            state: Mutex::new(State {
                pid: None,
                terminal,
                output,
                status: None,
                exit: None,
                outcome: None,
                killed: false,
                lossless: spec.lossless,
                sent: 0,
                followed: follow.then_some(0),
                readers: 0,
            }),
            progressed: Condvar::new(),
            ended: Condvar::new(),
            unblocked: Condvar::new(),
        })
    }

    pub(super) fn id(&self) -> &str {
        &self.info.id
    }

    pub(super) fn has_terminal(&self) -> bool {
        self.info.terminal
    }

    pub(crate) fn info(&self) -> CommandInfo {
        let state = self.state.lock();
        let (pid, output_end) = (Pid::as_raw(state.pid) as u32, Some(state.output.end()));
        CommandInfo { pid, exit: state.exit, output_end, ..self.info.clone() }
    }

    pub(super) fn is_unattended_terminal(&self) -> bool {
        self.has_terminal() && !self.is_service && self.state.lock().readers == 0
    }

    pub(super) fn outcome(&self) -> Option<Outcome> {
        self.state.lock().outcome.clone()
    }

    pub(super) fn wait_for_outcome(&self, host: &Connection) -> Result<Outcome> {
        let mut state = self.state.lock();
        while state.exit.is_none() {
            if self.ended.wait_for(&mut state, OUTCOME_CHECK_INTERVAL).timed_out() {
                host.check_peer()?;
            }
        }
        state.outcome.clone().ok_or_else(|| self.conflict("is not a step"))
    }

    pub(super) fn reaped(&self, status: WaitStatus) {
        self.state.lock().status = Some(status);
        self.unblocked.notify_all();
    }

    pub(crate) fn attach(&self, host: &Connection, offset: u64) -> Result<()> {
        self.reader(false).send(host, offset, || None)
    }

    pub(super) fn reader(&self, follows: bool) -> Reader<'_> {
        self.state.lock().readers += 1;
        Reader { command: self, follows }
    }

    /// `SIGKILL` also reaches what an ended command left in the background.
    pub(crate) fn signal(&self, signal: i32) -> Result<()> {
        if !(1..=libc::SIGRTMAX()).contains(&signal) {
            return Err(failure(FailureKind::Invalid, format!("there is no signal {signal}")));
        }
        let mut state = self.state.lock();
        if signal == libc::SIGKILL
            && let Some(cgroup) = self.cgroup.upgrade()
            && (state.exit.is_none()
                || cgroup.get("cgroup.events", "populated").is_ok_and(|n| n > 0))
        {
            state.killed = true;
            return cgroup.kill().context(self.id());
        }
        let (Some(pid), None) = (state.pid, state.status) else {
            return Err(self.conflict("has ended"));
        };
        match kernel::signal_group(pid, signal) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) => {
                Err(self.conflict("has ended"))
            }
            other => other.context(self.id()),
        }
    }

    pub(crate) fn resize(&self, size: TerminalSize) -> Result<()> {
        match &self.state.lock().terminal {
            Some(terminal) => streams::resize(terminal, size).context(self.id()),
            None if self.has_terminal() => Err(self.conflict("has ended")),
            None => Err(self.conflict("has no terminal")),
        }
    }

    pub(super) fn conflict(&self, why: &str) -> Failure {
        failure(FailureKind::CommandConflict, format_args!("command {} {why}", self.id()))
    }
}

impl Reader<'_> {
    /// Sends the command, all its output after `offset`, any `outcome`, and its exit.
    pub(super) fn send(
        &self,
        host: &Connection,
        mut offset: u64,
        outcome: impl FnOnce() -> Option<Reply>,
    ) -> Result<()> {
        let command = self.command;
        let _ =
            rustix::net::sockopt::set_socket_send_buffer_size(&host.socket, READER_SOCKET_BYTES);
        let mut batch = host.batch();
        batch.message(&Reply::Command(command.info()))?;
        // After a rollback a reader's offset may be past the end. It resumes from the end.
        offset = offset.min(command.state.lock().output.end());
        let mut pace = OutputCoalescer::new();
        loop {
            let state = command.state.lock();
            offset = gather(&state.output, offset, &mut batch)?;
            let exit = state.exit.filter(|_| offset == state.output.end());
            drop(state);
            if let Some(exit) = exit {
                outcome().map_or(Ok(()), |outcome| batch.message(&outcome))?;
                return batch.finish(&Reply::Exit(exit));
            }
            let caught_up = !batch.is_full();
            batch.send()?;
            if caught_up {
                pace.after_small_send();
            }

            let mut state = command.state.lock();
            state.sent = state.sent.max(offset);
            if self.follows {
                state.followed = Some(offset);
            }
            command.unblocked.notify_all();
            while offset == state.output.end() && state.exit.is_none() {
                if command.progressed.wait_for(&mut state, PEER_CHECK_INTERVAL).timed_out() {
                    host.check_peer()?;
                }
            }
        }
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        let mut state = self.command.state.lock();
        state.readers -= 1;
        if self.follows {
            state.followed = None;
        }
        self.command.unblocked.notify_all();
    }
}

/// Coalesces the output of a command that makes many small writes, since a packet for each costs
/// more than the command itself. Occasional output, such as the echo of a key, is never delayed.
struct OutputCoalescer {
    since: Instant,
    sends: u32,
}

impl OutputCoalescer {
    const PERIOD: Duration = Duration::from_secs(1);
    const PROMPT_SENDS: u32 = 50;
    const PAUSE: Duration = Duration::from_millis(10);

    fn new() -> Self {
        Self { since: Instant::now(), sends: 0 }
    }

    fn after_small_send(&mut self) {
        if self.since.elapsed() > Self::PERIOD {
            *self = Self::new();
        }
        self.sends += 1;
        if self.sends > Self::PROMPT_SENDS {
            thread::sleep(Self::PAUSE);
        }
    }
}

/// Fills `batch` with what comes after `offset`, and returns the offset reached.
fn gather(output: &Output, mut offset: u64, batch: &mut Batch<'_>) -> Result<u64> {
    if offset < output.start() {
        batch.message(&Reply::Gap { bytes: output.start() - offset, end: output.start() })?;
        offset = output.start();
    }
    while !batch.is_full()
        && let Some((stream, bytes)) = output.at(offset)
    {
        offset += bytes.len() as u64;
        batch.message(&Reply::Output { stream, end: offset })?;
        batch.data(bytes);
    }
    Ok(offset)
}

fn cut_off(argv: &[String]) -> Vec<String> {
    let mut room = MAX_LISTED_ARGV_BYTES;
    let fit = |argument: &String| {
        let kept = (room > 0).then(|| argument[..argument.floor_char_boundary(room)].to_owned());
        room = room.saturating_sub(argument.len().max(1));
        kept
    };
    argv.iter().map_while(fit).collect()
}
