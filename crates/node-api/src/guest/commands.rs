//! Starting commands, controlling them and reading their output.

use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use warren_model::{
    Command, CommandOutput, Error, Exec, ExecResult, Exit, IdKind, Interruption, Pty, Result,
    StartCommand, StepKind, limits,
};
use warren_protocol::frame::Kind;
use warren_protocol::{
    self as protocol, CommandInfo, CommandSpec, Reply, Request, Stream, TerminalSize,
};

use super::agent::{Agent, Exchange, TIMEOUT, unexpected_reply};
use super::recording::{Recording, summary_of};
use super::{Guest, exit};
use crate::{ConnectionPurpose, StepEnd};

/// A list longer than this, or with more text in it, cannot have come from an honest agent.
const MAX_LISTED: usize = protocol::MAX_RUNNING_COMMANDS + protocol::MAX_ENDED_COMMANDS;
const MAX_LISTED_BYTES: usize = 64 << 20;
const REHEARSAL_LIMIT_MS: u64 = 10_000;
/// How long output that is already there may take to arrive, from an agent that gives no total.
const OUTPUT_TIME: Duration = Duration::from_secs(2);

/// `end` is the offset to attach at, in order to get what follows the event.
#[derive(Clone, Debug)]
pub enum Event {
    Stdout { data: Bytes, end: u64 },
    Stderr { data: Bytes, end: u64 },
    Gap { bytes: u64, end: u64 },
    Exit(Exit),
    Interrupted(Interruption),
}

/// One reader's view of a command's output.
pub struct Events {
    pub command: Command,
    exchange: Option<Exchange>,
    recording: Recording,
    guest: Guest,
}

impl Events {
    /// The last event is always `Exit` or `Interrupted`. Not safe to cancel and call again.
    pub async fn next(&mut self) -> Option<Event> {
        let mut exchange = self.exchange.take()?;
        let event =
            next_of_step(&mut exchange, &mut self.recording).await.unwrap_or_else(|error| {
                tracing::debug!(%error, "a command's stream broke");
                Event::Interrupted(
                    self.guest.endpoint.agent.interruption().unwrap_or(Interruption::Lost),
                )
            });
        if !matches!(event, Event::Exit(_) | Event::Interrupted(_)) {
            self.exchange = Some(exchange);
        }
        Some(event)
    }
}

impl Guest {
    pub async fn exec(&self, exec: Exec) -> Result<ExecResult> {
        let (Command { id, .. }, mut exchange, mut recording) =
            self.start_step(exec.into(), ConnectionPurpose::Command, true).await?;
        exchange.time_limit = None;

        let (mut stdout, mut stderr, mut truncated) = (Vec::new(), Vec::new(), false);
        let exit = loop {
            let event = next_of_step(&mut exchange, &mut recording).await.map_err(|error| {
                Error { detail: format!("{error}; the command's id is {id}"), ..error }
            })?;
            let (kept, data) = match event {
                Event::Stdout { data, .. } => (&mut stdout, data),
                Event::Stderr { data, .. } => (&mut stderr, data),
                Event::Exit(exit) => break exit,
                Event::Gap { .. } | Event::Interrupted(_) => {
                    truncated = true;
                    continue;
                }
            };
            let room = limits::EXEC_OUTPUT_BYTES - kept.len();
            truncated |= data.len() > room;
            kept.extend_from_slice(&data[..data.len().min(room)]);
        };
        Ok(ExecResult {
            id,
            exit_code: exit.exit_code,
            stdout: String::from_utf8_lossy(&stdout).into_owned(),
            stderr: String::from_utf8_lossy(&stderr).into_owned(),
            timed_out: exit.timed_out,
            out_of_memory: exit.out_of_memory,
            truncated,
            notice: self.notice(),
        })
    }

    pub async fn start(&self, command: StartCommand) -> Result<Command> {
        let (command, _, mut recording) =
            self.start_step(command, ConnectionPurpose::Command, false).await?;
        recording.end(StepEnd::Unseen).await;
        Ok(command)
    }

    /// Starts a command under backpressure: it loses no output for as long as the events are held.
    pub async fn start_and_follow(&self, command: StartCommand) -> Result<Events> {
        let (command, exchange, recording) =
            self.start_step(command, ConnectionPurpose::Change, true).await?;
        Ok(Events { recording, ..self.events(command, exchange) })
    }

    async fn start_step(
        &self,
        command: StartCommand,
        purpose: ConnectionPurpose,
        follow: bool,
    ) -> Result<(Command, Exchange, Recording)> {
        let spec = self.spec(command)?;
        let (id, env) = (spec.id.clone(), spec.env.clone());
        let summary = summary_of(&spec.argv, &env);
        let mut recording =
            self.record(StepKind::Command, &summary, &env, Some(id.clone())).await?;
        let spec = CommandSpec { step: recording.is_open(), ..spec };
        let starting = async {
            let mut exchange = self.ask_on(purpose, &Request::Start { spec, follow }).await?;
            Ok((described(&mut exchange).await?, exchange))
        };
        let (command, exchange) = recording.unless_refused(starting.await, &env).await?;
        Ok((Command { id, ..command }, exchange, recording))
    }

    /// Starts a command that does not keep the sandbox from being idle, and attaches to it.
    pub async fn start_service(&self, command: StartCommand) -> Result<Events> {
        let spec = CommandSpec { service: true, ..self.spec(command)? };
        let id = spec.id.clone();
        let start = Request::Start { spec, follow: false };
        described(&mut self.ask_on(ConnectionPurpose::Service, &start).await?).await?;
        self.attach(&id, 0).await
    }

    /// Runs a command that leaves no process behind, and no trace among the sandbox's commands.
    pub async fn run_alone(
        &self,
        command: StartCommand,
        output: &mut (dyn for<'a> FnMut(&'a [u8]) + Send),
    ) -> Result<Exit> {
        let mut exchange = self.change(&Request::Rehearse(self.spec(command)?)).await?;
        described(&mut exchange).await?;
        exchange.time_limit = None;
        loop {
            match next_event(&mut exchange).await? {
                Event::Stdout { data, .. } | Event::Stderr { data, .. } => output(&data),
                Event::Gap { .. } | Event::Interrupted(_) => {}
                Event::Exit(exit) => {
                    // The agent hangs up once it has killed what was left.
                    exchange.time_limit = Some(TIMEOUT);
                    let _ = exchange.frame().await;
                    return Ok(exit);
                }
            }
        }
    }

    /// The output after `offset`; 0 is its beginning.
    pub async fn attach(&self, id: &str, offset: u64) -> Result<Events> {
        let mut exchange = self.ask(&Request::Attach { id: id.into(), offset }).await?;
        Ok(self.events(described(&mut exchange).await?, exchange))
    }

    fn events(&self, command: Command, mut exchange: Exchange) -> Events {
        exchange.time_limit = None;
        Events {
            command,
            exchange: Some(exchange),
            recording: Recording::default(),
            guest: self.clone(),
        }
    }

    /// The output that is there after `offset`, and what more comes within `wait`.
    pub async fn output(&self, id: &str, offset: u64, wait: Duration) -> Result<CommandOutput> {
        let mut events = self.attach(id, offset).await?;
        let Command { output_bytes, exit: known_exit, .. } = events.command;
        let is_awaited = !wait.is_zero() || known_exit.is_some();
        let until = output_bytes.filter(|_| !is_awaited).unwrap_or(u64::MAX);
        let next_offset = offset.min(output_bytes.unwrap_or(offset));
        let mut output = CommandOutput { next_offset, ..CommandOutput::default() };
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let reading = async {
            while output.next_offset < until
                && stdout.len() + stderr.len() < limits::EXEC_OUTPUT_BYTES
                && let Some(event) = events.next().await
            {
                match &event {
                    Event::Stdout { data, .. } => stdout.extend_from_slice(data),
                    Event::Stderr { data, .. } => stderr.extend_from_slice(data),
                    Event::Gap { bytes, .. } => {
                        output.missed_bytes = output.missed_bytes.saturating_add(*bytes)
                    }
                    Event::Exit(exit) => output.exit = Some(*exit),
                    Event::Interrupted(_) => {}
                }
                if let Event::Stdout { end, .. }
                | Event::Stderr { end, .. }
                | Event::Gap { end, .. } = event
                {
                    output.next_offset = end;
                }
            }
        };
        let _ =
            tokio::time::timeout(if wait.is_zero() { OUTPUT_TIME } else { wait }, reading).await;
        let [stdout, stderr] = [stdout, stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
        Ok(CommandOutput { stdout, stderr, ..output })
    }

    pub async fn command(&self, id: &str) -> Result<Command> {
        described(&mut self.ask(&Request::Command { id: id.into() }).await?).await
    }

    /// The running command that has this process id.
    pub async fn process(&self, pid: u32) -> Result<Command> {
        described(&mut self.ask(&Request::Process { pid }).await?).await
    }

    /// The sandbox's commands, oldest first.
    pub async fn commands(&self) -> Result<Vec<Command>> {
        let mut exchange = self.ask(&Request::Commands).await?;
        let (mut commands, mut bytes) = (Vec::new(), 0);
        loop {
            match exchange.reply().await? {
                Reply::Command(info) if commands.len() < MAX_LISTED && bytes < MAX_LISTED_BYTES => {
                    let texts = info.argv.iter().chain([&info.id, &info.user]);
                    bytes += texts.map(|text| text.len() + size_of::<String>()).sum::<usize>();
                    commands.push(command(info));
                }
                Reply::Done => return Ok(commands),
                _ => return Err(unexpected_reply()),
            }
        }
    }

    /// Returns once the command has taken `data`.
    pub async fn write_stdin(&self, id: &str, data: &[u8]) -> Result<()> {
        self.stdin(Request::Stdin { id: id.into(), close: false }, data).await
    }

    /// Writes `last`, then ends the command's input.
    pub async fn close_stdin(&self, id: &str, last: &[u8]) -> Result<()> {
        self.stdin(Request::Stdin { id: id.into(), close: true }, last).await
    }

    async fn stdin(&self, request: Request, data: &[u8]) -> Result<()> {
        let mut exchange = self.change(&request).await?;
        exchange.ready().await?;
        exchange.time_limit = None;
        exchange.send_data(data).await?;
        exchange.send(Kind::Data, &[]).await?;
        exchange.done().await
    }

    pub async fn signal(&self, id: &str, signal: i32) -> Result<()> {
        self.change(&Request::Signal { id: id.into(), signal }).await?.done().await
    }

    pub async fn resize(&self, id: &str, size: Pty) -> Result<()> {
        self.ask(&Request::Resize { id: id.into(), size: terminal(size) }).await?.done().await
    }

    fn spec(&self, command: StartCommand) -> Result<CommandSpec> {
        command.check()?;
        let defaults = &self.endpoint.defaults;
        let mut env = defaults.env.clone();
        env.extend(command.env.unwrap_or_default());
        limits::check_env(&env)?;
        Ok(CommandSpec {
            id: IdKind::Command.generate(),
            argv: command.cmd,
            env,
            user: command.user.unwrap_or_else(|| defaults.user.clone()),
            cwd: command.cwd.map(|cwd| defaults.locate(cwd)).or_else(|| defaults.cwd.clone()),
            stdin: command.stdin,
            open_stdin: command.open_stdin.unwrap_or(false),
            terminal: command.pty.map(terminal),
            timeout_ms: command.timeout_s.map(|seconds| (seconds * 1000.0).ceil() as u64),
            lossless: command.lossless.unwrap_or(false),
            service: false,
            step: false,
        })
    }
}

impl Agent {
    /// Runs a program as root, outside the workload, only to fault its pages in.
    pub async fn rehearse(&self, argv: &[&str]) -> Result<()> {
        self.rehearse_by(Request::Rehearse, "0", argv).await
    }

    /// The same as nobody, and unable to change anything.
    pub async fn rehearse_confined(&self, argv: &[&str]) -> Result<()> {
        self.rehearse_by(Request::RehearseConfined, "65534", argv).await
    }

    async fn rehearse_by(
        &self,
        request: fn(CommandSpec) -> Request,
        user: &str,
        argv: &[&str],
    ) -> Result<()> {
        let spec = CommandSpec {
            id: IdKind::Command.generate(),
            argv: argv.iter().map(|&word| word.into()).collect(),
            user: user.into(),
            timeout_ms: Some(REHEARSAL_LIMIT_MS),
            step: true,
            ..CommandSpec::default()
        };
        let mut exchange = self.ask(&request(spec)).await?;
        described(&mut exchange).await?;
        while !matches!(next_event(&mut exchange).await?, Event::Exit(_)) {}
        Ok(())
    }
}

async fn described(exchange: &mut Exchange) -> Result<Command> {
    match exchange.reply().await? {
        Reply::Command(info) => Ok(command(info)),
        _ => Err(unexpected_reply()),
    }
}

async fn next_event(exchange: &mut Exchange) -> Result<Event> {
    next_of_step(exchange, &mut Recording::default()).await
}

/// Ends the step before it gives the exit, so that the client's next request finds it ended.
async fn next_of_step(exchange: &mut Exchange, recording: &mut Recording) -> Result<Event> {
    let mut reply = exchange.reply().await?;
    if let Reply::Outcome(outcome) = reply {
        recording.end(StepEnd::Reported(outcome)).await;
        reply = exchange.reply().await?;
    }
    Ok(match reply {
        Reply::Output { stream: Stream::Stdout, end } => {
            Event::Stdout { data: exchange.data().await?, end }
        }
        Reply::Output { stream: Stream::Stderr, end } => {
            Event::Stderr { data: exchange.data().await?, end }
        }
        Reply::Gap { bytes, end } => Event::Gap { bytes, end },
        Reply::Exit(status) => {
            // The agent in Warren 0.1's checkpoints reports no outcome.
            recording
                .end(StepEnd::Done { exit_code: Some(status.code), output: String::new() })
                .await;
            Event::Exit(exit(status))
        }
        _ => return Err(unexpected_reply()),
    })
}

fn command(info: CommandInfo) -> Command {
    Command {
        id: info.id,
        pid: info.pid,
        cmd: info.argv,
        user: info.user,
        pty: info.terminal,
        started_at: Timestamp::from_millisecond(info.started_unix_ms.max(0)).unwrap_or_default(),
        exit: info.exit.map(exit),
        output_bytes: info.output_end,
    }
}

fn terminal(Pty { cols, rows }: Pty) -> TerminalSize {
    TerminalSize { cols, rows }
}
