//! Recording a guest's requests as steps. Every front goes through here, so none can miss one.

use std::collections::BTreeMap;

use warren_model::limits::STEP_SUMMARY_BYTES;
use warren_model::{Code, Exit, Result, StepKind, command_line, shell_script};
use warren_protocol::{Activity, Outcome, Reply, Request, redacted_end, redacted_start};

use super::agent::unexpected_reply;
use super::{Agent, Guest};
use crate::{LastStep, NewStep, OpenStep, StepEnd};

type Variables = BTreeMap<String, String>;

/// A step that has begun. It is empty in a VM that has no history, such as a build's.
#[derive(Default)]
pub(super) struct Recording(Option<Box<dyn OpenStep>>);

impl Recording {
    pub(super) fn is_open(&self) -> bool {
        self.0.is_some()
    }

    pub(super) async fn end(&mut self, end: StepEnd) {
        if let Some(step) = self.0.take() {
            step.end(end).await;
        }
    }

    /// Passes on the result of starting a command, and ends the step if the guest refused it.
    pub(super) async fn unless_refused<T>(
        &mut self,
        started: Result<T>,
        env: &Variables,
    ) -> Result<T> {
        if let Err(error) = &started
            && !matches!(error.code, Code::Interrupted | Code::GuestUnresponsive)
        {
            self.end(StepEnd::Refused(redacted_end(error.detail.as_bytes(), env))).await;
        }
        started
    }
}

/// Each word is redacted before it is quoted, since quoting may disguise a value.
pub(super) fn summary_of(argv: &[String], env: &Variables) -> String {
    let redacted = |word: &String| redacted_start(word, STEP_SUMMARY_BYTES, env);
    let words = || Vec::from_iter(argv.iter().take(STEP_SUMMARY_BYTES / 2).map(redacted));
    shell_script(argv).map_or_else(|| command_line(&words()), Into::into)
}

/// A step that runs code in an interpreter.
pub struct CodeStep {
    recording: Recording,
    env: Variables,
}

impl CodeStep {
    /// How many of the last bytes of the output [`CodeStep::end`] needs.
    pub fn output_bytes(&self) -> usize {
        warren_protocol::bytes_to_redact(&self.env)
    }

    pub async fn end(&mut self, exit_code: Option<i32>, output: &[u8]) {
        let output = redacted_end(output, &self.env);
        self.recording.end(StepEnd::Done { exit_code, output }).await;
    }
}

impl Guest {
    /// Names the key on whose behalf this guest's steps run.
    pub fn for_key(self, key_id: Option<&str>) -> Self {
        Self { key_id: key_id.map(Into::into), ..self }
    }

    pub fn last_step(&self) -> LastStep {
        self.last_step.clone()
    }

    /// For a replica, which has made the description.
    pub async fn begin_step(&self, step: NewStep) -> Result<Option<Box<dyn OpenStep>>> {
        let Some(recorder) = &self.endpoint.recorder else { return Ok(None) };
        self.endpoint.agent.unless_interrupted(recorder.begin(step)).await?
    }

    pub async fn begin_code(&self, code: &str, env: Variables) -> Result<CodeStep> {
        Ok(CodeStep { recording: self.record(StepKind::Code, code, &env, None).await?, env })
    }

    pub(super) async fn record(
        &self,
        kind: StepKind,
        summary: &str,
        env: &Variables,
        command_id: Option<String>,
    ) -> Result<Recording> {
        let summary = redacted_start(summary, STEP_SUMMARY_BYTES, env);
        let step = NewStep { kind, summary, key_id: self.key_id.clone(), command_id };
        let step = self.begin_step(step).await?;
        step.iter().for_each(|step| self.last_step.set(step.n()));
        Ok(Recording(step))
    }

    pub(super) async fn file_step<T>(
        &self,
        summary: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut recording = self.record(StepKind::File, summary, self.env(), None).await?;
        let outcome = work.await;
        let error = outcome.as_ref().err().map_or("", |error| &error.detail);
        let output = redacted_end(error.as_bytes(), self.env());
        recording.end(StepEnd::Done { exit_code: Some(outcome.is_err().into()), output }).await;
        outcome
    }
}

/// The agent in Warren 0.1's checkpoints knows neither of the first two, and gives `GuestError`.
impl Agent {
    pub async fn activity(&self, flush: bool) -> Result<Activity> {
        match self.ask(&Request::Activity { flush }).await?.reply().await? {
            Reply::Activity(activity) => Ok(activity),
            _ => Err(unexpected_reply()),
        }
    }

    /// Waits for the command to end.
    pub async fn outcome(&self, id: &str) -> Result<Box<Outcome>> {
        let mut exchange = self.ask(&Request::Outcome { id: id.into() }).await?;
        exchange.time_limit = None;
        match exchange.reply().await? {
            Reply::Outcome(outcome) => Ok(outcome),
            _ => Err(unexpected_reply()),
        }
    }

    /// `None` while the command runs.
    pub async fn exit_of(&self, id: &str) -> Result<Option<Exit>> {
        match self.ask(&Request::Command { id: id.into() }).await?.reply().await? {
            Reply::Command(info) => Ok(info.exit.map(super::exit)),
            _ => Err(unexpected_reply()),
        }
    }
}
