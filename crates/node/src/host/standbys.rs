//! Standbys: VMs launched ahead of need, warmed, and stopped with their workload still frozen.
//!
//! There is a pool for each checkpoint that is likely to be launched next: a template in use,
//! another checkpoint in repeated use, or a running sandbox's newest explicit one. A standby is
//! used once, and is only ever a cache: everything works without it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use warren_model::{CheckpointId, HOST_PROJECT, ProjectId, Result, SandboxId, Size};
use warren_node_api::{Contents, StandbyCounts};
use warren_protocol::Purpose;
use warren_vmm::Process;

use super::Host;
use super::launch::{launch_afresh, launch_unless, wake};
use super::machine::{COMMON_PROGRAMS, RealMachine};
use crate::errors::Explain;
use crate::machines::{Launch, Machine, Role};

/// A generous guess at a warmed VM's private memory.
const STANDBY_MIB: u64 = 128;
/// A pool grows by one at each miss, up to this many for each of the host's CPUs.
const DEPTH_PER_CPU: usize = 2;
/// How many checkpoints' launches are remembered.
const POOLS_KEPT: usize = 1024;
/// Leaves the CPU to the new sandbox's first command.
const REFILL_DELAY: Duration = Duration::from_millis(250);
/// No standby is made for a checkpoint that the next one follows at once.
const ROLLBACK_DELAY: Duration = Duration::from_secs(1);
/// A standby that takes longer than this to launch loses its permit to the next.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(10);
const UNUSED_LIMIT: Duration = Duration::from_secs(30 * 60);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Standbys {
    host: Arc<Host>,
    max_depth: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By checkpoint.
    pools: HashMap<CheckpointId, Pool>,
    hits: u64,
    misses: u64,
}

pub(super) struct Pool {
    ready: Vec<RealMachine>,
    /// The launches of standbys that are under way.
    starting: TaskTracker,
    closed: CancellationToken,
    depth: usize,
    last_used: Instant,
    /// Cloned by each launch under way, so that a fork's many count as one use.
    launching: Arc<()>,
    /// For a rollback pool, the sandbox that may be rolled back to this checkpoint.
    owner: Option<SandboxId>,
    /// The project whose permits the pool's launches take. For a template, the host's own.
    project: ProjectId,
}

/// One launch's use of a pool, with the standby that it took, if any.
struct Demand {
    pub standby: Option<RealMachine>,
    checkpoint: CheckpointId,
    repeated: bool,
    _launching: Arc<()>,
}

impl Pool {
    fn new() -> Self {
        Self {
            ready: Vec::new(),
            starting: TaskTracker::new(),
            closed: CancellationToken::new(),
            depth: 0,
            last_used: Instant::now(),
            launching: Arc::default(),
            owner: None,
            project: HOST_PROJECT.clone(),
        }
    }

    pub(super) fn is_for(&self, sandbox: &SandboxId) -> bool {
        self.owner.as_ref() == Some(sandbox)
    }

    fn reserved_mib(&self) -> u64 {
        self.depth as u64 * STANDBY_MIB
    }
}

impl Standbys {
    pub(super) fn new(host: Arc<Host>) -> Arc<Self> {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let standbys =
            Arc::new(Self { host, max_depth: DEPTH_PER_CPU * cpus, state: Mutex::default() });
        standbys.host.background.spawn(standbys.clone().retire_unused());
        standbys
    }

    /// Claims a standby if there is one, and launches a VM if not.
    pub(super) async fn launch(self: &Arc<Self>, launch: Launch<'_>) -> Result<RealMachine> {
        let host = &self.host;
        let (Role::Sandbox(..), Contents::DiskAndMemory) = (launch.role, launch.contents) else {
            return launch_afresh(host, launch).await;
        };
        host.thawed().await;
        host.note_use(launch.checkpoint);
        let mut demand = self.demand(launch.checkpoint);
        let claimed = claim(host, demand.standby.take(), launch).await;
        let hit = claimed.is_some();
        let machine = match claimed {
            Some(machine) => machine,
            None => launch_afresh(host, launch).await?,
        };
        self.refill_after(demand, hit, &machine);
        Ok(machine)
    }

    fn demand(&self, checkpoint: &CheckpointId) -> Demand {
        let mut state = self.state.lock();
        let known = state.pools.contains_key(checkpoint);
        let pool = state.pools.entry(checkpoint.clone()).or_insert_with(Pool::new);
        pool.last_used = Instant::now();
        let repeated = known && Arc::strong_count(&pool.launching) == 1;
        let (standby, _launching) = (pool.ready.pop(), pool.launching.clone());
        Demand { standby, checkpoint: checkpoint.clone(), repeated, _launching }
    }

    pub(crate) fn counts(&self) -> StandbyCounts {
        let state = self.state.lock();
        let sum = |count: fn(&Pool) -> usize| state.pools.values().map(count).sum::<usize>() as u64;
        let (ready, starting) = (sum(|pool| pool.ready.len()), sum(|pool| pool.starting.len()));
        StandbyCounts { ready, starting, hits: state.hits, misses: state.misses }
    }

    /// Ends the standbys of deleted checkpoints, which would otherwise keep them in the store.
    pub(crate) async fn end_of(self: &Arc<Self>, checkpoints: &[CheckpointId]) {
        self.end_where(|checkpoint, _| checkpoints.iter().any(|id| id == checkpoint)).await;
    }

    /// Refills the pool after a launch, and deepens it if it was found empty.
    fn refill_after(self: &Arc<Self>, demand: Demand, hit: bool, launched: &RealMachine) {
        let mut state = self.state.lock();
        *if hit { &mut state.hits } else { &mut state.misses } += 1;
        let Some(pool) =
            state.pools.get_mut(&demand.checkpoint).filter(|_| launched.memory_base.is_some())
        else {
            return;
        };
        // A rollback pool stays at depth 1, since a sandbox cannot be rolled back twice at once.
        if !hit && pool.owner.is_none() && (demand.repeated || launched.of_template) {
            pool.depth = (pool.depth + 1).min(self.max_depth);
            if !launched.of_template {
                pool.project = launched.share.project();
            }
        }
        self.refill(&mut state, &demand.checkpoint, REFILL_DELAY);
    }

    pub(super) fn stand_by_for_rollback(
        self: &Arc<Self>,
        project: &ProjectId,
        sandbox: &SandboxId,
        checkpoint: &CheckpointId,
    ) {
        let mut state = self.state.lock();
        for (_, earlier) in state.pools.extract_if(|_, pool| pool.is_for(sandbox)) {
            self.host.background.spawn(self.clone().end_pool(earlier));
        }
        let pool = state.pools.entry(checkpoint.clone()).or_insert_with(Pool::new);
        pool.depth = 1;
        (pool.owner, pool.project) = (Some(sandbox.clone()), project.clone());
        self.refill(&mut state, checkpoint, ROLLBACK_DELAY);
    }

    pub(super) async fn end_where(
        self: &Arc<Self>,
        unwanted: impl Fn(&CheckpointId, &Pool) -> bool,
    ) {
        let pools: Vec<_> = self
            .state
            .lock()
            .pools
            .extract_if(|checkpoint, pool| unwanted(checkpoint, pool))
            .collect();
        // In tasks of their own, so that a caller who is cancelled leaves no VM behind.
        join_all(
            pools
                .into_iter()
                .map(|(_, pool)| self.host.background.spawn(self.clone().end_pool(pool))),
        )
        .await;
    }

    /// Ends the pools that nobody uses or whose VMs have died, and all of them when the host is
    /// short of room.
    async fn retire_unused(self: Arc<Self>) {
        while self.host.closing.run_until_cancelled(sleep(SWEEP_INTERVAL)).await.is_some() {
            let crowded = self.host.check_room().is_err();
            let is_dead = |machine: &RealMachine| {
                machine.pager.iter().chain([&machine.vm.process]).any(Process::has_exited)
            };
            let broken = |pool: &Pool| pool.ready.iter().any(is_dead);
            self.end_where(|_, pool| {
                crowded || broken(pool) || pool.last_used.elapsed() > UNUSED_LIMIT
            })
            .await;
        }
    }

    /// Makes room for the checkpoint's pool at the cost of the least recently used, and fills it.
    fn refill(self: &Arc<Self>, state: &mut State, checkpoint: &CheckpointId, delay: Duration) {
        let budget_mib = self.host.standby_memory_mib;
        let Some(mut pool) = state.pools.remove(checkpoint) else { return };
        pool.depth = pool.depth.min((budget_mib / STANDBY_MIB) as usize);
        loop {
            let over_budget = state.pools.values().map(Pool::reserved_mib).sum::<u64>()
                + pool.reserved_mib()
                > budget_mib;
            let candidates = state.pools.iter().filter(|(_, other)| {
                state.pools.len() >= POOLS_KEPT || (over_budget && other.depth > 0)
            });
            // A project evicts its own pools first, and the templates' last.
            let rank = |other: &Pool| {
                (other.project != pool.project, &other.project == HOST_PROJECT, other.last_used)
            };
            let oldest = candidates.min_by_key(|(_, other)| rank(other)).map(|(id, _)| id.clone());
            let Some(evicted) = oldest.and_then(|id| state.pools.remove(&id)) else { break };
            self.host.background.spawn(self.clone().end_pool(evicted));
        }
        for _ in pool.ready.len() + pool.starting.len()..pool.depth {
            // A rollback standby gets its owner's hostname. A dummy one warms the renaming path.
            let name = pool.owner.clone().unwrap_or_else(SandboxId::generate);
            pool.starting.spawn(self.clone().add_standby(
                pool.project.clone(),
                checkpoint.clone(),
                name,
                pool.closed.clone(),
                delay,
            ));
        }
        state.pools.insert(checkpoint.clone(), pool);
    }

    async fn add_standby(
        self: Arc<Self>,
        project: ProjectId,
        checkpoint: CheckpointId,
        name: SandboxId,
        closed: CancellationToken,
        delay: Duration,
    ) {
        let waiting = async {
            sleep(delay).await;
            self.host.admission.standbys.take(&project).await
        };
        let Some(permit) =
            closed.run_until_cancelled(waiting).await.filter(|_| !self.host.closing.is_cancelled())
        else {
            return;
        };
        let launch = Launch {
            project: &project,
            checkpoint: &checkpoint,
            contents: Contents::DiskAndMemory,
            size: Size::default(),
            role: Role::Standby(&name),
        };
        permit.kept_for(PERMIT_TIMEOUT, self.launch_standby(launch, closed)).await;
    }

    async fn launch_standby(self: &Arc<Self>, launch: Launch<'_>, closed: CancellationToken) {
        let checkpoint = launch.checkpoint;
        let machine = match launch_unless(&self.host, launch, closed.cancelled()).await {
            Ok(machine) => machine,
            Err(error) => return tracing::debug!(%checkpoint, %error, "a standby did not launch"),
        };
        let unused = match closed.run_until_cancelled(warm_and_stop(&machine)).await {
            Some(Ok(())) => match self.state.lock().pools.get_mut(checkpoint) {
                Some(pool) if !closed.is_cancelled() => return pool.ready.push(machine),
                _ => machine,
            },
            _ => machine,
        };
        unused.end().await;
    }

    async fn end_pool(self: Arc<Self>, pool: Pool) {
        pool.closed.cancel();
        join_all(pool.ready.into_iter().map(RealMachine::end)).await;
        pool.starting.close();
        pool.starting.wait().await;
    }
}

/// Stopped, a standby takes no CPU, and its workload's timers do not run down.
async fn warm_and_stop(machine: &RealMachine) -> Result<()> {
    match machine.of_template {
        true => machine.warm(COMMON_PROGRAMS).await?,
        false => machine.warm_harmlessly().await?,
    }
    machine.halt().await
}

/// Wakes a standby for the launch. If that fails, the launch counts as a miss.
async fn claim(
    host: &Arc<Host>,
    standby: Option<RealMachine>,
    Launch { project, role, .. }: Launch<'_>,
) -> Option<RealMachine> {
    let mut machine = standby?;
    host.shares.give(&machine.share, project);
    let woken = async {
        machine.vm.monitor.run().await.explain()?;
        wake(&mut machine, role, Purpose::Claim).await
    };
    if let Err(error) = woken.await {
        tracing::warn!(%error, "a standby did not wake");
        machine.end().await;
        return None;
    }
    Some(machine)
}
