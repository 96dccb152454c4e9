//! Fork until every copy has answered, against as many floors started at once.

use anyhow::Result;
use futures_util::future::{join_all, try_join_all};
use serde_json::json;

use super::{Run, timed};
use crate::api::{checkpoint_of, ids_of};
use crate::floor::{Floor, FloorVm};
use crate::report::{Row, Target};

pub(super) async fn measure(run: &Run<'_>) -> Result<Vec<Row>> {
    let (server, api, count) = (&run.server, &run.server.api, run.counts.forks);
    let parent = api.create_and_run().await?;
    let fork = async || {
        let copies =
            ids_of(&api.act(&parent, "fork", json!({"count": count})).await?["sandboxes"])?;
        try_join_all(copies.iter().map(|copy| api.run_true(copy))).await?;
        Ok(copies)
    };

    let (mut ours, mut floors) = (Vec::new(), Vec::new());
    for _ in 0..run.counts.samples.div_ceil(4) {
        server.settle().await?;
        let (took, copies) = timed(fork()).await?;
        ours.push(took);
        let checkpoint = checkpoint_of(&api.get(&["sandboxes", &parent]).await?)?;
        let floor = Floor::of(server, &checkpoint).await?;
        try_join_all(copies.iter().map(|copy| api.delete(copy))).await?;

        let prepared = try_join_all((0..count).map(|_| floor.prepare())).await?;
        server.settle().await?;
        let starts = prepared.into_iter().map(|prepared| floor.start(prepared));
        let (took, vms) = timed(try_join_all(starts)).await?;
        floors.push(took);
        join_all(vms.into_iter().map(FloorVm::end)).await;
    }
    let row = Row::new("fork", "ms", &ours);
    Ok(vec![row.against(&format!("{count} floors"), &floors, Target::ratio(1.25, 1.0))])
}
