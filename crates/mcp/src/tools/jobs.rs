//! The tools for commands that run in the background.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use warren_model::limits::{ARGUMENT_BYTES, check_range, check_text};
use warren_model::{
    Code, Command, CommandOutput, Exit, IdKind, Result, Sandbox, SendSignal, Signal, StartCommand,
    StartedCommand, command_line, describe_exit, in_a_shell,
};

use super::{Effect, Sandboxes, Tool};
use crate::answer::{Answer, clip};
use crate::api::Request;

const LONGEST_WAIT_S: u32 = 600;
const LISTED_JOBS: usize = 50;
const LINE_BYTES: usize = 200;

/// Start a shell command in the background, such as a server or a long build, and return its job's
/// id at once. It runs until it ends or is killed, and keeps the sandbox awake.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Start {
    /// A sandbox's id or name.
    sandbox: String,
    /// For bash, or for sh if the sandbox has no bash.
    command: String,
    /// The working directory; the user's home by default.
    cwd: Option<String>,
}

impl Tool for Start {
    const NAME: &'static str = "start_job";
    const EFFECT: Effect = Effect::Runs;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        check_text("command", &self.command, ARGUMENT_BYTES)?;
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        let start = StartCommand {
            cmd: in_a_shell(&self.command),
            cwd: self.cwd,
            ..StartCommand::default()
        };
        let path = ["sandboxes", &id, "commands"];
        let (started, step): (StartedCommand, _) =
            sandboxes.api.step(Request::post(&path, &start)?).await?;
        let mut answer = Answer::of(json!({"job": started.id}).to_string());
        answer.tell_of_crash(started.notice);
        Ok(answer.of_step(step))
    }
}

/// List the commands that are running in a sandbox, newest first, and then the newest that have ended.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct List {
    /// A sandbox's id or name.
    sandbox: String,
}

impl Tool for List {
    const NAME: &'static str = "list_jobs";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        let mut commands: Vec<Command> =
            sandboxes.api.list(&["sandboxes", &id, "commands"]).await?;
        commands.reverse();
        commands.sort_by_key(|command| command.exit.is_some());
        let jobs = commands.iter().take(LISTED_JOBS).map(|command| {
            json!({
                "job": clip(&command.id, LINE_BYTES),
                "command": clip(&command_line(&command.cmd), LINE_BYTES),
                "state": state(command.exit),
            })
        });
        Ok(Answer::of(json!({"jobs": Vec::from_iter(jobs)}).to_string()))
    }
}

fn state(exit: Option<Exit>) -> String {
    exit.map_or("running".into(), |exit| describe_exit(exit.exit_code, exit.timed_out))
}

/// Read a job's output, and learn whether it has ended. To follow it, call again with the
/// `next_offset` that this gives. Long output loses its middle.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Output {
    /// A sandbox's id or name.
    sandbox: String,
    /// From start_job or list_jobs.
    job: String,
    /// The `next_offset` of an earlier call; the start by default.
    offset: Option<u64>,
    /// Waits up to this many seconds for the job to end; 0 by default.
    #[schemars(range(max = LONGEST_WAIT_S))]
    wait_s: Option<u32>,
}

impl Tool for Output {
    const NAME: &'static str = "job_output";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        check_range("wait_s", self.wait_s, 0..=LONGEST_WAIT_S)?;
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        let path = ["sandboxes", &id, "commands", checked(&self.job)?, "output"];
        let header = self.wait_s.map(|seconds| ("prefer", format!("wait={seconds}")));
        let request =
            Request { header, ..Request::get(&path).with("offset", self.offset.unwrap_or(0)) };
        let output: CommandOutput = sandboxes.api.read(request).await?;
        let mut answer = Answer::of(
            json!({"state": state(output.exit), "next_offset": output.next_offset}).to_string(),
        );
        if output.missed_bytes > 0 {
            answer.say(format!("{} earlier bytes are no longer kept.", output.missed_bytes));
        }
        answer.quote("stdout", &output.stdout);
        answer.quote("stderr", &output.stderr);
        Ok(answer)
    }
}

/// Kill a job, and all that it has started.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Kill {
    /// A sandbox's id or name.
    sandbox: String,
    /// From start_job or list_jobs.
    job: String,
}

impl Tool for Kill {
    const NAME: &'static str = "kill_job";
    const EFFECT: Effect = Effect::Destroys;

    async fn call(self, sandboxes: &Sandboxes) -> Result<Answer> {
        let Sandbox { id, .. } = sandboxes.find(&self.sandbox).await?;
        let path = ["sandboxes", &id, "commands", checked(&self.job)?, "signal"];
        let kill = SendSignal { signal: Signal::Name("KILL".into()) };
        sandboxes.api.send(Request::post(&path, &kill)?).await?;
        Ok(Answer::of(json!({"killed": self.job}).to_string()))
    }
}

fn checked(job: &str) -> Result<&str> {
    let unknown = || Code::CommandNotFound.because("`job` is not a job's id");
    IdKind::Command.matches(job).then_some(job).ok_or_else(unknown)
}
