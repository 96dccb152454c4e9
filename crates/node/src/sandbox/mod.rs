//! The task that owns one sandbox. It feeds requests, timers and crashes to the lifecycle's
//! transition function, one at a time, and carries out the effects that come back.
//!
//! A request that fails leaves the sandbox as it was. A request's result is stored in the same
//! update that completes its operation. After a server's crash, the next task finishes or undoes
//! whatever was half done.

mod checkpoints;
mod effects;
mod egress;
mod left_behind;
mod limits;
mod probes;
mod recovery;
mod rollback;
#[cfg(test)]
mod tests;
mod timers;

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};
use warren_gateway::Network;
use warren_model::{Actor, Code, Interruption, OperationId, Result, SandboxId, Size};
use warren_node_api::lifecycle::{Effect, Input};
use warren_node_api::trace::{Trace, variant_name};
use warren_node_api::{
    Agent, GuestEndpoint, GuestGate, NewCheckpoint, Record, Request, SandboxState, StateUpdate,
    Submission,
};

use self::egress::Egress;
use self::left_behind::LeftBehind;
use self::probes::ProbeState;
use crate::admission::disk_guard::Guard;
use crate::batches::Member;
use crate::history::{History, Launched, Recorder};
use crate::machines::Machine;
use crate::services::Services;

struct Task {
    services: Arc<Services>,
    id: SandboxId,
    gate: Arc<GuestGate>,
    history: Arc<History>,
    /// The authoritative state. The record store's copy may lag behind it.
    record: Record,
    /// The revision of the last update that was sent to the record store, stored or not.
    revision: u64,
    /// Whether the record store lacks a change that has happened, which must be written again.
    unsaved: bool,
    running: Option<Running>,
    left_behind: LeftBehind,
    /// Present while the sandbox starts as one of a fork's copies.
    batch: Option<Member>,
    /// Present from the first launch or adoption.
    egress: Option<Egress>,
    crashes: VecDeque<Instant>,
    /// Who or what the task is acting for.
    actor: Actor,
    deleted: bool,
}

struct Running {
    machine: Box<dyn Machine>,
    /// The agent handle for sessions. Interrupting it leaves the task's own handle working.
    client_agent: Agent,
    probes: ProbeState,
    guard: Option<Guard>,
    /// Whether the VM is halted until the host's disk has room.
    is_stalled: bool,
}

/// `retire` says whether the task may end, which it may not once another request is queued.
pub(crate) async fn run(
    services: Arc<Services>,
    id: SandboxId,
    gate: Arc<GuestGate>,
    history: Arc<History>,
    mut queue: Queue,
    retire: impl Fn(&Queue) -> bool,
) {
    let mut loaded: Option<Task> = None;
    loop {
        let submission = match loaded.as_mut().filter(|task| task.has_work()) {
            Some(task) => task.next_submission(&mut queue).await,
            None if retire(&queue) => return,
            None => queue.recv().await,
        };
        let Some(Queued { submission, reply, trace }) = submission else { continue };
        let span = trace.span(|| format!("sandbox {}", variant_name(&submission.request)));
        span.set("warren.sandbox.id", id.to_string());
        // Without a VM to watch, the task may have missed a change to the settings.
        let task = match loaded.take().filter(Task::has_work) {
            Some(task) => Ok(task),
            None => services
                .records
                .read(&id)
                .await
                .map(|record| Task::new(&services, &id, &gate, &history, record)),
        };
        let outcome = match task {
            Ok(task) => span.enter(loaded.insert(task).handle(submission)).await,
            Err(error) => Err(error),
        };
        // The caller may have stopped waiting.
        let _ = reply.send(span.end(outcome));
    }
}

impl Task {
    fn new(
        services: &Arc<Services>,
        id: &SandboxId,
        gate: &Arc<GuestGate>,
        history: &Arc<History>,
        record: Record,
    ) -> Self {
        let (services, id, gate) = (services.clone(), id.to_owned(), gate.clone());
        Self {
            services,
            id,
            gate,
            history: history.clone(),
            revision: record.revision,
            record,
            unsaved: false,
            running: None,
            left_behind: LeftBehind::new(),
            batch: None,
            egress: None,
            crashes: VecDeque::new(),
            actor: Actor::default(),
            deleted: false,
        }
    }

    fn state(&self) -> SandboxState {
        self.record.state.clone()
    }

    fn has_work(&self) -> bool {
        !self.deleted
            && (self.record.state.phase.vm().is_some() || self.unsaved || self.has_left_vms())
    }

    /// Waits for the next submission. `None` if a crash or a timer came first, and was handled.
    async fn next_submission(&mut self, queue: &mut Queue) -> Option<Queued> {
        self.actor = Actor::default();
        let mut overflow =
            self.running.as_ref().and_then(|it| Some(it.guard.as_ref()?.overflow.clone()));
        let overflowed = async { overflow.as_mut()?.changed().await.ok() };
        let exited = async {
            match &self.running {
                Some(running) => running.machine.exited().await,
                None => std::future::pending().await,
            }
        };
        let (next_due, machines) = (self.next_due(), self.services.machines.clone());
        let due = async {
            tokio::select! {
                () = sleep_until(next_due) => {}
                Some(()) = overflowed => {}
            }
            // A frozen guest would be taken for one that has crashed.
            machines.thawed().await;
        };
        let (has_left_vms, lull) = (self.has_left_vms(), self.lull_for_saving());
        let saving_due = async {
            lull.await;
            machines.thawed().await;
        };
        tokio::select! {
            biased;
            why = exited => self.crashed(why).await,
            () = saving_due, if has_left_vms => drop(self.finish_rollback().await),
            // Before submissions, so that a stream of them cannot hold off a deadline.
            () = due => self.run_timers().await,
            submission = queue.recv() => return submission,
            // After submissions, so that a stream of steps cannot hold off a pause or a delete.
            () = self.history.capture_wanted() => self.checkpoint_for_steps().await,
        }
        None
    }

    async fn handle(
        &mut self,
        Submission { request, operation, generation, actor }: Submission,
    ) -> Result<SandboxState> {
        if !matches!(request, Request::Delete(_)) {
            self.save_if_unsaved().await;
            self.take_over().await?;
        }
        // These need the guest, and not what a rollback has left.
        if !matches!(request, Request::Delete(_) | Request::Access(_)) {
            let saved = self.finish_rollback().await;
            if matches!(request, Request::Rollback { keep: Some(_), .. }) {
                saved?;
            }
        }
        if !request.stops() {
            self.finish_move().await?;
        }
        Submission::check_generation(generation, self.record.state.generation)?;
        if matches!(request, Request::Access(_)) && self.is_stalled() {
            return Err(limits::stalled());
        }
        // A create has an operation of its own to complete, and a fork's copy has none.
        if request == Request::Start && operation.is_none() {
            self.batch = Some(self.services.batches.join(&self.record.state.checkpoint));
        }
        self.actor = actor;
        let applied = self.apply(Input::Request(request), operation.as_ref()).await;
        self.batch = None;
        applied.map(|()| self.state())
    }

    /// Launches a sandbox that is moving between nodes, since to its user it is still running.
    async fn finish_move(&mut self) -> Result<()> {
        match self.apply(Input::ResumeIfMoving, None).await {
            Err(error) if !error.code.retryable() || error.code == Code::VmFailed => {
                self.apply(Input::MoveFailed(error), None).await
            }
            launched => launched,
        }
    }

    /// Stores the next state, and carries out its effect. A failure goes back to the state before.
    async fn apply(&mut self, input: Input, operation: Option<&OperationId>) -> Result<()> {
        let before = self.state();
        if let Some(cause) = input.trigger(&before.phase) {
            self.actor = cause.into();
        }
        let (state, effect) = self.record.next(input)?;
        let (has_changed, is_pause) = (state != before, matches!(effect, Some(Effect::Pause(_))));
        if is_pause {
            self.gate.close();
        }
        let applied = async {
            if has_changed {
                self.commit(state, None, None).await?;
            }
            OptionFuture::from(effect.map(|effect| self.carry_out(effect, operation)))
                .await
                .transpose()
        };
        let applied = applied.await;
        if applied.is_err() && has_changed && self.record.state != before {
            self.commit_or_retry(before).await;
        }
        if applied.is_err() && is_pause {
            self.open_gate();
        }
        applied.map(drop)
    }

    /// Records an input that reports what has already happened, so a failed write is retried.
    async fn record_fact(&mut self, input: Input) -> Result<()> {
        let (state, _) = self.record.next(input)?;
        if state != self.record.state {
            self.commit_or_retry(state).await;
        }
        Ok(())
    }

    /// Writes the state to the record store, and applies it only if the write succeeds.
    async fn commit(
        &mut self,
        state: SandboxState,
        checkpoint: Option<NewCheckpoint>,
        completes: Option<&OperationId>,
    ) -> Result<()> {
        // The update may mark steps as undone, or give a checkpoint its place among them.
        if let Err(error) = self.history.save().await {
            tracing::warn!(%error, "the sandbox's newest steps are not saved yet");
        }
        self.revision += 1;
        let update = StateUpdate {
            sandbox: self.id.clone(),
            revision: self.revision,
            state: state.clone(),
            checkpoint,
            completes: completes.cloned(),
            actor: self.actor.clone(),
        };
        match self.batch.take() {
            Some(member) => member.write(&*self.services.records, update).await?,
            None => self.services.records.write(update).await?,
        }
        (self.record.state, self.unsaved) = (state, false);
        Ok(())
    }

    /// Applies the state even if the write fails. The write is then retried until it succeeds.
    async fn commit_or_retry(&mut self, state: SandboxState) {
        if let Err(error) = self.commit(state.clone(), None, None).await {
            tracing::warn!(%error, "cannot record the sandbox's state yet");
            // A sandbox without a VM may have been moved or deleted. Stop retrying then.
            let gone = matches!(error.code, Code::NodeUnavailable | Code::SandboxNotFound);
            self.unsaved = !gone || state.phase.vm().is_some();
            self.record.state = state;
        }
    }

    async fn save_if_unsaved(&mut self) {
        if self.unsaved {
            self.commit_or_retry(self.state()).await;
        }
    }

    /// Makes a VM that was launched `at` the sandbox's, and lets sessions in.
    fn serve_launched(&mut self, machine: Box<dyn Machine>, at: Instant) {
        let checkpoint = self.record.state.checkpoint.clone();
        let launch = (!machine.has_just_booted()).then_some(Launched { checkpoint, at });
        self.serve(machine, launch);
    }

    fn serve(&mut self, machine: Box<dyn Machine>, launch: Option<Launched>) {
        let (client_agent, probes) =
            (machine.agent().fresh(), ProbeState::new(machine.agent().counters()));
        self.history.keep_states(self.record.settings.undo);
        self.history.start(client_agent.clone(), self.record.state.generation, launch);
        let guard = self.guard_disk(&*machine);
        self.running = Some(Running { machine, client_agent, probes, guard, is_stalled: false });
        self.open_gate();
    }

    /// The sandbox's network, with the record's policy in force.
    async fn network(&mut self) -> Result<Network> {
        if let Some(egress) = &self.egress {
            return Ok(egress.network().clone());
        }
        let egress = Egress::new(self.services.networks.of(&self.id).await?);
        let network = egress.network().clone();
        let history = Arc::downgrade(&self.history);
        network.observe(move |outside| {
            history.upgrade().iter().for_each(|it| it.note_outside(outside))
        });
        self.egress.insert(egress).enforce(&self.record);
        Ok(network)
    }

    fn open_gate(&self) {
        self.gate_endpoint().into_iter().for_each(|endpoint| self.gate.open(endpoint));
    }

    /// `None` unless the sandbox can serve requests.
    fn gate_endpoint(&self) -> Option<GuestEndpoint> {
        let running = self.running.as_ref().filter(|running| !running.is_stalled)?;
        let endpoint = self.endpoint(running.client_agent.clone(), running.machine.size());
        Some(endpoint.recorded_by(Arc::new(Recorder(self.history.clone()))))
    }

    fn endpoint(&self, agent: Agent, size: Size) -> GuestEndpoint {
        let mut defaults = self.record.defaults.clone();
        if let Some(egress) = &self.egress {
            // A variable that the user has set wins over a placeholder.
            let placeholders = egress.network().policy().placeholders();
            defaults.env = placeholders.into_iter().chain(defaults.env).collect();
        }
        GuestEndpoint::new(agent, self.record.state.generation, size, defaults)
    }

    /// Interrupts all sessions and kills the VMM. The disk stays until the VM is discarded.
    async fn stop_serving(&mut self, reason: Interruption) {
        self.gate.close();
        self.history.stop();
        if let Some(running) = self.running.take() {
            running.client_agent.interrupt(reason);
            running.machine.kill().await;
            self.services.machines.expect_no_rollback(&self.id).await;
        }
    }

    fn machine(&mut self) -> Result<&mut dyn Machine> {
        let running =
            self.running.as_mut().ok_or_else(|| Code::Internal.because("the sandbox has no VM"))?;
        Ok(&mut *running.machine)
    }
}

pub(crate) struct Queued {
    pub submission: Submission,
    pub reply: oneshot::Sender<Result<SandboxState>>,
    pub trace: Trace,
}

pub(crate) type Queue = mpsc::UnboundedReceiver<Queued>;
