//! Many sandboxes at once, then many short-lived ones. Reports errors and resource growth.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use futures_util::{StreamExt, stream};

use super::{Run, launches_since, timed};
use crate::host;
use crate::report::{Row, Target};
use crate::scratch::entries;
use crate::server::Server;

/// The server's garbage collector runs at most once a second.
const COLLECTION_TIME: Duration = Duration::from_secs(2);

pub(super) async fn measure(run: &Run<'_>) -> Result<Vec<Row>> {
    let (server, api, counts) = (&run.server, &run.server.api, run.counts);
    let clients = counts.clients as usize;
    server.template_boot().await?;

    // Each sandbox runs a second command once all of them are running.
    let creates = stream::iter(0..counts.sandboxes).map(|_| api.create_and_run());
    let created: Vec<_> = creates.buffer_unordered(clients).collect().await;
    let answers = stream::iter(created).then(async |sandbox| timed(api.run_true(&sandbox?)).await);
    let at_once = summarise("soak-at-once", answers.collect().await);
    api.delete_all().await?;

    let cycle = async || api.delete(&api.create_and_run().await?).await;
    let cycles = async |count| -> Vec<_> {
        stream::iter(0..count).map(|_| timed(cycle())).buffer_unordered(clients).collect().await
    };
    // This fills the pools of connections, threads and standbys, which are bounded.
    cycles(counts.clients).await.into_iter().collect::<Result<Vec<_>>>()?;
    let (before, at_first) = (holdings(server).await?, api.node().await?);
    let cycled = summarise("soak-cycle", cycles(counts.cycles).await);
    let mut rows = vec![at_once, cycled.with_standbys(launches_since(server, &at_first).await?)];
    for (after, before) in holdings(server).await?.into_iter().zip(before) {
        let row = Row::new(after.name, after.unit, &[after.amount]);
        rows.push(row.against("before", &[before.amount], Target::excess(after.growth, None)));
    }
    Ok(rows)
}

fn summarise(name: &str, outcomes: Vec<Result<(f64, ())>>) -> Row {
    let times: Vec<_> = outcomes.iter().flatten().map(|(took, ())| *took).collect();
    let (errors, total) = (outcomes.len() - times.len(), outcomes.len());
    let first = outcomes.into_iter().find_map(Result::err);
    let error = first.map(|first| format!("{errors} errors in {total}; the first: {first:#}"));
    Row::new(name, "ms", &times).with_error(error)
}

struct Holding {
    name: &'static str,
    unit: &'static str,
    amount: f64,
    /// The most by which `amount` may grow over the run.
    growth: Option<f64>,
}

async fn holdings(server: &Server) -> Result<[Holding; 4]> {
    tokio::time::sleep(COLLECTION_TIME).await;
    server.settle().await?;
    let process = format!("/proc/{}", server.pid()?);
    let descriptors = entries(&Path::new(&process).join("fd")).len() as f64;
    let memory = host::sum_mib(&format!("{process}/status"), &["RssAnon"])?;
    let database = ["warren.db", "warren.db-wal"].map(|file| size_mib(&server.path().join(file)));
    let holding = |name, unit, amount, growth| Holding { name, unit, amount, growth };
    Ok([
        holding("soak-descriptors", "open", descriptors, Some(0.0)),
        holding("soak-memory", "MiB", memory, Some(0.0)),
        holding("soak-store", "MiB", size_mib(&server.store()).round(), Some(0.0)),
        // Operations are kept for a day, and usage for good.
        holding("soak-database", "MiB", database.iter().sum(), None),
    ])
}

/// The space allocated under `path`. A block that files share counts once for each file.
fn size_mib(path: &Path) -> f64 {
    match path.symlink_metadata() {
        Ok(folder) if folder.is_dir() => entries(path).iter().map(|file| size_mib(file)).sum(),
        file => file.map_or(0.0, |file| file.blocks() as f64 / 2048.0),
    }
}
