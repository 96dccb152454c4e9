//! `warren bisect`: finds the step that broke something, by testing earlier states in throwaway forks.

mod search;

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use warren_client::{Client, code_of};
use warren_model::{
    Code, Exec, ExecResult, ForkSandbox, OnTimeout, Outcome, Policy, Sandbox, StartCommand, Step,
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
        let mut changes = steps_of(&client, &id).await?;
        changes.retain(|step| !step.undone && step.is_change());
        if changes.is_empty() {
            bail!("no step has changed the sandbox, so there is none to blame");
        }

        // State `i` is the one before change `i`. The last is the present.
        let mut states = Vec::from_iter((0..=changes.len()).map(|at| untested(&changes, at)));
        let mut tester = Tester { client, sandbox: &id, test, signals: Signals::catch()? };
        let mut failure_now = None;
        let suspects = loop {
            let at = match search::next(&states) {
                Next::Test(at) => at,
                Next::Found(first) => break &changes[first.start() - 1..*first.end()],
                Next::PassesNow => bail!("the command passes now, so there is nothing to find"),
                Next::NeverPasses => bail!(
                    "the command fails in every state that is kept, with no network. Now it ends with:\n{}",
                    failure_now.unwrap_or_default()
                ),
            };
            let before = changes.get(at).map(|step| step.n);
            let (verdict, said) = match tester.test(before).await {
                Ok(result) if result.exit_code == 0 => (Verdict::Passes, "passes".into()),
                Ok(result) => {
                    failure_now.get_or_insert_with(|| last_lines(&result));
                    let how = warren_model::describe_exit(result.exit_code, result.timed_out);
                    (Verdict::Fails, format!("fails ({how})"))
                }
                Err(error) if code_of(&error) == Some(Code::StateGone) => {
                    (Verdict::Gone, "gone".into())
                }
                Err(error) => return Err(error),
            };
            note(format_args!(
                "{}: {said}",
                before.map_or("now".into(), |n| format!("before step {n}"))
            ));
            states[at] = verdict;
        };
        let table =
            |steps: &[Step]| output::table(steps.iter().map(|it| [it.n.to_string(), brief(it)]));
        let [culprit] = suspects else {
            bail!(
                "it is one of these steps, but no state between them is kept:\n{}",
                table(suspects)
            );
        };
        context.format.show(culprit, |_| table(suspects))
    }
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

struct Tester<'a> {
    client: Client,
    sandbox: &'a str,
    test: Exec,
    signals: Signals,
}

impl Tester<'_> {
    async fn test(&mut self, before: Option<u64>) -> Result<ExecResult> {
        let Self { client, sandbox, test, signals } = self;
        let test_s = test.timeout_s.unwrap_or_default() as u32;
        let fork = ForkSandbox {
            before,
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
