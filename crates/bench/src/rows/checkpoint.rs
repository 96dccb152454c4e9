//! A checkpoint on Firecracker, with 10 MiB of memory changed since the last.

use anyhow::{Result, ensure};
use reqwest::{Client, Method};
use serde_json::{Value, json};

use super::{Run, timed};
use crate::api::TIMEOUT;
use crate::floor::Floor;
use crate::host;
use crate::report::{Row, Target, millis};
use crate::server::Server;
use crate::witness::Witness;

const CHANGED_MIB: u32 = 10;
const LARGE_MIB: u32 = 4096;
const SMALL_MIB: u32 = 512;

/// A sandbox whose first checkpoint has been taken.
struct Subject<'a> {
    server: &'a Server,
    sandbox: String,
    witness: Witness,
    first_checkpoint: String,
}

impl<'a> Subject<'a> {
    async fn new(server: &'a Server, options: Value) -> Result<Self> {
        let sandbox = server.api.create_with(options).await?;
        let witness = Witness::start(server, &sandbox, CHANGED_MIB).await?;
        let first_checkpoint = server.api.checkpoint(&sandbox).await?;
        Ok(Self { server, sandbox, witness, first_checkpoint })
    }

    /// Changes the memory, and times the next checkpoint whole.
    async fn sample(&mut self) -> Result<f64> {
        self.witness.change_heap().await?;
        self.server.settle().await?;
        Ok(timed(self.server.api.checkpoint(&self.sandbox)).await?.0)
    }
}

pub(super) async fn stall(run: &Run<'_>) -> Result<Vec<Row>> {
    let server = &run.server;
    let mut subject = Subject::new(server, json!({})).await?;
    let floor = Floor::of(server, &subject.first_checkpoint).await?;
    let bare = floor.start(floor.prepare().await?).await?;
    let mut bare_witness = Witness::connect(&bare.vm.network).await?;
    let firecracker = BareApi::of_process(bare.vm.process.pid())?;

    let (mut ours, mut bares) = (Vec::new(), Vec::new());
    for _ in 0..=run.counts.samples {
        subject.witness.change_heap().await?;
        server.settle().await?;
        let checkpoint = async { server.api.checkpoint(&subject.sandbox).await.map(drop) };
        ours.push(millis(subject.witness.longest_stall(checkpoint).await?));

        bare_witness.change_heap().await?;
        server.settle().await?;
        bares.push(millis(bare_witness.longest_stall(firecracker.diff_snapshot()).await?));
        firecracker.remove_snapshot()?;
    }
    bare.end().await;
    let row = Row::new("stall", "ms", &ours[1..]);
    Ok(vec![row.against("bare diff snapshot", &bares[1..], Target::ratio(1.3, 1.0))])
}

/// Compares one sandbox's late checkpoints with the second checkpoints of new sandboxes.
pub(super) async fn generations(run: &Run<'_>) -> Result<Vec<Row>> {
    let mut old = Subject::new(&run.server, json!({})).await?;
    for _ in 2..run.counts.generations {
        old.sample().await?;
    }
    let (mut late, mut early) = (Vec::new(), Vec::new());
    for _ in 0..run.counts.samples {
        let mut young = Subject::new(&run.server, json!({})).await?;
        early.push(young.sample().await?);
        run.server.api.delete(&young.sandbox).await?;
        late.push(old.sample().await?);
    }
    let row = Row::new("generations", "ms", &late);
    Ok(vec![row.against("generation 2", &early, Target::ratio(1.5, 1.1))])
}

pub(super) async fn size(run: &Run<'_>) -> Result<Vec<Row>> {
    if host::memory_mib() < LARGE_MIB.into() {
        return Ok(vec![Row::skipped("size", "the host has less than 4 GiB of memory")]);
    }
    let mut large = Subject::new(&run.server, json!({"memory_mib": LARGE_MIB})).await?;
    let mut small = Subject::new(&run.server, json!({"memory_mib": SMALL_MIB})).await?;
    let (mut larges, mut smalls) = (Vec::new(), Vec::new());
    for _ in 0..=run.counts.samples {
        larges.push(large.sample().await?);
        smalls.push(small.sample().await?);
    }
    let row = Row::new("size", "ms", &larges[1..]);
    Ok(vec![row.against("512 MiB guest", &smalls[1..], Target::ratio(2.0, 1.1))])
}

/// A client for a floor VM's Firecracker API, which uses none of Warren's code.
struct BareApi {
    client: Client,
    directory: String,
}

impl BareApi {
    /// On a tmpfs, like Warren's own snapshots.
    const MEMORY: &'static str = "snapshots/memory";
    const STATE: &'static str = "snapshots/state";

    fn of_process(pid: i32) -> Result<Self> {
        let directory = format!("/proc/{pid}/cwd");
        let client = Client::builder().unix_socket(format!("{directory}/api.sock"));
        Ok(Self { client: client.tls_certs_only([]).timeout(TIMEOUT).build()?, directory })
    }

    async fn diff_snapshot(&self) -> Result<()> {
        let snapshot = json!({"snapshot_type": "Diff", "mem_file_path": Self::MEMORY, "snapshot_path": Self::STATE});
        for (method, path, body) in [
            (Method::PATCH, "vm", json!({"state": "Paused"})),
            (Method::PUT, "snapshot/create", snapshot),
            (Method::PATCH, "vm", json!({"state": "Resumed"})),
        ] {
            let request = self.client.request(method, format!("http://localhost/{path}"));
            let reply = request.json(&body).send().await?;
            ensure!(reply.status().is_success(), "Firecracker said {}", reply.text().await?);
        }
        Ok(())
    }

    fn remove_snapshot(&self) -> std::io::Result<()> {
        let remove = |file| std::fs::remove_file(format!("{}/{file}", self.directory));
        [Self::MEMORY, Self::STATE].into_iter().try_for_each(remove)
    }
}
