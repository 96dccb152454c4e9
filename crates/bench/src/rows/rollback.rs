//! Rollback to the newest explicit checkpoint.
//!
//! The workload runs again well before the operation ends, since the operation also saves the state
//! that it replaces. So the workload is probed directly, through the standby's tap.

use anyhow::Result;
use serde_json::json;
use warren_vmm::Network;

use super::{Run, launches_since, timed};
use crate::containers::Runtime;
use crate::report::{Row, Target};
use crate::server::{Server, Standbys};
use crate::witness::Witness;

pub(super) async fn measure(run: &mut Run<'_>) -> Result<Vec<Row>> {
    let (server, api) = (&run.server, &run.server.api);
    let mut runc = Runtime::new("runc", server, run.scratch).await?;
    let sandbox = api.create_and_run().await?;
    Witness::start(server, &sandbox, 0).await?;
    let checkpoint = api.checkpoint(&sandbox).await?;
    let roll_back = async |server: &Server| {
        let body = json!({"checkpoint": checkpoint});
        anyhow::Ok(timed(server.api.act(&sandbox, "rollback", body)).await?.0)
    };
    server.settle().await?;
    roll_back(server).await?;

    let (mut running, mut ended) = (Vec::new(), Vec::new());
    let at_first = api.node().await?;
    for _ in 0..run.counts.samples {
        server.settle().await?;
        runc.sample()?;
        server.settle().await?;
        let standby =
            server.vms().find(|vm| vm.standby && vm.memory_base.as_ref() == Some(&checkpoint));
        let Some(standby) = standby else {
            roll_back(server).await?;
            continue;
        };
        let network = Network::of_process(standby.pid)?;
        let (until_ended, (until_running, _)) =
            tokio::try_join!(roll_back(server), timed(Witness::connect(&network)))?;
        running.push(until_running);
        ended.push(until_ended);
    }
    let launches = launches_since(server, &at_first).await?;

    run.server.start(Standbys::Off).await?;
    let server = &run.server;
    server.api.act(&sandbox, "resume", json!({})).await?;
    let (mut missed, at_first) = (Vec::new(), server.api.node().await?);
    for _ in 0..run.counts.samples {
        server.settle().await?;
        missed.push(roll_back(server).await?);
    }
    let misses = launches_since(server, &at_first).await?;

    let running = Row::new("rollback-running", "ms", &running).with_standbys(launches);
    Ok(vec![
        runc.compare(running, Target::ratio(0.5, 0.2)),
        Row::new("rollback-ended", "ms", &ended).with_standbys(launches),
        Row::new("rollback-ended-miss", "ms", &missed).with_standbys(misses),
    ])
}
