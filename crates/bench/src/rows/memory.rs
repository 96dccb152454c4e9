//! Host memory for each idle sandbox, against the floor's.
//!
//! Memory is measured for the whole host, since much of a jail's cost is kernel memory that belongs
//! to no process. Anything else that starts or ends meanwhile is counted too.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::Run;
use crate::floor::{Floor, FloorVm};
use crate::host;
use crate::report::{Row, Target};

/// The fields of `/proc/meminfo` that the kernel cannot reclaim, so not the page cache.
const HELD: &[&str] =
    &["AnonPages", "Shmem", "SUnreclaim", "PageTables", "SecPageTables", "Percpu", "VmallocUsed"];
const STEADY_MIB: f64 = 1.0;
const STEADY_TRIES: u32 = 10;

pub(super) async fn measure(run: &Run<'_>) -> Result<Vec<Row>> {
    let (server, count) = (&run.server, run.counts.sandboxes);
    let floor = Floor::of(server, &server.template_boot().await?).await?;
    floor.sample().await?;

    let (floors, vms) =
        memory_for_each(count, async || floor.start(floor.prepare().await?).await).await?;
    join_all(vms.into_iter().map(FloorVm::end)).await;
    let (ours, _) = memory_for_each(count, async || server.api.create_and_run().await).await?;
    let row = Row::new("memory", "MiB", &[ours]);
    Ok(vec![row.against("floor", &[floors], Target::excess(3.0, 1.0))])
}

async fn memory_for_each<T>(
    count: u32,
    start: impl AsyncFn() -> Result<T>,
) -> Result<(f64, Vec<T>)> {
    let before = steady_mib().await?;
    let starts = stream::iter(0..count).map(|_| start());
    let started = starts.buffer_unordered(host::cpus()).try_collect().await?;
    Ok(((steady_mib().await? - before) / f64::from(count), started))
}

/// The kernel frees namespaces and cgroups some time after their last process has gone.
async fn steady_mib() -> Result<f64> {
    let mut last = host::sum_mib("/proc/meminfo", HELD)?;
    for _ in 0..STEADY_TRIES {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let now = host::sum_mib("/proc/meminfo", HELD)?;
        if (now - std::mem::replace(&mut last, now)).abs() < STEADY_MIB {
            break;
        }
    }
    Ok(last)
}
