//! One sandbox's network, which outlives any one VM and any one worker.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use warren_model::Outside;
use warren_privsep::Responder;

use super::Owner;
use super::approvals::Approvals;
use super::dial::Dialler;
use super::gateway::Gateway;
use super::log::Log;
use super::name_map::NameMap;
use super::namespace::Listeners;
use super::stand_in::StandIns;
use super::supervisor::{Attachment, Callee};
use crate::messages::{NetworkId, Report, ToServer, ToWorker};
use crate::policy::Rules;
use crate::secret::{Secret, SecretError};

type Observer = Arc<dyn Fn(&Outside) + Send + Sync>;

/// A sandbox's policy, names, log and counters. Clones share them. It runs no task of its own.
#[derive(Clone)]
pub struct Network(Arc<Shared>);

struct Shared {
    id: NetworkId,
    gateway: Gateway,
    owner: Arc<dyn Owner>,
    /// The policy, and the rate limit in bytes a second.
    settings: Mutex<(Arc<Rules>, Option<u64>)>,
    stand_ins: Arc<StandIns>,
    dialler: Dialler,
    approvals: Approvals,
    log: Log,
    observer: Mutex<Option<Observer>>,
    sent_bytes: AtomicU64,
}

impl Gateway {
    /// A sandbox's network, which refuses everything until it is given a policy. `names` is the
    /// map that `owner` last saved, or the default for a new sandbox.
    pub fn network(&self, owner: Arc<dyn Owner>, names: NameMap) -> Network {
        let network = Network(Arc::new(Shared {
            id: self.supervisor.new_id(),
            gateway: self.clone(),
            settings: Mutex::default(),
            stand_ins: StandIns::new(names, owner.clone()),
            dialler: Dialler::new(self.clone()),
            approvals: Approvals::new(owner.clone()),
            owner,
            log: Log::default(),
            observer: Mutex::default(),
            sent_bytes: AtomicU64::default(),
        }));
        network.enforce(Rules::default(), None);
        network
    }
}

impl Network {
    /// Serves the VM in `namespace` until the attachment is dropped. The namespace may have been
    /// attached before. Several VMs may be attached at once, as during a rollback.
    pub async fn attach(&self, namespace: BorrowedFd<'_>) -> io::Result<Attachment> {
        self.serve(Listeners::open(namespace).await.map_err(io::Error::other)?)
    }

    /// The quick half of [`Network::attach`].
    pub fn serve(&self, listeners: Listeners) -> io::Result<Attachment> {
        self.0.gateway.supervisor.attach(self.0.id, self.0.clone(), listeners)
    }

    pub fn policy(&self) -> Arc<Rules> {
        self.0.rules()
    }

    /// Replaces the policy, and resets the open connections that it would not have allowed as they
    /// are. The rate limits all connections together, in both directions. Both are in force for a
    /// VM that is attached later, and for the others after [`Network::flush`].
    pub fn enforce(&self, rules: Rules, bytes_per_s: Option<u64>) {
        let (network, policy) = (self.0.id, rules.policy().clone());
        let mut settings = self.0.settings.lock();
        *settings = (Arc::new(rules), bytes_per_s);
        let update = ToWorker::Update { network, policy, bytes_per_s };
        self.0.gateway.supervisor.update(network, Arc::<Shared>::downgrade(&self.0), update);
    }

    /// Returns once the worker has applied every change, and reported all that it has seen.
    pub async fn flush(&self) {
        self.0.gateway.supervisor.flush(self.0.id).await;
    }

    /// The map to store with a checkpoint. Take it once the guest's memory has been captured.
    pub fn names(&self) -> NameMap {
        self.0.stand_ins.export()
    }

    /// Merges a checkpoint's map, before its VM is attached, and saves the result. The checkpoint
    /// wins a conflict, since its addresses are the ones in that guest's memory.
    pub async fn restore_names(&self, names: NameMap) -> io::Result<()> {
        self.0.stand_ins.import(names).await
    }

    /// Replaces the function that hears of each request that may write, and of what the guest sends
    /// uninspected. It must be quick.
    pub fn observe(&self, observer: impl Fn(&Outside) + Send + Sync + 'static) {
        *self.0.observer.lock() = Some(Arc::new(observer));
    }

    /// Tells the observer of something that left the sandbox another way.
    pub fn report(&self, outside: &Outside) {
        self.0.observer.lock().clone().inspect(|observer| observer(outside));
    }

    pub fn log(&self) -> &Log {
        &self.0.log
    }

    /// The bytes of TCP payload that the guest has sent since the server started.
    pub fn sent_bytes(&self) -> u64 {
        self.0.sent_bytes.load(Ordering::Relaxed)
    }
}

impl Shared {
    fn rules(&self) -> Arc<Rules> {
        self.settings.lock().0.clone()
    }

    /// The worker gets only the secrets that this network's policy uses.
    async fn secret(&self, name: &str) -> Result<Secret, SecretError> {
        if !self.rules().uses_secret(name) {
            return Err(SecretError::Unavailable);
        }
        self.owner.secret(name).await
    }

    fn take_in(&self, Report { dropped, decisions, outside, sent_bytes }: Report) {
        self.sent_bytes.fetch_add(sent_bytes, Ordering::Relaxed);
        self.log.append(dropped, decisions);
        if let Some(observer) = self.observer.lock().clone() {
            outside.iter().for_each(&*observer);
        }
    }
}

impl Callee for Shared {
    fn answer(self: Arc<Self>, call: ToServer, responder: Responder) {
        let no_files = Vec::new();
        match call {
            ToServer::AddressOf(name) => responder.reply_later(async move {
                let saved = self.stand_ins.address(&name).await.inspect_err(|error| {
                    tracing::warn!(%error, "cannot save a sandbox's name map");
                });
                (saved.ok(), no_files)
            }),
            ToServer::NameOf(address) => responder.reply(&self.stand_ins.name(address), no_files),
            ToServer::Dial(target) => responder.reply_later(async move {
                match self.dialler.dial(&self.rules(), &target).await {
                    Ok((dialled, socket)) => (Ok(dialled), vec![socket]),
                    Err(verdict) => (Err(verdict), no_files),
                }
            }),
            ToServer::Secret(name) => {
                responder.reply_later(async move { (self.secret(&name).await, no_files) });
            }
            ToServer::Ask(held) => responder.reply_later(async move {
                (self.approvals.ask(held, self.rules().ask_timeout()).await, no_files)
            }),
            ToServer::Report(report) => {
                self.take_in(report);
                responder.reply(&(), no_files);
            }
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.gateway.supervisor.close(self.id);
    }
}
