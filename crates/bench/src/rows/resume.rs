//! Resume to first output, with the checkpoint's flat memory image cached and not.

use anyhow::Result;
use serde_json::json;

use super::{Run, timed};
use crate::floor::Floor;
use crate::report::{Row, Target};
use crate::scratch::entries;
use crate::server::Server;
use crate::witness::Witness;

const HEAP_MIB: u32 = 64;

pub(super) async fn measure(run: &Run<'_>) -> Result<Vec<Row>> {
    let (server, api) = (&run.server, &run.server.api);
    let sandbox = api.create_and_run().await?;
    Witness::start(server, &sandbox, HEAP_MIB).await?;
    let resume = async || {
        api.act(&sandbox, "resume", json!({})).await?;
        api.run_true(&sandbox).await
    };

    let (mut cached, mut uncached, mut floors) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..=run.counts.samples {
        let checkpoint = api.pause(&sandbox).await?;
        // A launch builds the memory image. Under QEMU it stays cached only while that VM runs.
        let sibling = api.create_with(json!({"checkpoint": checkpoint})).await?;
        let floor = Floor::of(server, &checkpoint).await?;
        server.settle().await?;
        floors.push(floor.sample().await?);
        server.settle().await?;
        cached.push(timed(resume()).await?.0);
        api.delete(&sibling).await?;
        drop(floor);

        let checkpoint = api.pause(&sandbox).await?;
        server.settle().await?;
        evict(server, &checkpoint)?;
        uncached.push(timed(resume()).await?.0);
    }
    let row = |name, samples: &[f64], target| {
        Row::new(name, "ms", &samples[1..]).against("floor", &floors[1..], target)
    };
    Ok(vec![
        row("resume-cached", &cached, Target::ratio(1.25, 1.05)),
        row("resume-uncached", &uncached, Target::ratio(2.5, 1.5)),
    ])
}

fn evict(server: &Server, checkpoint: &str) -> Result<()> {
    for cache in entries(&server.store().join("cache")) {
        let image = cache.join(format!("{checkpoint}.memory"));
        if image.exists() {
            std::fs::remove_file(image)?;
        }
    }
    Ok(())
}
