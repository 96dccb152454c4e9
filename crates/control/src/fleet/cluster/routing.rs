//! Taking a request to its sandbox's node.
//!
//! A sandbox changes nodes only here: when it has no VM and its checkpoint is replicated, or when
//! its node is lost. From that commit on, the record store refuses the old node.

use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder, Retryable};
use tokio::time::{Instant, sleep};
use warren_model::{Actor, Code, Error, EventType, Result, SandboxId, Trigger};
use warren_node_api::lifecycle::Input;
use warren_node_api::{NodeApi, Purge, Request, Submission};

use super::Cluster;
use super::loss::after_loss;
use crate::db::{Connection, Lock, Sql, lock};
use crate::fleet::choice::{ChosenNode, PlacementRequest};
use crate::fleet::intent::Intent;
use crate::tables::events::NewEvent;
use crate::tables::nodes::{self, NodeRow};
use crate::tables::sandbox_row::SandboxRow;
use crate::tables::{operations, quotas, replication, sandboxes};

/// A request waits long enough for its node to be declared lost, and for the sandbox to move.
const LEASES_WAITED: u32 = 2;
const EXTRA_WAIT: Duration = Duration::from_secs(30);
const ROUTES_CACHED: usize = 100_000;

const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(1))
    .with_factor(1.5)
    .without_max_times();

impl Cluster {
    /// Also fails with `SandboxPaused` if the node is unavailable and the intent is no reason to
    /// move the paused sandbox.
    pub(crate) async fn call_node<T, Calling: Future<Output = Result<T>>>(
        &self,
        sandbox: &SandboxId,
        intent: Intent<'_>,
        call: impl Fn(Arc<dyn NodeApi>) -> Calling,
    ) -> Result<T> {
        let (deadline, mut backoff) = (self.deadline(), BACKOFF.build());
        let mut home = self.likely_home(sandbox, intent).await?;
        loop {
            let refusal = match &home {
                Some(place) => match call(place.api.clone()).await {
                    Err(error) if error.code == Code::NodeUnavailable => error,
                    outcome => {
                        self.remember(sandbox, intent, place);
                        return outcome;
                    }
                },
                None => moving(),
            };
            if Instant::now() > deadline {
                return Err(refusal);
            }
            let pause = backoff.next().unwrap_or_default();
            home = match self.assign_node(sandbox, intent).await {
                Err(error)
                    if matches!(error.code, Code::NodeUnavailable | Code::StorageUnavailable) =>
                {
                    if Instant::now() + pause > deadline {
                        return Err(error);
                    }
                    sleep(pause).await;
                    None
                }
                Ok(place) if home.is_some_and(|tried| tried.name == place.name) => {
                    sleep(pause).await;
                    Some(place)
                }
                settled => Some(settled?),
            };
        }
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.settings.lease * LEASES_WAITED + EXTRA_WAIT
    }

    /// The node to try first, or `None` if `assign_node` must decide.
    async fn likely_home(
        &self,
        sandbox: &SandboxId,
        intent: Intent<'_>,
    ) -> Result<Option<ChosenNode>> {
        let remembered = matches!(intent, Intent::Access(_))
            .then(|| self.last_node.lock().get(sandbox).cloned());
        let node = match remembered.flatten() {
            Some(node) => node,
            None => sandboxes::get(&mut *self.db.read().await?, sandbox).await?.node,
        };
        Ok(self
            .node_cache
            .get(&node)
            .filter(|it| it.is_ready() && !intent.needs_room())
            .map(|it| it.to_chosen()))
    }

    fn remember(&self, sandbox: &SandboxId, intent: Intent<'_>, place: &ChosenNode) {
        if matches!(intent, Intent::Access(_)) {
            let mut last_node = self.last_node.lock();
            if last_node.len() >= ROUTES_CACHED {
                last_node.clear();
            }
            last_node.insert(sandbox.clone(), place.name.clone());
        }
    }

    /// Chooses the node that serves the intent, and moves the sandbox there if it is elsewhere.
    async fn assign_node(&self, id: &SandboxId, intent: Intent<'_>) -> Result<ChosenNode> {
        let mut db = self.db.read().await?;
        let sandbox = sandboxes::get(&mut db, id).await?;
        let node = nodes::get(&mut db, &sandbox.node).await?;
        let is_there = node.as_ref().is_some_and(|node| self.is_available(node));
        if !is_there && intent.leaves_alone(&sandbox.record) {
            drop(db);
            if let Intent::Submission(pause @ Request::Pause(_)) = intent {
                // A pause that the host chose becomes the user's own.
                let mut tx = self.db.write().await?;
                if !sandboxes::advance(&mut tx, id, Input::Request(pause.clone())).await? {
                    return Err(moving());
                }
                tx.commit().await.sql()?;
            }
            return Err(Code::SandboxPaused.because("the sandbox is paused; resume it first"));
        }
        let state = match &node {
            Some(node) if !node.is_lost() => {
                let stays = self.stays(&mut db, &sandbox, node, intent).await?;
                drop(db);
                if stays {
                    return self.place_of(node).await;
                }
                sandbox.record.state.clone()
            }
            _ => {
                let state = after_loss(&mut db, &sandbox, node.is_some(), intent).await;
                drop(db);
                state?
            }
        };

        let place = self.place(&intent.placement(&state), 1).await?.pop().ok_or_else(moving)?;
        let mut tx =
            self.db.write_with(&[Lock::MembershipShared(&sandbox.node), Lock::Sandbox(id)]).await?;
        let mut moved = sandboxes::get(&mut tx, id).await?;
        let is_gone = |node: Option<NodeRow>| node.is_none_or(|node| node.is_lost());
        let was_gone = is_gone(node);
        let is_as_it_was = (&moved.node, &moved.record.state)
            == (&sandbox.node, &sandbox.record.state)
            && is_gone(nodes::get(&mut tx, &sandbox.node).await?) == was_gone;
        if !is_as_it_was {
            return Err(moving());
        }
        (moved.node, moved.vmm, moved.record.state) = (place.name.clone(), place.vmm, state);
        let actor = Actor::from(if was_gone { Trigger::NodeLost } else { Trigger::Move });
        sandboxes::update_state(&mut tx, &moved, &actor).await?;
        if place.name != sandbox.node {
            let event =
                NewEvent::about(EventType::SandboxMoved, &moved).with("from", &*sandbox.node);
            event.with("to", &*place.name).record(&mut tx, &actor).await?;
        }
        if moved.reserved_mib() > 0 {
            self.confirm(&mut tx, &place.name).await?;
        }
        tx.commit().await.sql()?;
        tracing::info!(
            sandbox = %id,
            from = sandbox.node,
            to = place.name,
            "a sandbox changed nodes"
        );
        Ok(place)
    }

    /// Fails if the rows that `db` has written overfill the node.
    pub(crate) async fn confirm(&self, db: &mut Connection, name: &str) -> Result<()> {
        lock(db, Lock::Capacity(name)).await?;
        let node = nodes::get(db, name).await?.filter(|node| node.takes_sandboxes());
        let capacity_mib = node.map_or(0, |node| node.report.capacity_mib);
        quotas::check_capacity(db, name, capacity_mib).await.map_err(|error| match error.code {
            Code::NoCapacity => Code::NodeUnavailable
                .because(format!("node {name} has no room after all; try again")),
            _ => error,
        })
    }

    /// Whether the node is likely to answer.
    fn is_available(&self, node: &NodeRow) -> bool {
        let is_reachable =
            self.node_cache.get(node.name()).is_none_or(|member| member.is_reachable());
        !node.is_lost() && !node.is_leaving() && is_reachable
    }

    /// Whether a sandbox should remain at its node, which is not lost.
    async fn stays(
        &self,
        db: &mut Connection,
        sandbox: &SandboxRow,
        node: &NodeRow,
        intent: Intent<'_>,
    ) -> Result<bool> {
        let (state, is_there) = (&sandbox.record.state, self.is_available(node));
        let is_new = matches!(intent, Intent::Submission(Request::Start));
        if state.phase.vm().is_some() || (sandbox.reserved_mib() > 0 && (is_there || !is_new)) {
            return Ok(true);
        }
        let placement = intent.placement(state);
        if is_there && self.could_serve(db, node, &placement).await? {
            return Ok(true);
        }
        if state.saving.is_some() || replication::holder(db, &state.checkpoint).await?.is_some() {
            return Err(Code::NodeUnavailable.because(format!(
                "node {} cannot run the sandbox, and its checkpoint has yet to reach the object store; try again",
                node.name()
            )));
        }
        Ok(false)
    }

    async fn could_serve(
        &self,
        db: &mut Connection,
        node: &NodeRow,
        placement: &PlacementRequest,
    ) -> Result<bool> {
        let Some(size) = placement.size else { return Ok(true) };
        let loaded = replication::find(db, placement.loads.as_slice()).await?;
        let loads =
            loaded.values().flat_map(|it| &it.series).all(|series| node.report.loads(series));
        let after = quotas::reserved_mib(db, node.name()).await? + u64::from(size.memory_mib);
        Ok(loads
            && node.takes_sandboxes()
            && node.report.has_room
            && after <= node.report.capacity_mib)
    }

    async fn place_of(&self, node: &NodeRow) -> Result<ChosenNode> {
        let is_current = |known: &NodeRow| known.address == node.address && !known.is_lost();
        if !self.node_cache.get(node.name()).is_some_and(|member| is_current(&member.row)) {
            self.refresh().await?;
        }
        Ok(self.node_cache.get(node.name()).ok_or_else(moving)?.to_chosen())
    }

    /// A delete is idempotent and needs no placement, so every retryable failure is retried.
    pub(crate) async fn delete<Calling: Future<Output = Result<()>>>(
        &self,
        id: &SandboxId,
        purge: Purge,
        submission: &Submission,
        submit: impl Fn(Arc<dyn NodeApi>) -> Calling,
    ) -> Result<()> {
        let attempt = || async {
            let node = sandboxes::get(&mut *self.db.read().await?, id).await?.node;
            let member = self.node_cache.get(&node);
            let is_ready = member.as_ref().is_some_and(|it| it.is_ready());
            if !is_ready && self.delete_unattended(id, &node, purge, submission).await? {
                return Ok(());
            }
            submit(member.ok_or_else(moving)?.to_chosen().api).await
        };
        let deadline = self.deadline();
        let may_pass = |error: &Error| error.code.retryable() && Instant::now() < deadline;
        attempt.retry(BACKOFF).when(may_pass).await
    }

    /// Deletes the sandbox in the database alone. False if its node must do the delete.
    async fn delete_unattended(
        &self,
        id: &SandboxId,
        node: &str,
        purge: Purge,
        submission: &Submission,
    ) -> Result<bool> {
        let mut tx = self.db.write_with(&[Lock::MembershipShared(node), Lock::Sandbox(id)]).await?;
        let sandbox = sandboxes::get(&mut tx, id).await?;
        if sandbox.node != node {
            return Err(moving());
        }
        // If a node is launching it, the record store rejects that node's update, and it ends the
        // VM.
        let has_vm = sandbox.record.state.phase.vm().is_some();
        let node = nodes::get(&mut tx, &sandbox.node).await?;
        if node.is_some_and(|node| !node.is_lost() && (has_vm || self.is_available(&node))) {
            return Ok(false);
        }
        Submission::check_generation(submission.generation, sandbox.record.state.generation)?;
        sandboxes::remove(&mut tx, id, purge, &submission.actor).await?;
        if let Some(operation) = &submission.operation {
            operations::succeed(&mut tx, operation).await?;
        }
        self.db.prune_own_and_commit(tx, &sandbox.project).await.map(|()| true)
    }
}

fn moving() -> Error {
    Code::NodeUnavailable.because("the sandbox is changing nodes; try again")
}
