//! `warren bisect`: finds the step that broke something, by testing earlier states in throwaway forks.

mod search;

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use warren_client::{Client, code_of};
use warren_model::{
    CheckpointId, Code, Exec, ExecResult, ForkSandbox, OnTimeout, Outcome, Policy, Sandbox,
    StartCommand, Step,
};

use self::search::{Next, Verdict};
use super::Context;
use super::exec::Program;
use super::history::{brief, steps_of};
use crate::output::{self, note};
use crate::signals::Signals;

const DEFAULT_TIMEOUT_S: f64 = 600.0;
/// If we are killed, a fork deletes itself this long after its test would have ended.
const GRACE_S: u32 = 60;
const QUOTED_LINES: usize = 10;

#[derive(clap::Args)]
pub(crate) struct Bisect {
    /// An id or a name
    sandbox: String,
    #[command(flatten)]
    test: Program,
}

impl Bisect {
    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        let StartCommand { cmd, cwd, env, user, timeout_s, .. } = self.test.checked()?;
        let timeout_s = timeout_s.or(Some(DEFAULT_TIMEOUT_S));
        let test = Exec { cmd, cwd, env, user, stdin: None, timeout_s };
        let client = context.connect().await?;
        let Sandbox { id, .. } = client.get(&["sandboxes", &self.sandbox]).await?;
        let mut steps = steps_of(&client, &id).await?;
        steps.retain(|step| !step.undone);
        let changes = Vec::from_iter(steps.iter().filter(|step| step.is_change()).cloned());
        if changes.is_empty() {
            bail!("no step has changed the sandbox, so there is none to blame");
        } else if !changes.iter().any(|step| step.can_undo) {
            bail!("no earlier state of the sandbox is kept, as when its `undo` is off");
        }

        let signals = Signals::catch()?;
        let mut tester = Tester { client, sandbox: &id, test, signals, first_failure: None };
        let at = tester.first_bad(&changes).await?;
        let (suspect, next) = (&changes[at], changes.get(at + 1));
        // Something else may have happened between the suspect's end and the state that failed.
        if let Some(checkpoint) = &suspect.checkpoint_id
            && tester.test(State::After(suspect.n, checkpoint)).await? == Verdict::Passes
        {
            let ran_on = |step: &&Step| {
                step.n != suspect.n
                    && next.is_none_or(|next| step.n < next.n)
                    && step.ended_at.is_none_or(|end| Some(end) > suspect.ended_at)
            };
            bail!(
                "it still passes after step {}, and fails before the next change, so blame a background process or one of these:\n{}",
                suspect.n,
                table(steps.iter().filter(ran_on))
            );
        }
        let earlier = steps.iter().rev().skip_while(|step| step.n >= suspect.n);
        if let Some(first) = earlier.take_while(|step| !step.is_change()).last() {
            note(format_args!(
                "if the failure is in a running process, look at the steps from {} on too: they changed no file, so have no state to test",
                first.n
            ));
        }
        context.format.show(suspect, |suspect| table([suspect]))
    }
}

fn table<'a>(steps: impl IntoIterator<Item = &'a Step>) -> String {
    output::table(steps.into_iter().map(|step| [step.n.to_string(), brief(step)]))
}

fn untested(changes: &[Step], at: usize) -> Verdict {
    let Some(step) = changes.get(at) else { return Verdict::Untested };
    // Steps that overlapped share their checkpoints, so there is no state between them.
    let overlaps = changes[..at].last().is_some_and(|earlier| {
        earlier.checkpoint_id.is_some()
            && earlier.checkpoint_id == step.checkpoint_id
            && earlier.ended_at > Some(step.started_at)
    });
    if step.can_undo && !overlaps { Verdict::Untested } else { Verdict::Gone }
}

fn last_lines(ExecResult { stdout, stderr, .. }: &ExecResult) -> String {
    let lines = Vec::from_iter(stdout.lines().chain(stderr.lines()));
    lines[lines.len().saturating_sub(QUOTED_LINES)..].join("\n")
}

#[derive(Clone, Copy)]
enum State<'a> {
    Now,
    Before(u64),
    After(u64, &'a CheckpointId),
}

struct Tester<'a> {
    client: Client,
    sandbox: &'a str,
    test: Exec,
    signals: Signals,
    /// The end of its output.
    first_failure: Option<String>,
}

impl Tester<'_> {
    /// Returns the place of the change before which the test passes for the last time.
    async fn first_bad(&mut self, changes: &[Step]) -> Result<usize> {
        // State `i` is the one before change `i`. The last is the present.
        let mut states = Vec::from_iter((0..=changes.len()).map(|at| untested(changes, at)));
        loop {
            match search::next(&states) {
                Next::Test(at) => {
                    let state = changes.get(at).map_or(State::Now, |step| State::Before(step.n));
                    states[at] = self.test(state).await?;
                }
                Next::Found(first) if first.start() == first.end() => return Ok(first.start() - 1),
                Next::Found(first) => bail!(
                    "it is one of these steps, but no state between them is kept:\n{}",
                    table(&changes[first.start() - 1..*first.end()])
                ),
                Next::PassesNow => bail!("the command passes now, so there is nothing to find"),
                Next::NeverPasses => bail!(
                    "the command fails in every state that is kept, with no network\n{}",
                    self.first_failure.take().unwrap_or_default()
                ),
            }
        }
    }

    async fn test(&mut self, state: State<'_>) -> Result<Verdict> {
        let (verdict, said) = match self.run_in_a_fork(state).await {
            Ok(result) if result.exit_code == 0 => (Verdict::Passes, "passes".into()),
            Ok(result) => {
                self.first_failure.get_or_insert_with(|| last_lines(&result));
                let how = warren_model::describe_exit(result.exit_code, result.timed_out);
                (Verdict::Fails, format!("fails ({how})"))
            }
            Err(error)
                if matches!(code_of(&error), Some(Code::StateGone | Code::CheckpointNotFound)) =>
            {
                (Verdict::Gone, "gone".into())
            }
            Err(error) => return Err(error),
        };
        match state {
            State::Now => note(format_args!("now: {said}")),
            State::Before(n) => note(format_args!("before step {n}: {said}")),
            State::After(n, _) => note(format_args!("after step {n}: {said}")),
        }
        Ok(verdict)
    }

    async fn run_in_a_fork(&mut self, state: State<'_>) -> Result<ExecResult> {
        let Self { client, sandbox, test, signals, .. } = self;
        let (before, checkpoint) = match state {
            State::Now => (None, None),
            State::Before(n) => (Some(n), None),
            State::After(_, checkpoint) => (None, Some(checkpoint.to_string())),
        };
        let test_s = test.timeout_s.unwrap_or_default() as u32;
        let mut volumes =
            client.get::<warren_model::Sandbox>(&["sandboxes", sandbox]).await?.volumes;
        volumes.iter_mut().for_each(|volume| volume.read_only = true);
        let fork = ForkSandbox {
            volumes: Some(volumes),
            before,
            checkpoint,
            network: Some(Policy::default()),
            metadata: Some(BTreeMap::from([("bisect".into(), (*sandbox).into())])),
            undo: Some(false),
            checkpoint_interval_s: Some(0),
            timeout_s: Some((test_s + GRACE_S).min(*warren_model::limits::SECONDS.end())),
            on_timeout: Some(OnTimeout::Delete),
            auto_resume: Some(true),
            paused_retention_s: Some(GRACE_S),
            ..ForkSandbox::default()
        };
        let request = client.post(&["sandboxes", sandbox, "fork"], &fork).await?;
        let copy = match signals.defer(client.operate(request)).await?.result {
            Some(Outcome::Forked(mut forked)) if !forked.sandboxes.is_empty() => {
                forked.sandboxes.remove(0).id
            }
            _ => bail!("the server's answer holds no sandboxes"),
        };
        let testing =
            async { client.post(&["sandboxes", &copy, "exec"], test).await?.read().await };
        let result = signals.interrupt(testing).await;
        let deleted = signals.defer(client.delete_sandbox(&copy, true)).await;
        result.and_then(|result| deleted.map(|_| result))
    }
}
