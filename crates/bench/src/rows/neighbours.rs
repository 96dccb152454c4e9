//! One project's create, exec and checkpoint beside another that misbehaves, against a quiet host.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::future::{join_all, try_join_all};
use serde_json::json;
use tokio::time::sleep;

use super::{Run, timed};
use crate::api::{Api, ids_of};
use crate::report::{Row, Target};

/// The gap between samples, quiet or busy. It is fixed, since a busy host never settles.
const PAUSE: Duration = Duration::from_secs(2);
/// Each of these counts meets or exceeds a project's concurrency limit for that kind of work.
const HUNG_GUESTS: usize = 4;
const HUNG_LAUNCHES: usize = 9;
const STALLED_DOWNLOADS: usize = 4;
const BUILDS: usize = 5;
const FORKS: u32 = 3;

const HANG: &str = "sleep 1; echo 0 >/sys/class/net/eth0/flags";
const WRITE: &str =
    "while :; do dd if=/dev/zero of=/var/tmp/noise bs=1M count=512 conv=fsync; done";

pub(super) async fn measure(run: &Run<'_>) -> Result<Vec<Row>> {
    let (api, count) = (&run.server.api, run.counts.samples);
    let resident = api.create_and_run().await?;
    samples(api, &resident, 1).await?;
    let quiet = samples(api, &resident, count).await?;

    let neighbour = api.in_new_project("neighbour").await?;
    let noise = Noise::prepare(&neighbour).await?;
    let beside = tokio::select! {
        beside = samples(api, &resident, count) => beside,
        Err(error) = noise.go_on(&neighbour) => Err(error.context("the neighbour's own work failed")),
    };
    noise.end(&neighbour).await?;

    let names = ["neighbours-create", "neighbours-exec", "neighbours-checkpoint"];
    let rows = names.into_iter().zip(beside?).zip(quiet).map(|((name, beside), quiet)| {
        Row::new(name, "ms", &beside).tail_against(
            "a quiet host, at p90",
            &quiet,
            Target::ratio(3.0, 1.5),
        )
    });
    Ok(rows.collect())
}

/// Times a create until its first output, a command, and a checkpoint. Stops at the first error.
async fn samples(api: &Api, resident: &str, count: u32) -> Result<[Vec<f64>; 3]> {
    let [mut creates, mut execs, mut checkpoints] = [const { Vec::new() }; 3];
    for _ in 0..count {
        sleep(PAUSE).await;
        execs.push(timed(api.run_true(resident)).await?.0);
        checkpoints.push(timed(api.checkpoint(resident)).await?.0);
        let (took, created) = timed(api.create_and_run()).await?;
        creates.push(took);
        api.delete(&created).await?;
    }
    Ok([creates, execs, checkpoints])
}

struct Noise {
    hung: Vec<String>,
    /// A checkpoint of a guest that hangs.
    hung_checkpoint: String,
    parent: String,
    builds: Vec<String>,
    _downloads: Vec<reqwest::Response>,
}

impl Noise {
    async fn prepare(api: &Api) -> Result<Self> {
        let hung = try_join_all((0..HUNG_GUESTS).map(|_| api.create())).await?;
        try_join_all(hung.iter().map(|sandbox| api.start_as_root(sandbox, HANG))).await?;
        let (parent, writer) = (api.create().await?, api.create().await?);
        let saved = api.checkpoint(&parent).await?;
        let _downloads =
            try_join_all((0..STALLED_DOWNLOADS).map(|_| api.open_archive(&parent, &saved, "/usr")))
                .await?;
        let builds = (0..BUILDS).map(|number| {
            let dockerfile = format!("FROM base\nRUN sleep {}", 3600 + number);
            api.begin(&["templates"], json!({"name": "noise", "dockerfile": dockerfile}))
        });
        let builds = try_join_all(builds).await?;
        sleep(PAUSE).await;
        let hung_checkpoint = api.checkpoint(hung.first().context("no guest hangs")?).await?;
        api.start_as_root(&writer, WRITE).await?;
        Ok(Self { hung, hung_checkpoint, parent, builds, _downloads })
    }

    async fn go_on(&self, api: &Api) -> Result<Infallible> {
        let saving = self.hung.iter().map(|sandbox| repeat(|| api.checkpoint(sandbox)));
        let launching = (0..HUNG_LAUNCHES).map(|_| async {
            // Each launch fails eventually, since its guest never answers.
            while api.create_with(json!({"checkpoint": self.hung_checkpoint})).await.is_err() {
                sleep(PAUSE).await;
            }
        });
        let forking = repeat(|| async {
            let forked = api.act(&self.parent, "fork", json!({"count": FORKS})).await?;
            try_join_all(ids_of(&forked["sandboxes"])?.iter().map(|copy| api.delete(copy))).await
        });
        tokio::select! {
            Err(error) = try_join_all(saving) => Err(error),
            Err(error) = forking => Err(error),
            _ = join_all(launching) => bail!("its guests did not hang"),
        }
    }

    /// Deleting the neighbour's sandboxes waits for their pending operations.
    async fn end(self, api: &Api) -> Result<()> {
        for build in &self.builds {
            api.begin(&["templates", "builds", build, "cancel"], json!({})).await?;
        }
        drop(self);
        api.delete_all().await
    }
}

async fn repeat<T, Work: Future<Output = Result<T>>>(
    work: impl Fn() -> Work,
) -> Result<Infallible> {
    loop {
        work().await?;
    }
}
