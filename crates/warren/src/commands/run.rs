//! `warren run`: a sandbox that lives for one command.
//!
//! However the run ends, the sandbox is deleted, unless it was to be kept or holds the only copy
//! of an output. In case we are killed, it is only leased: its `timeout_s` is short, and we keep
//! renewing it. An idle timeout would not do, since a command that waits for its input, or for
//! its output to be read, never ends, and a sandbox with a running command is not idle.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use reqwest::Method;
use tokio_util::task::AbortOnDropHandle;
use warren_client::{Client, code_of};
use warren_model::{Code, CreateSandbox, Operation, Options, StartCommand};

use super::exec::Invocation;
use super::network::{Access, suggest_flags};
use super::presets::Mirrors;
use super::sandboxes::Origin;
use super::templates::build_on_first_use;
use super::{Context, Pair, map, pair};
use crate::output::{Format, note};
use crate::process::{self, Timeout};
use crate::progress::Progress;
use crate::signals::{Caught, Signals};
use crate::status::{OUR_FAILURE, SUCCESS, Status};
use crate::transfer::{Download, Files, Upload};

const LEASE_S: u32 = 60;
const RENEWAL: Duration = Duration::from_secs(15);
/// An expired lease only pauses the sandbox, for this long: we may just be suspended or offline.
const PAUSED_RETENTION_S: u32 = 600;

#[derive(clap::Args)]
pub(crate) struct Run {
    /// Copy a file or folder in first [default REMOTE: its name, in the template's folder, whatever -w says]
    #[arg(long = "in", value_name = "LOCAL[:REMOTE]")]
    inputs: Vec<String>,
    /// Copy a file or folder out afterwards, even if the command fails [default LOCAL: its name]
    #[arg(long = "out", value_name = "REMOTE[:LOCAL]")]
    outputs: Vec<String>,
    /// Keep the sandbox afterwards
    #[arg(long)]
    keep: bool,
    /// A name for the sandbox
    #[arg(long)]
    name: Option<String>,
    /// Label the sandbox
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<Pair>,
    #[command(flatten)]
    origin: Origin,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    invocation: Invocation,
}

impl Run {
    pub(crate) async fn run(self, context: &Context) -> Result<Status> {
        let command = self.invocation.checked(context.format)?;
        let inputs =
            self.inputs.iter().map(|input| prepare_input(input)).collect::<Result<Vec<_>>>()?;
        let outputs =
            self.outputs.iter().map(|output| prepare_output(output)).collect::<Result<Vec<_>>>()?;
        let mut create = self.sandbox();
        let mirrors = self.access.grant(&mut create)?;
        create.options().check()?;
        let client = context.connect().await?;
        let mut signals = Signals::catch()?;
        build_on_first_use(&client, &create, &mut signals).await?;

        // Do not wait for the launch, so that we have the id to delete if we are interrupted.
        let creating: Operation = signals
            .defer(async { client.post(&["sandboxes"], &create).await?.read().await })
            .await?;
        let id = creating.sandbox_id.clone();
        let lease = (!self.keep).then(|| {
            AbortOnDropHandle::new(tokio::spawn(renew_lease(client.clone(), id.to_string())))
        });

        let user = self.invocation.program.surroundings.user.as_deref();
        let files = Files { client: &client, sandbox: &id, user, checkpoint: None };
        let mut job =
            Job { files, format: context.format, signals, launched: false, holds_output: false };
        let outcome = job.carry_out(creating, &mirrors, inputs, &command, &outputs).await;
        if outcome.is_ok() {
            // Only advice, so a failure here does not change how the run ends.
            let _ = job.signals.interrupt(suggest_flags(&client, &id)).await;
        }

        if let Some(lease) = lease {
            lease.abort();
            let _ = lease.await;
        }
        if job.holds_output {
            job.keep_for_output().await;
        } else if self.keep && job.launched {
            note(format_args!("kept the sandbox {id}"));
        } else {
            job.delete().await;
        }
        outcome
    }

    fn sandbox(&self) -> CreateSandbox {
        let kept = CreateSandbox {
            name: self.name.clone(),
            metadata: map(&self.metadata),
            undo: Some(false),
            ..self.origin.request()
        };
        if self.keep {
            return kept;
        }
        CreateSandbox {
            timeout_s: Some(LEASE_S),
            paused_retention_s: Some(PAUSED_RETENTION_S),
            checkpoint_interval_s: Some(0),
            ..kept
        }
    }
}

/// Parses `LOCAL[:REMOTE]`. `LOCAL` may contain colons, so the longest path that exists wins.
fn prepare_input(input: &str) -> Result<Upload> {
    let splits = input.rmatch_indices(':').map(|(at, _)| (&input[..at], Some(&input[at + 1..])));
    let readings: Vec<_> = [(input, None)].into_iter().chain(splits).collect();
    let existing = readings.iter().find(|(local, _)| Path::new(local).exists());
    let (local, remote) = existing.or(readings.last()).copied().unwrap_or((input, None));
    Upload::prepare(local, remote.filter(|remote| !remote.is_empty()))
}

fn prepare_output(output: &str) -> Result<Download> {
    let (remote, local) = output.rsplit_once(':').unwrap_or((output, ""));
    Download::prepare(remote, Some(local).filter(|local| !local.is_empty()))
}

async fn renew_lease(client: Client, sandbox: String) {
    let lease = Options { timeout_s: Some(LEASE_S), ..Options::default() };
    loop {
        tokio::time::sleep(RENEWAL).await;
        // Whatever fails a renewal will break the command's stream too, and be reported there.
        let _ = tokio::time::timeout(RENEWAL, update(&client, &sandbox, &lease)).await;
    }
}

async fn update(client: &Client, sandbox: &str, options: &Options) -> Result<()> {
    client
        .request(Method::PATCH, &["sandboxes", sandbox])
        .await?
        .json(options)
        .send()
        .await
        .map(drop)
}

struct Job<'a> {
    files: Files<'a>,
    format: Format,
    signals: Signals,
    launched: bool,
    /// An output could not be saved, so the sandbox has its only copy.
    holds_output: bool,
}

impl Job<'_> {
    async fn carry_out(
        &mut self,
        creating: Operation,
        mirrors: &Mirrors,
        inputs: Vec<Upload>,
        command: &StartCommand,
        outputs: &[Download],
    ) -> Result<Status> {
        let Files { client, sandbox, .. } = self.files;
        self.signals
            .interrupt(Progress::during("Starting a sandbox", client.finish(creating)))
            .await?;
        self.launched = true;
        self.signals.interrupt(mirrors.apply(client, sandbox)).await?;
        for input in inputs {
            self.signals.interrupt(Progress::during("Copying in", input.send(self.files))).await?;
        }

        let commands_status = process::run(
            client,
            sandbox,
            command,
            Timeout::OurLease,
            self.format,
            &mut self.signals,
        )
        .await?;

        let mut status = commands_status;
        for output in outputs {
            match self.signals.interrupt(output.fetch(self.files)).await {
                Ok(()) => {}
                Err(error) if error.is::<Caught>() => return Err(error),
                Err(error) if code_of(&error) == Some(Code::FileNotFound) => {
                    note(format_args!("the command left no {:?} to copy out", output.remote));
                    if commands_status == SUCCESS {
                        status = OUR_FAILURE;
                    }
                }
                Err(error) => {
                    note(format_args!("{error:#}"));
                    self.holds_output = true;
                    status = OUR_FAILURE;
                }
            }
        }
        Ok(status)
    }

    async fn keep_for_output(&mut self) {
        let Files { client, sandbox, .. } = self.files;
        let for_good =
            Options { timeout_s: Some(0), paused_retention_s: Some(0), ..Options::default() };
        let how_long = match self.signals.defer(update(client, sandbox, &for_good)).await {
            Ok(()) => format!("then delete it with `warren rm {sandbox}`"),
            Err(error) => format!(
                "soon: it may delete itself in {} minutes ({error:#})",
                PAUSED_RETENTION_S / 60
            ),
        };
        note(format_args!(
            "kept the sandbox {sandbox}, so that no output is lost; use `warren cp {sandbox}:PATH .`, {how_long}"
        ));
    }

    async fn delete(&mut self) {
        let Files { client, sandbox, .. } = self.files;
        match self.signals.defer(client.delete_sandbox(sandbox, true)).await {
            Err(error) if code_of(&error) != Some(Code::SandboxNotFound) => {
                note(format_args!("the sandbox {sandbox} is not deleted yet: {error:#}"));
            }
            _ => {}
        }
    }
}
