//! A command through the API, against the same call made straight to the same agent.

use anyhow::Result;
use warren_vmm::Network;

use super::{Run, timed};
use crate::agent;
use crate::report::{Row, Target};

pub(super) async fn measure(run: &Run<'_>) -> Result<Vec<Row>> {
    let (server, api) = (&run.server, &run.server.api);
    let (sandbox, user) = (api.create_and_run().await?, api.default_user().await?);
    server.settle().await?;
    let network = Network::of_process(server.vm_of(&sandbox)?.pid)?;

    let (mut ours, mut direct) = (Vec::new(), Vec::new());
    for _ in 0..=5 * run.counts.samples {
        ours.push(timed(api.run_true(&sandbox)).await?.0);
        direct.push(timed(agent::run_true(&network, &user)).await?.0);
    }
    let row = Row::new("exec", "ms", &ours[1..]);
    Ok(vec![row.against("straight to the agent", &direct[1..], Target::ratio(1.15, 1.05))])
}
