//! Create: from a standby against containers, and without one against the floor.

use std::time::Instant;

use anyhow::Result;

use super::{Run, launches_since, timed};
use crate::containers::Runtime;
use crate::floor::Floor;
use crate::report::{Row, Target, millis};
use crate::server::Server;

pub(super) async fn from_standbys(run: &Run<'_>) -> Result<Vec<Row>> {
    let (server, api) = (&run.server, &run.server.api);
    let mut runc = Runtime::new("runc", server, run.scratch).await?;
    let mut runsc = Runtime::new("runsc", server, run.scratch).await?;
    // A template gets its standby pool on first use.
    sample(server).await?;

    let (mut running, mut output) = (Vec::new(), Vec::new());
    let at_first = api.node().await?;
    for _ in 0..run.counts.samples {
        server.settle().await?;
        let (before, began) = (api.node().await?, Instant::now());
        let (until_running, sandbox) = timed(api.create()).await?;
        api.run_true(&sandbox).await?;
        let until_output = millis(began.elapsed());
        if launches_since(server, &before).await?.hits > 0 {
            running.push(until_running);
            output.push(until_output);
        }
        api.delete(&sandbox).await?;
        for runtime in [&mut runc, &mut runsc] {
            server.settle().await?;
            runtime.sample()?;
        }
    }

    let launches = launches_since(server, &at_first).await?;
    let running = Row::new("create-running", "ms", &running).with_standbys(launches);
    let output = Row::new("create-output", "ms", &output).with_standbys(launches);
    let output = runsc.compare(output, Target::ratio(0.5, None));
    Ok(vec![
        runc.compare(running, Target::ratio(0.5, 0.1)),
        runc.compare(output, Target::ratio(1.8, 1.0)).with_tail(Target::ratio(1.5, None)),
    ])
}

pub(super) async fn without_standbys(run: &Run<'_>) -> Result<Vec<Row>> {
    let server = &run.server;
    let floor = Floor::of(server, &server.template_boot().await?).await?;
    floor.sample().await?;

    let (mut ours, mut floors) = (Vec::new(), Vec::new());
    let at_first = server.api.node().await?;
    for _ in 0..run.counts.samples {
        ours.push(sample(server).await?);
        server.settle().await?;
        floors.push(floor.sample().await?);
    }
    let row = Row::new("create-miss", "ms", &ours)
        .with_standbys(launches_since(server, &at_first).await?)
        .against("floor", &floors, Target::ratio(1.25, 1.0));
    Ok(vec![row])
}

/// The milliseconds from a create to its first command's output.
pub(super) async fn sample(server: &Server) -> Result<f64> {
    server.settle().await?;
    let (took, sandbox) = timed(server.api.create_and_run()).await?;
    server.api.delete(&sandbox).await.map(|()| took)
}
