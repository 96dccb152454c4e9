//! Host memory for idle sandboxes and for forks that share a heap, against the floor's.
//!
//! Memory is measured for the whole host, since much of a jail's cost is kernel memory that belongs
//! to no process. Anything else that starts or ends meanwhile is counted too.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use warren_vmm::Network;

use super::Run;
use crate::api::ids_of;
use crate::floor::{Floor, FloorVm};
use crate::host;
use crate::report::{Row, Target};
use crate::witness::Witness;

/// The fields of `/proc/meminfo` that the kernel cannot reclaim, so not the page cache.
const HELD: &[&str] =
    &["AnonPages", "Shmem", "SUnreclaim", "PageTables", "SecPageTables", "Percpu", "VmallocUsed"];
const SHARED_HEAP_MIB: u32 = 256;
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

/// What forks take once each has read the whole heap, beyond as many floors that have read none of
/// it. Here the page cache counts too, as far as it is mapped.
pub(super) async fn of_forks(run: &Run<'_>) -> Result<Vec<Row>> {
    let (server, api, count) = (&run.server, &run.server.api, run.counts.forks);
    let fields = &[HELD, &["Mapped"]].concat();
    let parent = api.create().await?;
    Witness::start(server, &parent, SHARED_HEAP_MIB).await?;
    let floor = Floor::of(server, &api.pause(&parent).await?).await?;

    let (before, mut vms) = (steady_mib(fields).await?, Vec::new());
    for _ in 0..count {
        vms.push(floor.start(floor.prepare().await?).await?);
    }
    let floors = steady_mib(fields).await? - before;
    join_all(vms.into_iter().map(FloorVm::end)).await;

    let before = steady_mib(fields).await?;
    let copies = ids_of(&api.act(&parent, "fork", json!({"count": count})).await?["sandboxes"])?;
    let read_heap = async |copy: &String| {
        api.run_true(copy).await?;
        Witness::connect(&Network::of_process(server.vm_of(copy)?.pid)?).await?.read_heap().await
    };
    let readers = stream::iter(&copies).map(read_heap);
    readers.buffer_unordered(host::cpus()).try_collect::<()>().await?;
    server.settle().await?;
    let row = Row::new("fork-memory", "MiB", &[steady_mib(fields).await? - before - floors]);
    Ok(vec![row.against("the heap", &[SHARED_HEAP_MIB.into()], Target::ratio(1.5, 1.1))])
}

async fn memory_for_each<T>(
    count: u32,
    start: impl AsyncFn() -> Result<T>,
) -> Result<(f64, Vec<T>)> {
    let before = steady_mib(HELD).await?;
    let starts = stream::iter(0..count).map(|_| start());
    let started = starts.buffer_unordered(host::cpus()).try_collect().await?;
    Ok(((steady_mib(HELD).await? - before) / f64::from(count), started))
}

/// The kernel frees namespaces and cgroups some time after their last process has gone.
async fn steady_mib(fields: &[&str]) -> Result<f64> {
    let mut last = host::sum_mib("/proc/meminfo", fields)?;
    for _ in 0..STEADY_TRIES {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let now = host::sum_mib("/proc/meminfo", fields)?;
        if (now - std::mem::replace(&mut last, now)).abs() < STEADY_MIB {
            break;
        }
    }
    Ok(last)
}
