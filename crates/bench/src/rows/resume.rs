//! Resume to first output, with the checkpoint's pages in the page cache and not.

use anyhow::Result;
use serde_json::json;

use super::{Run, timed};
use crate::floor::Floor;
use crate::report::{Row, Target};
use crate::server::Server;
use crate::witness::Witness;

const HEAP_MIB: u32 = 64;
const LARGE_HEAP_MIB: u32 = 1024;

pub(super) async fn measure(run: &Run<'_>) -> Result<Vec<Row>> {
    let (server, api) = (&run.server, &run.server.api);
    let sandbox = api.create_and_run().await?;
    Witness::start(server, &sandbox, HEAP_MIB).await?;

    let (mut cached, mut uncached, mut floors) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..=run.counts.samples {
        let checkpoint = api.pause(&sandbox).await?;
        // A checkpoint's unpacked pages stay cached for as long as any VM of it runs.
        let sibling = api.create_with(json!({"checkpoint": checkpoint})).await?;
        let floor = Floor::of(server, &checkpoint).await?;
        server.settle().await?;
        floors.push(floor.sample().await?);
        server.settle().await?;
        cached.push(timed(resume(server, &sandbox)).await?.0);
        api.delete(&sibling).await?;
        drop(floor);

        api.pause(&sandbox).await?;
        server.settle().await?;
        uncached.push(timed(resume(server, &sandbox)).await?.0);
    }
    let row = |name, samples: &[f64], target| {
        Row::new(name, "ms", &samples[1..]).against("floor", &floors[1..], target)
    };
    Ok(vec![
        row("resume-cached", &cached, Target::ratio(1.25, 1.05)),
        row("resume-uncached", &uncached, Target::ratio(1.5, 1.1)),
    ])
}

/// Both guests have the same size, and differ only in how much of it they hold.
pub(super) async fn large_heap(run: &Run<'_>) -> Result<Vec<Row>> {
    let (server, api) = (&run.server, &run.server.api);
    let mut subjects = Vec::new();
    for heap_mib in [LARGE_HEAP_MIB, HEAP_MIB] {
        let sandbox = api.create_with(json!({"memory_mib": 2 * LARGE_HEAP_MIB})).await?;
        Witness::start(server, &sandbox, heap_mib).await?;
        api.pause(&sandbox).await?;
        subjects.push((sandbox, Vec::new()));
    }
    for _ in 0..=run.counts.samples {
        for (sandbox, samples) in &mut subjects {
            server.settle().await?;
            samples.push(timed(resume(server, sandbox)).await?.0);
            api.pause(sandbox).await?;
        }
    }
    let row = Row::new("resume-large", "ms", &subjects[0].1[1..]);
    Ok(vec![row.against("64 MiB heap", &subjects[1].1[1..], Target::ratio(1.5, 1.1))])
}

async fn resume(server: &Server, sandbox: &str) -> Result<()> {
    server.api.act(sandbox, "resume", json!({})).await?;
    server.api.run_true(sandbox).await
}
