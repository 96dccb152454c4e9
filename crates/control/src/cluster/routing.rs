//! Taking a request to its sandbox's node.
//!
//! A sandbox changes nodes only here: when it has no VM and its checkpoint is replicated, or when
//! its node is lost. From that commit on, the ledger refuses the old node.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, sleep};
use warren_model::{Code, Error, Result, State};
use warren_node::{Contents, Order, Purge, Request, Runner, Standing};

use super::Cluster;
use crate::db::{Connection, Sql};
use crate::fleet::{Place, Wish};
use crate::quotas;
use crate::tables::nodes::{self, NodeRow};
use crate::tables::operations;
use crate::tables::replication::{self, Whereabouts};
use crate::tables::sandboxes::{self, SandboxRow};

/// A request outwaits the loss of its node, with time to spare for the move.
const LEASES_WAITED: u32 = 2;
const EXTRA_WAIT: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
const VISITS_REMEMBERED: usize = 100_000;

#[derive(Clone, Copy)]
pub(crate) enum Intent<'a> {
    Order(&'a Request),
    /// For a sandbox that is running, it needs no database.
    Visit,
    /// Reads what the node has kept, and launches nothing.
    Look,
}

impl Intent<'_> {
    /// What a node needs in order to carry it out.
    fn wish(self, standing: &Standing) -> Wish {
        let (checkpoint, size) = (standing.checkpoint.clone(), standing.size);
        let (loads, size) = match self {
            Self::Order(Request::Resume { contents: Contents::DiskOnly, size: new }) => {
                (None, Some(new.unwrap_or(size)))
            }
            Self::Order(Request::Rollback { checkpoint, .. }) => {
                (Some(checkpoint.clone()), Some(size))
            }
            Self::Order(Request::Start | Request::Resume { .. }) | Self::Visit => {
                (Some(checkpoint.clone()), Some(size))
            }
            Self::Order(request) if standing.displaced && !request.stops() => {
                (Some(checkpoint.clone()), Some(size))
            }
            Self::Order(_) | Self::Look => (None, None),
        };
        Wish { size, loads, reads: vec![checkpoint], beside: None }
    }
}

impl Cluster {
    pub(crate) async fn reach<T, Calling: Future<Output = Result<T>>>(
        &self,
        sandbox: &str,
        intent: Intent<'_>,
        call: impl Fn(Arc<dyn Runner>) -> Calling,
    ) -> Result<T> {
        let deadline = self.deadline();
        let mut home = self.likely_home(sandbox, intent).await?;
        loop {
            let refusal = match &home {
                Some(place) => match call(place.runner.clone()).await {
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
            home = match self.settle(sandbox, intent).await {
                Err(error)
                    if matches!(error.code, Code::NodeUnavailable | Code::StorageUnavailable) =>
                {
                    if Instant::now() + RETRY_INTERVAL > deadline {
                        return Err(error);
                    }
                    sleep(RETRY_INTERVAL).await;
                    None
                }
                Ok(place) if home.is_some_and(|tried| tried.name == place.name) => {
                    sleep(RETRY_INTERVAL).await;
                    Some(place)
                }
                settled => Some(settled?),
            };
        }
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.settings.lease * LEASES_WAITED + EXTRA_WAIT
    }

    async fn likely_home(&self, sandbox: &str, intent: Intent<'_>) -> Result<Option<Place>> {
        let remembered =
            matches!(intent, Intent::Visit).then(|| self.visited_at.lock().get(sandbox).cloned());
        let node = match remembered.flatten() {
            Some(node) => node,
            None => sandboxes::get(&mut *self.books.db.read().await?, sandbox).await?.node,
        };
        Ok(self.roster.get(&node).filter(|it| it.row.takes_sandboxes()).map(|it| it.place()))
    }

    fn remember(&self, sandbox: &str, intent: Intent<'_>, place: &Place) {
        if matches!(intent, Intent::Visit) {
            let mut visited_at = self.visited_at.lock();
            if visited_at.len() >= VISITS_REMEMBERED {
                visited_at.clear();
            }
            visited_at.insert(sandbox.into(), place.name.clone());
        }
    }

    /// The node that is to serve the intent, which has the sandbox by the time this returns.
    async fn settle(&self, id: &str, intent: Intent<'_>) -> Result<Place> {
        let mut db = self.books.db.read().await?;
        let sandbox = sandboxes::get(&mut db, id).await?;
        let node = nodes::get(&mut db, &sandbox.node).await?;
        let standing = match &node {
            Some(node) if !node.is_lost() => {
                let stays = stays(&mut db, &sandbox, node, intent).await?;
                drop(db);
                if stays {
                    return self.place_of(node).await;
                }
                sandbox.record.standing.clone()
            }
            _ => {
                let standing = after_loss(&mut db, &sandbox, node.is_some(), intent).await;
                drop(db);
                standing?
            }
        };

        let place = self.place(&intent.wish(&standing), 1).await?.pop().ok_or_else(moving)?;
        let mut tx = self.books.db.write_sandbox(id).await?;
        let mut moved = sandboxes::get(&mut tx, id).await?;
        let is_gone = |node: Option<NodeRow>| node.is_none_or(|node| node.is_lost());
        let is_as_it_was = (&moved.node, &moved.record.standing)
            == (&sandbox.node, &sandbox.record.standing)
            && is_gone(nodes::get(&mut tx, &sandbox.node).await?) == is_gone(node);
        if !is_as_it_was {
            return Err(moving());
        }
        (moved.node, moved.vmm, moved.record.standing) = (place.name.clone(), place.vmm, standing);
        sandboxes::update_standing(&mut tx, &moved).await?;
        tx.commit().await.sql()?;
        tracing::info!(
            sandbox = id,
            from = sandbox.node,
            to = place.name,
            "a sandbox changed nodes"
        );
        Ok(place)
    }

    async fn place_of(&self, node: &NodeRow) -> Result<Place> {
        let is_current = |known: &NodeRow| known.address == node.address && !known.is_lost();
        if !self.roster.get(node.name()).is_some_and(|member| is_current(&member.row)) {
            self.refresh().await?;
        }
        Ok(self.roster.get(node.name()).ok_or_else(moving)?.place())
    }

    /// A delete can be repeated, and needs no other node, so it outlasts any failure of its own.
    pub(crate) async fn delete<Calling: Future<Output = Result<()>>>(
        &self,
        id: &str,
        purge: Purge,
        order: &Order,
        submit: impl Fn(Arc<dyn Runner>) -> Calling,
    ) -> Result<()> {
        let deadline = self.deadline();
        loop {
            let attempt = async {
                let node = sandboxes::get(&mut *self.books.db.read().await?, id).await?.node;
                let member = self.roster.get(&node);
                let is_ready = member.as_ref().is_some_and(|it| it.row.takes_sandboxes());
                if !is_ready && self.delete_unattended(id, purge, order).await? {
                    return Ok(());
                }
                submit(member.ok_or_else(moving)?.place().runner).await
            };
            match attempt.await {
                Err(error) if error.code.retryable() && Instant::now() < deadline => {
                    sleep(RETRY_INTERVAL).await
                }
                outcome => return outcome,
            }
        }
    }

    /// False if the sandbox's node must be told.
    async fn delete_unattended(&self, id: &str, purge: Purge, order: &Order) -> Result<bool> {
        let mut tx = self.books.db.write_sandbox(id).await?;
        let sandbox = sandboxes::get(&mut tx, id).await?;
        let has_vm = sandbox.reserved_mib() > 0 || sandbox.record.standing.vm.is_some();
        let node = nodes::get(&mut tx, &sandbox.node).await?;
        if node.is_some_and(|node| !node.is_lost() && (has_vm || node.takes_sandboxes())) {
            return Ok(false);
        }
        Order::check_generation(order.generation, sandbox.record.standing.generation)?;
        sandboxes::remove(&mut tx, id, purge).await?;
        if let Some(operation) = &order.operation {
            operations::succeed(&mut tx, operation).await?;
        }
        self.books.prune_and_commit(tx).await.map(|()| true)
    }
}

fn moving() -> Error {
    Code::NodeUnavailable.because("the sandbox is changing nodes; try again")
}

/// Whether a sandbox should remain at its node, which is alive.
async fn stays(
    db: &mut Connection,
    sandbox: &SandboxRow,
    node: &NodeRow,
    intent: Intent<'_>,
) -> Result<bool> {
    let standing = &sandbox.record.standing;
    let is_new = matches!(intent, Intent::Order(Request::Start));
    if standing.vm.is_some() || (sandbox.reserved_mib() > 0 && !(is_new && node.is_leaving())) {
        return Ok(true);
    }
    let can_serve = match intent.wish(standing).size {
        None => !node.is_leaving(),
        Some(size) => {
            let after = quotas::reserved_mib(db, node.name()).await? + u64::from(size.memory_mib);
            node.takes_sandboxes() && after <= node.report.capacity_mib
        }
    };
    if !can_serve && replication::holder(db, &standing.checkpoint).await?.is_some() {
        return Err(Code::NodeUnavailable.because(format!(
            "node {} cannot run the sandbox, and its checkpoint has yet to reach the object store; try again",
            node.name()
        )));
    }
    Ok(can_serve)
}

/// What becomes of a sandbox whose node is gone. `was_known` is false for one that never joined.
async fn after_loss(
    db: &mut Connection,
    sandbox: &SandboxRow,
    was_known: bool,
    intent: Intent<'_>,
) -> Result<Standing> {
    let (before, node) = (sandbox.record.standing.clone(), &sandbox.node);
    let is_whole = replication::holder(db, &before.checkpoint).await?.is_none();
    if is_whole && before.vm.is_none() {
        let was_starting =
            before.state == State::Starting && !matches!(intent, Intent::Order(Request::Start));
        return Ok(if was_starting { Standing { state: State::Paused, ..before } } else { before });
    }
    if !is_whole && !was_known {
        return Err(Code::NodeUnavailable
            .because(format!("node {node} has the sandbox, and has not joined yet")));
    }
    let safest = replication::safest(db, &sandbox.id).await?.ok_or_else(|| {
        Code::StorageUnavailable.because(format!(
            "node {node} is lost, and nothing of the sandbox or its template was replicated; bring it back, or delete the sandbox"
        ))
    })?;
    Ok(rewound(before, safest, node))
}

fn rewound(before: Standing, safest: Whereabouts, node: &str) -> Standing {
    let reason = match safest {
        Whereabouts { is_template: true, .. } => {
            format!(
                "started again from its template, since node {node} was lost and none of its checkpoints was replicated"
            )
        }
        Whereabouts { ref id, created_at, .. } => {
            format!(
                "recovered from checkpoint {id}, taken at {created_at:.0}, since node {node} was lost"
            )
        }
    };
    Standing {
        displaced: before.displaced
            || matches!(before.state, State::Running | State::Pausing | State::Starting),
        state: State::Paused,
        reason: Some(reason),
        since: Timestamp::now(),
        // A rollback that was under way has shown its next generation already.
        generation: before.generation + 1 + u32::from(before.switching),
        // It can be rolled back to, if the node returns.
        kept_checkpoint: Some(before.checkpoint).filter(|newest| *newest != safest.id),
        checkpoint: safest.id,
        vm: None,
        switching: false,
        size: before.size,
    }
}
