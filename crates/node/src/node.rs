//! Routes requests to sandboxes' tasks. A task lives only while its sandbox has a VM or work to
//! do, so a paused sandbox costs nothing here.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};
use tracing::Instrument;
use warren_gateway::Gateway;
use warren_model::{Code, Error, Result, SandboxId};
use warren_node_api::trace::Trace;
use warren_node_api::{
    Guest, GuestGate, RecordStore, Request, SandboxState, Submission, Unsettled, Waking,
};

use crate::admission::memory::SAMPLE_INTERVAL;
use crate::history::History;
use crate::machines::Machines;
use crate::networks::Networks;
use crate::sandbox::{self, Queue, Queued};
use crate::services::Services;

/// The most requests queued for one sandbox. Delete, shutdown, evict and preempt are exempt.
const QUEUE_LIMIT: usize = 256;
/// How long to wait for one sandbox's preemption before also preempting the next.
const PREEMPTION_TIMEOUT: Duration = Duration::from_secs(20);
const PREEMPTION_RETRY: Duration = Duration::from_secs(30);

struct Handle {
    submissions: mpsc::UnboundedSender<Queued>,
    /// Cloned by each caller who waits, so its count is the length of the queue.
    waiting: Arc<()>,
    gate: Arc<GuestGate>,
    history: Arc<History>,
}

#[derive(Default)]
struct Tasks {
    handles: HashMap<SandboxId, Handle>,
    stopping: bool,
}

pub struct Node {
    pub(crate) services: Arc<Services>,
    tasks: Mutex<Tasks>,
}

impl Node {
    pub(crate) fn new(
        machines: Arc<dyn Machines>,
        records: Arc<dyn RecordStore>,
        gateway: Gateway,
    ) -> Arc<Self> {
        let networks = Networks::new(gateway, records.clone());
        Arc::new(Self {
            services: Arc::new(Services {
                machines,
                records,
                networks,
                batches: Default::default(),
            }),
            tasks: Mutex::default(),
        })
    }

    /// Queues the submission at once. The future resolves to the sandbox's state after it, and the
    /// submission is carried out whether or not the future is awaited.
    pub fn submit(
        self: &Arc<Self>,
        sandbox: &SandboxId,
        submission: Submission,
    ) -> impl Future<Output = Result<SandboxState>> + use<> {
        let (reply, outcome) = oneshot::channel();
        let place = self.enqueue(sandbox, submission, reply);
        async move {
            let _place = place?;
            outcome
                .await
                .map_err(|_| Code::Internal.because("the sandbox's task ended without an answer"))?
        }
    }

    fn enqueue(
        self: &Arc<Self>,
        sandbox: &SandboxId,
        submission: Submission,
        reply: oneshot::Sender<Result<SandboxState>>,
    ) -> Result<Arc<()>> {
        let urgent = submission.request.stops() && !matches!(submission.request, Request::Pause(_));
        let mut tasks = self.tasks.lock();
        if tasks.stopping && !urgent {
            return Err(Error::stopping());
        }
        if tasks.handles.get(sandbox).is_some_and(|handle| handle.submissions.is_closed()) {
            // Its task panicked. A new one adopts the VM.
            tasks.handles.remove(sandbox);
        }
        let handle = tasks.handles.entry(sandbox.clone()).or_insert_with(|| self.spawn(sandbox));
        if !urgent && Arc::strong_count(&handle.waiting) > QUEUE_LIMIT {
            return Err(Code::TooManyRequests.because(format!(
                "{QUEUE_LIMIT} requests are waiting for this sandbox; let them end first"
            )));
        }
        // If the task is gone, the dropped reply tells the caller.
        let _ = handle.submissions.send(Queued { submission, reply, trace: Trace::current() });
        Ok(handle.waiting.clone())
    }

    fn spawn(self: &Arc<Self>, sandbox: &SandboxId) -> Handle {
        let (submissions, queue) = mpsc::unbounded_channel();
        let gate = Arc::<GuestGate>::default();
        let (node, id) = (self.clone(), sandbox.clone());
        let retire = move |queue: &Queue| node.retire(&id, queue);
        let history = History::new(sandbox, self.services.records.clone(), gate.clone());
        let task = sandbox::run(
            self.services.clone(),
            sandbox.clone(),
            gate.clone(),
            history.clone(),
            queue,
            retire,
        );
        tokio::spawn(task.instrument(tracing::info_span!(parent: None, "sandbox", id = %sandbox)));
        Handle { submissions, waiting: Arc::default(), gate, history }
    }

    /// Lets a task end, unless a submission has arrived. `enqueue` sends under the same lock.
    fn retire(&self, sandbox: &SandboxId, queue: &Queue) -> bool {
        let mut tasks = self.tasks.lock();
        queue.is_empty() && tasks.handles.remove(sandbox).is_some()
    }

    /// Opens a session for commands and files. A running sandbox needs no record store for it.
    pub async fn guest(
        self: &Arc<Self>,
        sandbox: &SandboxId,
        waking: Waking,
        key_id: Option<&str>,
    ) -> Result<Guest> {
        // Retry, since a pause may slip in between the resume and entering the gate.
        for _ in 0..5 {
            let gate = self.tasks.lock().handles.get(sandbox).map(|handle| handle.gate.clone());
            if let Some(guest) = gate.and_then(|gate| gate.enter(waking)) {
                return guest;
            }
            self.submit(sandbox, Submission::from(Request::Access(waking)).for_key(key_id)).await?;
        }
        Err(Code::Interrupted.because("the sandbox keeps being paused or rolled back; try again"))
    }

    /// A sandbox without a task has nothing to settle.
    pub async fn settle_steps(&self, sandbox: &SandboxId, wait: Duration) {
        let history = self.tasks.lock().handles.get(sandbox).map(|handle| handle.history.clone());
        if let Some(history) = history {
            history.settle(wait).await;
        }
    }

    /// Never returns. Pauses one sandbox at a time, the idlest first, while memory is short.
    pub(crate) async fn relieve_memory(self: Arc<Self>) {
        let mut asked: HashMap<SandboxId, Instant> = HashMap::new();
        loop {
            let least_idle = self.services.machines.short_of_memory().await;
            asked.retain(|_, when| when.elapsed() < PREEMPTION_RETRY);
            let idlest = {
                let tasks = self.tasks.lock();
                let candidates = tasks.handles.iter().filter(|(id, _)| !asked.contains_key(*id));
                let idle =
                    candidates.filter_map(|(id, it)| Some((it.gate.open_and_idle_for()?, id)));
                idle.max().filter(|(idle, _)| *idle >= least_idle).map(|(_, id)| id.clone())
            };
            let Some(sandbox) = idlest else { continue };
            match timeout(PREEMPTION_TIMEOUT, self.submit(&sandbox, Request::Preempt.into())).await
            {
                // Wait until a memory sample shows what the pause has freed.
                Ok(Ok(_)) => sleep(2 * SAMPLE_INTERVAL).await,
                _ => drop(asked.insert(sandbox, Instant::now())),
            }
        }
    }

    /// Takes over from an earlier server, given the unsettled sandboxes and their VMs. Every other VM
    /// is ended. The future resolves once all are adopted or recovered; requests need not wait.
    pub async fn reconcile(
        self: &Arc<Self>,
        sandboxes: Unsettled,
    ) -> impl Future<Output = ()> + use<> {
        let wanted: HashSet<_> = sandboxes.iter().filter_map(|(_, vm)| vm.clone()).collect();
        self.services.machines.discard_all_but(&wanted).await;
        let settled =
            join_all(sandboxes.iter().map(|(id, _)| self.submit(id, Request::Reconcile.into())));
        async { drop(settled.await) }
    }

    /// Refuses further work and pauses every sandbox, by `Shutdown` or `Evict`. A sandbox that
    /// cannot be paused is left running, and the first such error is returned.
    pub async fn pause_all(self: &Arc<Self>, how: Request) -> Result<()> {
        let sandboxes: Vec<_> = {
            let mut tasks = self.tasks.lock();
            tasks.stopping = true;
            tasks.handles.keys().cloned().collect()
        };
        let outcomes =
            join_all(sandboxes.iter().map(|id| self.submit(id, how.clone().into()))).await;
        let mut errors = outcomes.into_iter().filter_map(Result::err);
        errors.find(|error| error.code != Code::SandboxNotFound).map_or(Ok(()), Err)
    }
}
