//! A command in a sandbox, standing in for a local process: it gets our input and our signals,
//! and we give its output and its status.

mod ends;
mod gathered;
mod local_terminal;
mod pipes;
mod stdio;
mod terminal;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use libc::{SIGHUP, SIGKILL, SIGTERM};
use reqwest::{Method, Response};
use serde::Serialize;
use tokio::time::Instant;
use warren_client::{Client, Request, Unreached, at_most_once, code_of, patiently};
use warren_model::{
    Attach, Code, Command, Exit, GENERATION_HEADER, Interruption, ResumeSandbox, Sandbox,
    SendSignal, Signal, StartCommand, StartedCommand, State,
};

use self::ends::{Input, Sizes};
pub(crate) use self::ends::{Sink, Stream};
use self::gathered::Gathered;
pub(crate) use self::local_terminal::size as terminal_size;
use self::stdio::Stdio;
use crate::output::{Format, note};
use crate::signals::{Caught, Signals};
use crate::status::{Status, TIMED_OUT};

/// Not every template has bash.
pub(crate) const LOGIN_SHELL: [&str; 3] =
    ["sh", "-c", "command -v bash >/dev/null && exec bash -l; exec sh -l"];

const POLL: Duration = Duration::from_millis(250);
/// A stream that breaks sooner than this, with no output, counts as a failed attempt.
const SHORT_STREAM: Duration = Duration::from_secs(2);
const SHORT_STREAMS_IN_A_ROW: u32 = 40;

/// Who set the sandbox's `timeout_s`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Timeout {
    /// The user did, to stop the command.
    Users,
    /// `warren run` did, as a lease. It expires only if we fail to renew it.
    OurLease,
}

/// Why a stream of output ended.
enum End {
    Exit(Exit),
    Interrupted(Interruption),
    Broken,
}

/// A way to carry a command's input and output.
trait Channel {
    /// Resumes from where the last stream ended.
    async fn stream(&mut self, attach: Request) -> Result<End>;

    /// Changes whenever output arrives.
    fn position(&self) -> u64;
}

pub(crate) struct Process<'a> {
    client: &'a Client,
    sandbox: &'a str,
    id: String,
    /// Sent with every request, so that we never follow the command across a rollback or recovery.
    generation: Option<String>,
    /// What the sandbox lost in a crash before this command.
    notice: Option<String>,
    timeout: Timeout,
}

/// Runs the command to its end, and returns the status to exit with.
pub(crate) async fn run(
    client: &Client,
    sandbox: &str,
    command: &StartCommand,
    timeout: Timeout,
    format: Format,
    signals: &mut Signals,
) -> Result<Status> {
    let (process, attach) =
        signals.defer(Process::start(client, sandbox, command, timeout)).await?;
    let has_terminal = command.pty.is_some();
    let exchange = async {
        let (_raw_mode, sizes) = has_terminal.then(local_terminal::take_over).transpose()?.unzip();
        if format == Format::Text {
            return process.exchange(attach, stdio::read_input(), sizes, Stdio).await;
        }
        let gathered = Gathered::default();
        let exit = process.exchange(attach, stdio::read_input(), sizes, &gathered).await?;
        format
            .show_only_json(&gathered.result(&process.id, process.notice.clone(), &exit))
            .map(|()| exit)
    };
    let (error, farewell) = tokio::select! {
        outcome = exchange => match outcome {
            Ok(exit) => return Ok(status_of(exit)),
            Err(error) => (error, SIGKILL),
        },
        (caught, farewell) = process.pass_signals_on(signals, has_terminal) => (caught.into(), farewell),
    };
    if error.is::<Suspended>() {
        return Err(error);
    }
    // Stop the command: with nobody to read its output, it would block for ever.
    let ended = signals.defer(process.signal(farewell)).await;
    let caught = error.downcast::<Caught>()?;
    ended.context("the command may still be running")?;
    Ok(caught.status())
}

/// Prints what a command has written so far and, with `follow`, the rest. It sends it nothing.
pub(crate) async fn show_output(
    client: &Client,
    sandbox: &str,
    id: String,
    follow: bool,
) -> Result<()> {
    let path = ["sandboxes", sandbox, "commands", &id];
    let response = client.request(Method::GET, &path).await?.send().await?;
    let generation = generation_in(&response);
    let Command { output_bytes, exit, .. } = response.json().await?;
    let until = output_bytes.filter(|_| !follow);
    if until == Some(0) {
        return Ok(());
    }
    let process =
        Process { client, sandbox, id, generation, notice: None, timeout: Timeout::Users };
    let attach = process.post("attach", &serde_json::json!({})).await?.read().await?;
    let showing = process.follow(attach, pipes::Output::onlooker(Stdio, until));
    // The agent in Warren 0.1's checkpoints does not say where the output ends.
    let has_end = follow || until.is_some() || exit.is_some();
    let limit = if has_end { Duration::MAX } else { SHORT_STREAM };
    tokio::time::timeout(limit, showing).await.map_or(Ok(()), |shown| shown.map(drop))
}

pub(crate) fn note_crash(started: &StartedCommand) {
    if let Some(notice) = &started.notice {
        note(format_args!("the sandbox crashed before this command: {notice}"));
    }
}

fn generation_in(response: &Response) -> Option<String> {
    Some(response.headers().get(GENERATION_HEADER)?.to_str().ok()?.to_owned())
}

pub(crate) fn status_of(exit: Exit) -> Status {
    if exit.timed_out {
        note("the command timed out");
        return TIMED_OUT;
    }
    if exit.out_of_memory {
        note("the sandbox ran out of memory, and a process was killed");
    }
    Status::try_from(exit.exit_code).unwrap_or(Status::MAX)
}

/// The sandbox stopped under the command. We send no signal, since any request might wake it.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the sandbox was {0} before the command ended")]
pub(crate) struct Suspended(&'static str);

pub(crate) const ROLLED_BACK: Suspended = Suspended("rolled back");

impl<'a> Process<'a> {
    pub(crate) async fn start(
        client: &'a Client,
        sandbox: &'a str,
        command: &StartCommand,
        timeout: Timeout,
    ) -> Result<(Self, Attach)> {
        let response =
            client.post(&["sandboxes", sandbox, "commands"], command).await?.send().await?;
        let generation = generation_in(&response);
        let started: StartedCommand = response.json().await?;
        note_crash(&started);
        let StartedCommand { id, attach, notice, .. } = started;
        Ok((Self { client, sandbox, id, generation, notice, timeout }, attach))
    }

    /// The same command, in whatever state the sandbox has gone back to.
    pub(crate) fn in_any_generation(self) -> Self {
        Self { generation: None, ..self }
    }

    /// Carries input and output until the command exits. A command on a terminal has `sizes`.
    pub(crate) async fn exchange(
        &self,
        attach: Attach,
        input: Input,
        sizes: Option<Sizes>,
        sink: impl Sink,
    ) -> Result<Exit> {
        if let Some(sizes) = sizes {
            return self.follow(attach, terminal::Terminal::new(input, sizes, sink)).await;
        }
        tokio::select! {
            exit = self.follow(attach, pipes::Output::new(sink)) => exit,
            Err(error) = pipes::send_input(self, input) => Err(error),
        }
    }

    async fn post(&self, action: &str, body: &impl Serialize) -> Result<Request> {
        let request = self
            .client
            .post(&["sandboxes", self.sandbox, "commands", &self.id, action], body)
            .await?;
        Ok(match &self.generation {
            Some(generation) => request.header(GENERATION_HEADER, generation),
            None => request,
        })
    }

    /// Streams until the command exits, across broken connections and restarts of the server.
    async fn follow(&self, mut attach: Attach, mut channel: impl Channel) -> Result<Exit> {
        let mut short_streams = 0;
        loop {
            let (opened, position) = (Instant::now(), channel.position());
            let stream =
                async { channel.stream(self.client.endpoint().await?.attach(&attach)?).await };
            let mut cause = None;
            match stream.await {
                Ok(End::Exit(exit)) => return Ok(exit),
                Ok(End::Interrupted(Interruption::Paused)) => self.wake().await?,
                Ok(End::Interrupted(Interruption::RolledBack)) => bail!(ROLLED_BACK),
                Ok(End::Interrupted(Interruption::Deleted)) => bail!(Suspended("deleted")),
                Ok(End::Interrupted(Interruption::Lost)) => bail!(Suspended("lost")),
                Ok(End::Broken) => {}
                Err(error)
                    if error.is::<Unreached>() || code_of(&error).is_some_and(Code::retryable) =>
                {
                    cause = Some(error)
                }
                Err(error) => return Err(error),
            }
            let short = opened.elapsed() < SHORT_STREAM && channel.position() == position;
            short_streams = if short { short_streams + 1 } else { 0 };
            ensure!(
                short_streams < SHORT_STREAMS_IN_A_ROW,
                "cannot read the command's output: {}",
                cause.map_or("its stream keeps breaking".into(), |cause| cause.to_string())
            );
            tokio::time::sleep(POLL).await;
            let renew =
                || async { self.post("attach", &serde_json::json!({})).await?.read().await };
            attach = patiently(renew).await.context("lost the command's output")?;
        }
    }

    /// Undoes a pause that nobody asked for, as when the server restarts.
    async fn wake(&self) -> Result<()> {
        let path = ["sandboxes", self.sandbox];
        let sandbox = loop {
            match patiently(|| self.client.get::<Sandbox>(&path))
                .await
                .context(Suspended("paused"))?
            {
                sandbox if sandbox.state == State::Pausing => tokio::time::sleep(POLL).await,
                sandbox => break sandbox,
            }
        };
        if sandbox.state != State::Paused {
            return Ok(());
        }
        let may_have_timed_out = self.timeout == Timeout::Users && sandbox.settings.timeout_s > 0;
        let may_wake =
            sandbox.reason.is_some() && sandbox.settings.auto_resume && !may_have_timed_out;
        ensure!(may_wake, Suspended("paused"));
        let (path, resume) = (["sandboxes", self.sandbox, "resume"], ResumeSandbox::default());
        patiently(|| self.client.change_sandbox(&path, &resume))
            .await
            .context(Suspended("paused"))
            .map(drop)
    }

    /// Forwards the first signal. Returns at the second, with the signal that must end the command.
    async fn pass_signals_on(&self, signals: &mut Signals, has_terminal: bool) -> (Caught, i32) {
        let first = signals.next().await;
        if has_terminal && matches!(first.0, SIGTERM | SIGHUP) {
            // An interactive shell ignores SIGTERM, but exits on SIGHUP.
            return (first, SIGHUP);
        }
        let pass = async {
            if let Err(error) = at_most_once(|| self.signal(first.0)).await {
                note(format_args!("cannot pass the signal on: {error:#}"));
            }
            std::future::pending().await
        };
        tokio::select! {
            never = pass => never,
            _ = signals.next() => (Caught(SIGKILL), SIGKILL),
        }
    }

    pub(crate) async fn signal(&self, number: i32) -> Result<()> {
        match self
            .post("signal", &SendSignal { signal: Signal::Number(number) })
            .await?
            .send()
            .await
        {
            Err(error) if code_of(&error) == Some(Code::CommandConflict) => Ok(()),
            sent => sent.map(drop),
        }
    }
}
