//! `warren bench`: times a server through its HTTP API, interleaved with baselines.
//!
//! It starts its own server, in a `scratch` directory. `rows` holds the measurements, and
//! `docs/performance.md` the method. The baselines are `containers` and the bare VMM (`floor`).

mod agent;
mod api;
mod containers;
mod counts;
mod floor;
mod gateway;
mod host;
mod namespaces;
mod report;
mod rows;
mod scratch;
mod server;
mod witness;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;
use tokio::signal::unix::{SignalKind, signal};
use warren_control::DataDir;

use crate::counts::Counts;
use crate::report::{Report, Row};
use crate::rows::{Group, Run};
use crate::scratch::Scratch;
use crate::server::Server;

#[derive(clap::Args)]
#[command(after_help = "\
It uses a server and a data directory of its own, and removes them afterwards. A missed target is \
reported, and is no failure.

Examples:
  warren bench
  warren bench create exec --samples 100 --json
  warren bench soak --from /backups/just-set-up")]
pub struct Bench {
    /// What to measure [default: all but neighbours and soak]
    #[arg(value_name = "ROWS")]
    groups: Vec<Group>,
    /// Start from this backup, which holds no sandboxes, and save setting up afresh
    #[arg(long, value_name = "BACKUP")]
    from: Option<PathBuf>,
    /// Where to make the scratch data directory [default: beside the real one]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    #[command(flatten)]
    counts: Counts,
    #[command(flatten)]
    machinery: server::Machinery,
}

impl Bench {
    /// `data_dir` only says which file system to measure on. Nothing in it is touched.
    pub async fn run(self, data_dir: DataDir, json: bool) -> Result<()> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut hangup = signal(SignalKind::hangup())?;
        host::raise_open_files()?;

        let beside = data_dir.path().ancestors().skip(1).find(|folder| folder.is_dir());
        let scratch = Scratch::new(self.scratch.as_deref().or(beside).unwrap_or("/".as_ref()))?;
        let stopped = async {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {}, _ = hangup.recv() => {} }
        };
        let measured = tokio::select! {
            biased;
            () = stopped => Err(anyhow!("interrupted")),
            measured = self.measure(&scratch, json) => measured,
        };
        scratch.remove().await?;
        measured
    }

    async fn measure(&self, scratch: &Scratch, json: bool) -> Result<()> {
        let mut server = Server::new(&scratch.path().join("data"), self.machinery.clone())?;
        match &self.from {
            Some(backup) => {
                note("restoring the backup");
                server.restore(backup).await?;
                // The backup's sandboxes would run a second time, with their secrets and network.
                ensure!(
                    server.stored_sandboxes().await? == 0,
                    "{} holds sandboxes; give a backup that has none, or leave out --from",
                    backup.display()
                );
            }
            None => note("setting up a server, which downloads Debian; --from saves this"),
        }
        server.start(server::Standbys::On).await?;

        let mut report = Report::new(host::Host::describe(&server.api.node().await?));
        let mut out = std::io::stdout();
        if !json {
            writeln!(out, "{}", report.heading())?;
        }
        let mut run = Run::new(server, scratch.path(), self.counts);
        for group in self.chosen() {
            note(&format!("measuring {}", group.name()));
            let rows = run.measure(group).await;
            let rows = rows.unwrap_or_else(|error| vec![Row::failed(&group.name(), &error)]);
            if !json {
                rows.iter().try_for_each(|row| write!(out, "{row}"))?;
            }
            report.rows.extend(rows);
        }
        if json {
            writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
        }
        let failed = report.failures();
        ensure!(failed.is_empty(), "{} failed{}", failed.join(", "), run.server.last_words());
        Ok(())
    }

    fn chosen(&self) -> impl Iterator<Item = Group> {
        Group::value_variants().iter().copied().filter(|group| match self.groups[..] {
            [] => ![Group::Neighbours, Group::Soak].contains(group),
            _ => self.groups.contains(group),
        })
    }
}

fn note(progress: &str) {
    let _ = writeln!(std::io::stderr(), "warren: {progress}");
}
