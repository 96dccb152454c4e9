//! `RUN`.

use warren_model::{Code, Error, Result};

use super::mounts::Planned;
use super::state::{Builder, State};
use super::{Event, Network, Process, Sandbox};
use crate::streams::invalid;
use crate::{Command, Mount};

/// How much of a failed command's output its error shows.
const TAIL_BYTES: usize = 2 << 10;
const MAX_MOUNTS: usize = 64;
/// Where a here-document with `#!` is mounted, so that it needs no shell to put it there.
const SCRIPT: &str = "/dev/pipes/script";

impl Builder<'_> {
    pub(super) async fn run(
        &mut self,
        state: &mut State,
        command: &Command,
        user: Option<&String>,
        mounts: &[Mount],
        offline: bool,
    ) -> Result<()> {
        state.inherited.require_host()?;
        if mounts.len() > MAX_MOUNTS {
            return Err(invalid(format!("it has more than {MAX_MOUNTS} mounts")));
        }
        let mut process =
            Process { env: state.environment(), ..Process::of(command, &state.config) };
        process.user = user.cloned().unwrap_or(process.user);
        let mut planned = Vec::new();
        for mount in mounts {
            planned.push(self.plan_mount(state, mount).await?);
        }
        let key = match planned.is_empty() && !offline {
            true => state.key(("run", &process))?,
            false => state.key(("run", &process, &planned, offline))?,
        };
        if self.reuse(state, &key).await? {
            return Ok(());
        }

        if let Command::Script(text) = command {
            process.argv = vec![SCRIPT.into()];
            planned.push(Planned::script(SCRIPT, text));
        }
        let mounts = self.gather_mounts(state, planned, &mut process.env).await?;
        let mut sandbox = match state.sandbox.take().filter(|_| !offline) {
            Some(sandbox) => sandbox,
            None => {
                let network = if offline { Network::None } else { Network::Allowed };
                self.backend.launch(&state.checkpoint, network).await?
            }
        };
        let (is_plain, caches) = (mounts.is_empty(), mounts.writable_caches.clone());
        if !is_plain {
            mounts.attach(&mut *sandbox).await?;
        }
        let outcome = self.execute(&mut *sandbox, &process, "it").await?;
        // Keep the caches even after a failure, so that a retry need not start from scratch.
        let kept = self.keep_caches(&mut *sandbox, caches).await;
        outcome.and(kept)?;
        if !is_plain {
            sandbox.unmount().await?;
        }
        state.checkpoint = sandbox.capture(&key).await?;
        state.sandbox = Some(sandbox).filter(|_| !offline);
        Ok(())
    }

    /// The inner error is the process's own failure, after which the sandbox still works.
    pub(super) async fn execute(
        &self,
        sandbox: &mut dyn Sandbox,
        process: &Process,
        subject: &str,
    ) -> Result<Result<()>> {
        let mut tail = Tail::default();
        let mut output = |bytes: &[u8]| {
            self.backend.report(Event::Output(bytes));
            tail.push(bytes);
        };
        Ok(match sandbox.run(process, &mut output).await? {
            0 => Ok(()),
            code => Err(tail.failure(subject, code)),
        })
    }
}

/// The end of a command's output.
#[derive(Default)]
pub struct Tail(Vec<u8>);

impl Tail {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
        self.0.drain(..self.0.len().saturating_sub(TAIL_BYTES));
    }

    pub fn failure(&self, subject: &str, exit_code: i32) -> Error {
        let output = String::from_utf8_lossy(&self.0);
        Code::BuildFailed.because(format!("{subject} exited with {exit_code}\n{output}").trim_end())
    }
}
