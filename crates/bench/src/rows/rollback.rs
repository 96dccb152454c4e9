//! Rollback to the newest explicit checkpoint, of a sandbox in which a workload runs.

use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::json;
use warren_vmm::Network;

use super::{Run, launches_since, timed};
use crate::containers::{Restores, Runtime};
use crate::report::{Row, Target, millis};
use crate::server::{Server, Standbys};
use crate::witness::Witness;

pub(super) async fn measure(run: &mut Run<'_>) -> Result<Vec<Row>> {
    let (server, api) = (&run.server, &run.server.api);
    let mut runc = Runtime::new("runc", server, run.scratch).await?;
    let mut runsc = Restores::new(server, run.scratch).await?;
    let sandbox = api.create_and_run().await?;
    Witness::start(server, &sandbox, 0).await?;
    let mut checkpoints = Vec::new();
    for _ in 0..run.counts.samples {
        api.run_true(&sandbox).await?;
        server.settle().await?;
        checkpoints.push(timed(api.checkpoint(&sandbox)).await?.0);
    }
    let checkpoint = api.checkpoint(&sandbox).await?;

    // Gives the times until the operation returns and until a command's output is back. It then
    // waits for the state that it has left to be saved, so that this slows no other sample.
    let roll_back = async |server: &Server, runs_command: bool| {
        let (api, began) = (&server.api, Instant::now());
        let rolled_back = api.act(&sandbox, "rollback", json!({"checkpoint": checkpoint})).await?;
        let until_ended = millis(began.elapsed());
        if runs_command {
            api.run_true(&sandbox).await?;
        }
        let until_output = millis(began.elapsed());
        let kept = rolled_back["kept_checkpoint_id"].as_str().context("nothing was kept")?;
        api.get(&["checkpoints", kept]).await?;
        server.settle().await.map(|()| (until_ended, until_output))
    };
    server.settle().await?;
    roll_back(server, true).await?;

    let (mut answers, mut running) = (Vec::new(), Vec::new());
    let at_first = api.node().await?;
    for _ in 0..run.counts.samples {
        runc.sample()?;
        runsc.sample()?;
        server.settle().await?;
        answers.push(roll_back(server, true).await?);
        let standby =
            server.vms().find(|vm| vm.standby && vm.memory_base.as_ref() == Some(&checkpoint));
        // The workload is probed directly, through the standby's tap.
        if let Some(standby) = standby {
            let network = Network::of_process(standby.pid)?;
            let probe = timed(Witness::connect(&network));
            running.push(tokio::try_join!(roll_back(server, false), probe)?.1.0);
        }
    }
    let launches = launches_since(server, &at_first).await?;

    run.server.start(Standbys::Off).await?;
    let server = &run.server;
    server.api.act(&sandbox, "resume", json!({})).await?;
    server.settle().await?;
    let (mut missed, at_first) = (Vec::new(), server.api.node().await?);
    for _ in 0..run.counts.samples {
        missed.push(roll_back(server, false).await?.0);
    }
    let misses = launches_since(server, &at_first).await?;

    let (ended, output): (Vec<_>, Vec<_>) = answers.into_iter().unzip();
    let row = |name, samples: &[f64]| Row::new(name, "ms", samples).with_standbys(launches);
    let output = runsc.compare_restore(row("rollback-output", &output), Target::ratio(0.5, None));
    let checkpoints = Row::new("checkpoint", "ms", &checkpoints);
    Ok(vec![
        runsc.compare_checkpoint(checkpoints, Target::ratio(None, 1.0)),
        runc.compare(row("rollback-ended", &ended), Target::ratio(0.5, 0.2)),
        runc.compare(output, Target::ratio(None, 1.0)),
        runc.compare(row("rollback-running", &running), Target::ratio(0.5, 0.2)),
        Row::new("rollback-ended-miss", "ms", &missed).with_standbys(misses),
    ])
}
