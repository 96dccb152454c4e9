//! The task that owns one sandbox. It alone changes the sandbox's state, one request at a time.
//!
//! Its promises: a request that fails leaves the sandbox as it was; what a request does is recorded
//! in the same update that completes its operation; and whatever a crash leaves in the record store and on
//! the host, the next task settles.

mod displacement;
mod egress;
mod limits;
mod recovery;
#[cfg(test)]
mod tests;
mod transitions;
mod watch;

use std::collections::VecDeque;
use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::{Instant, sleep_until};
use warren_model::{Code, Interruption, Result, Size, State};

use self::egress::Egress;
use self::watch::Watch;
use crate::admission::disk_guard::Guard;
use crate::guest::{Agent, GuestEndpoint, GuestGate};
use crate::lifecycle::{Decision, decide};
use crate::machines::Machine;
use crate::node::Queue;
use crate::{
    Contents, NewCheckpoint, Node, Record, Request, Standing, StateUpdate, Submission, Waking,
};

struct Task {
    node: Arc<Node>,
    id: String,
    gate: Arc<GuestGate>,
    /// The truth, of which the record store has a copy.
    record: Record,
    /// That of the last update that was offered to the record store.
    revision: u64,
    /// The record store refused an update for something that has happened all the same.
    unsaved: bool,
    running: Option<Running>,
    /// Present from the first launch or adoption.
    egress: Option<Egress>,
    crashes: VecDeque<Instant>,
    deleted: bool,
}

struct Running {
    machine: Box<dyn Machine>,
    /// The handle that sessions get, which can be interrupted while the task's own goes on working.
    client_agent: Agent,
    watch: Watch,
    guard: Option<Guard>,
    /// It is halted until the host's disk has room.
    is_stalled: bool,
}

pub(crate) async fn run(node: Arc<Node>, id: String, gate: Arc<GuestGate>, mut queue: Queue) {
    let mut loaded: Option<Task> = None;
    loop {
        let submission = match loaded.as_mut().filter(|task| task.has_work()) {
            Some(task) => task.tend_until_submission(&mut queue).await,
            None if node.retire(&id, &queue) => return,
            None => queue.recv().await,
        };
        let Some((submission, reply)) = submission else { continue };
        // Without a VM to tend, the task may have missed a change to the settings.
        let task = match loaded.take().filter(Task::has_work) {
            Some(task) => Ok(task),
            None => node.records.read(&id).await.map(|record| Task::new(&node, &id, &gate, record)),
        };
        let outcome = match task {
            Ok(task) => loaded.insert(task).handle(submission).await,
            Err(error) => Err(error),
        };
        // Nobody need be waiting.
        let _ = reply.send(outcome);
    }
}

impl Task {
    fn new(node: &Arc<Node>, id: &str, gate: &Arc<GuestGate>, record: Record) -> Self {
        let (node, id, gate) = (node.clone(), id.to_owned(), gate.clone());
        Self {
            node,
            id,
            gate,
            revision: record.revision,
            record,
            unsaved: false,
            running: None,
            egress: None,
            crashes: VecDeque::new(),
            deleted: false,
        }
    }

    fn standing(&self) -> Standing {
        self.record.standing.clone()
    }

    fn has_work(&self) -> bool {
        !self.deleted && (self.record.standing.vm.is_some() || self.unsaved)
    }

    /// `None` when something other than a submission came first, and has been seen to.
    async fn tend_until_submission(
        &mut self,
        queue: &mut Queue,
    ) -> Option<(Submission, tokio::sync::oneshot::Sender<Result<Standing>>)> {
        let mut overflow =
            self.running.as_ref().and_then(|it| Some(it.guard.as_ref()?.overflow.clone()));
        let overflowed = async { overflow.as_mut()?.changed().await.ok() };
        let exited = async {
            match &self.running {
                Some(running) => running.machine.exited().await,
                None => std::future::pending().await,
            }
        };
        let (next_due, machines) = (self.next_due(), self.node.machines.clone());
        let due = async {
            tokio::select! {
                () = sleep_until(next_due) => {}
                Some(()) = overflowed => {}
            }
            // A frozen guest would be taken for one that has crashed.
            machines.thawed().await;
        };
        tokio::select! {
            biased;
            why = exited => self.crashed(why).await,
            // Before submissions, so that a stream of them cannot hold off a deadline.
            () = due => self.tend().await,
            submission = queue.recv() => return submission,
        }
        None
    }

    async fn handle(
        &mut self,
        Submission { mut request, operation, generation }: Submission,
    ) -> Result<Standing> {
        if !matches!(request, Request::Delete(_)) {
            self.save_if_unsaved().await;
            self.take_over().await?;
        }
        self.settle_displacement(&request).await?;
        Submission::check_generation(generation, self.record.standing.generation)?;
        let standing = self.standing();
        match request {
            Request::Access(_) if self.is_stalled() => return Err(limits::stalled()),
            Request::Access(Waking::Allowed) if !self.record.wakes_on_request() => {
                request = Request::Access(Waking::Never);
            }
            // From now on it is the user's own pause.
            Request::Pause(_) if standing.preempted => {
                let (reason, since) = (None, Timestamp::now());
                self.commit(Standing { preempted: false, reason, since, ..standing }, None, None)
                    .await?;
            }
            _ => {}
        }
        match decide(self.record.standing.state, &request) {
            Decision::Refuse(error) => return Err(error),
            Decision::NoOp => {}
            Decision::Accept => self.carry_out(request, operation.as_deref()).await?,
        }
        Ok(self.standing())
    }

    async fn carry_out(&mut self, request: Request, operation: Option<&str>) -> Result<()> {
        match request {
            Request::Start | Request::Access(_) => {
                self.start(Contents::DiskAndMemory, None, operation).await
            }
            Request::Resume { contents, size } => self.start(contents, size, operation).await,
            Request::Pause(contents) => self.pause(contents, None, operation).await,
            Request::Evict => self.evict().await,
            Request::Preempt => self.preempt().await,
            Request::Shutdown => {
                self.pause(Contents::DiskAndMemory, Some("the server stopped".into()), None).await
            }
            Request::Checkpoint { name, contents } => {
                self.checkpoint(name, contents, operation).await
            }
            Request::Fork => self.checkpoint_for_fork().await,
            Request::Rollback { checkpoint, keep } => {
                self.roll_back(checkpoint, keep, operation).await
            }
            Request::Delete(purge) => self.delete(purge, operation).await,
            Request::Refresh => self.refresh().await,
            Request::Reconcile => self.abandon_unfinished_start().await,
        }
    }

    /// Changes nothing unless the record store takes it.
    async fn commit(
        &mut self,
        standing: Standing,
        checkpoint: Option<NewCheckpoint>,
        completes: Option<&str>,
    ) -> Result<()> {
        self.revision += 1;
        let update = StateUpdate {
            sandbox: self.id.clone(),
            revision: self.revision,
            standing: standing.clone(),
            checkpoint,
            completes: completes.map(str::to_owned),
        };
        self.node.records.write(update).await?;
        (self.record.standing, self.unsaved) = (standing, false);
        Ok(())
    }

    /// For what is true whether or not the record store takes it now. It is offered again until it does.
    async fn declare(&mut self, standing: Standing) {
        if let Err(error) = self.commit(standing.clone(), None, None).await {
            tracing::warn!(%error, "cannot record the sandbox's state yet");
            // One without a VM may have been moved or deleted, and is then no longer ours to tell of.
            let gone = matches!(error.code, Code::NodeUnavailable | Code::SandboxNotFound);
            self.unsaved = !gone || standing.vm.is_some();
            self.record.standing = standing;
        }
    }

    async fn save_if_unsaved(&mut self) {
        if self.unsaved {
            self.declare(self.standing()).await;
        }
    }

    /// Makes `machine` the sandbox's VM, and lets sessions in.
    fn serve(&mut self, machine: Box<dyn Machine>) {
        let (client_agent, watch) =
            (machine.agent().fresh(), Watch::new(machine.agent().counters()));
        let guard = self.guard_disk(&*machine);
        self.running = Some(Running { machine, client_agent, watch, guard, is_stalled: false });
        self.open_gate();
    }

    fn open_gate(&self) {
        if let Some(Running { machine, client_agent, is_stalled: false, .. }) = &self.running {
            self.gate.open(self.endpoint(client_agent.clone(), machine.size()));
        }
    }

    fn endpoint(&self, agent: Agent, size: Size) -> GuestEndpoint {
        let mut defaults = self.record.defaults.clone();
        if let Some(egress) = &self.egress {
            // A variable that the user has set wins over a placeholder.
            let placeholders = egress.network.policy().placeholders();
            defaults.env = placeholders.into_iter().chain(defaults.env).collect();
        }
        GuestEndpoint::new(agent, self.record.standing.generation, size, defaults)
    }

    /// Ends the VM's service and its process. Its disk stays until the VM is discarded.
    async fn stop_serving(&mut self, reason: Interruption) {
        self.gate.close();
        if let Some(running) = self.running.take() {
            running.client_agent.interrupt(reason);
            running.machine.kill().await;
            self.node.machines.expect_no_rollback(&self.id).await;
        }
    }

    fn machine(&mut self) -> Result<&mut dyn Machine> {
        match (&mut self.running, self.record.standing.state) {
            (Some(running), State::Running | State::Pausing) => Ok(&mut *running.machine),
            _ => Err(Code::Internal.because("the sandbox has no VM")),
        }
    }
}
