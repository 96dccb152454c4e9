//! One sandbox's network, which outlives any one VM.
//!
//! The policy and the list of open connections are under one lock. A connection is therefore
//! either judged by a new policy or is on the list when that policy arrives.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::attachment::Attachment;
use crate::gateway::Shared;
use crate::limits;
use crate::log::{Kind, Log};
use crate::name::Target;
use crate::namespace::{AttachError, Listeners};
use crate::pace::Pace;
use crate::policy::{Grant, Rules};
use crate::secret::Secrets;
use crate::slots::Slots;
use crate::stand_in::{NameMap, NameStore, StandIns};
use crate::stream::{Meter, Traffic};
use crate::verdict::{Reason, Verdict};

/// A sandbox's policy, names, log and counters. Clones share them. It runs no task of its own.
#[derive(Clone)]
pub struct Network(Arc<Sandbox>);

pub(crate) struct Sandbox {
    pub gateway: Arc<Shared>,
    pub secrets: Arc<dyn Secrets>,
    pub stand_ins: Arc<StandIns>,
    pub log: Log,
    pub meter: Meter,
    pub pace: Pace,
    pub slots: Slots,
    threads: Arc<Semaphore>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    rules: Arc<Rules>,
    open: HashMap<u64, Open>,
    next_id: u64,
}

struct Open {
    target: Target,
    grant: Grant,
    /// The real addresses that it has been cleared to dial.
    addresses: HashSet<IpAddr>,
    closing: CancellationToken,
}

impl Network {
    pub(crate) fn new(
        gateway: Arc<Shared>,
        secrets: Arc<dyn Secrets>,
        names: NameMap,
        store: Arc<dyn NameStore>,
    ) -> Self {
        Self(Arc::new(Sandbox {
            gateway,
            secrets,
            stand_ins: StandIns::new(names, store),
            log: Log::default(),
            meter: Meter::default(),
            pace: Pace::default(),
            slots: Slots::new(),
            threads: Arc::new(Semaphore::new(limits::THREADS)),
            state: Mutex::default(),
        }))
    }

    /// Serves the VM in `namespace` until the attachment is dropped. The namespace may have been
    /// attached before. Several VMs may be attached at once, as during a rollback.
    pub async fn attach(&self, namespace: BorrowedFd<'_>) -> Result<Attachment, AttachError> {
        Ok(self.serve(Listeners::open(namespace).await?))
    }

    /// The quick half of [`Network::attach`]. Call it within a Tokio runtime.
    pub fn serve(&self, listeners: Listeners) -> Attachment {
        Attachment::start(self.0.clone(), listeners)
    }

    pub fn policy(&self) -> Arc<Rules> {
        self.0.rules()
    }

    /// Replaces the policy, and resets the open connections that it would not have allowed as
    /// they are. They forward nothing that arrives after this returns.
    pub fn set_policy(&self, rules: Rules) {
        let mut state = self.0.state.lock();
        state.open.retain(|_, open| {
            let Err(verdict) = open.review(&rules) else { return true };
            open.closing.cancel();
            self.0.record(
                Kind::Connection,
                &open.target,
                &Verdict { reason: Reason::Revoked, ..verdict },
            );
            false
        });
        state.rules = Arc::new(rules);
    }

    /// Of both directions and all connections together, open ones too.
    pub fn set_rate(&self, bytes_per_s: Option<u64>) {
        self.0.pace.set(bytes_per_s);
    }

    /// The map to store with a checkpoint. Take it once the guest's memory has been captured.
    pub fn names(&self) -> NameMap {
        self.0.stand_ins.export()
    }

    /// Takes in a checkpoint's map, before its guest runs, and saves the result. Where the two
    /// disagree the checkpoint wins, for its addresses are the ones in that guest's memory.
    pub async fn restore_names(&self, names: NameMap) -> io::Result<()> {
        self.0.stand_ins.import(names).await
    }

    pub fn log(&self) -> &Log {
        &self.0.log
    }

    pub fn traffic(&self) -> Traffic {
        self.0.meter.read()
    }
}

impl Open {
    fn review(&mut self, rules: &Rules) -> Result<(), Verdict> {
        let new = rules.decide(&self.target)?;
        self.addresses.iter().try_for_each(|&it| rules.decide_address(it, self.target.port))?;
        if !self.grant.survives(&new) {
            return Err(Verdict::new(Reason::Revoked, "the rules for this host changed"));
        }
        // The handling stays what it was when the connection was opened.
        self.grant.injections = new.injections;
        Ok(())
    }
}

impl Sandbox {
    pub(crate) fn rules(&self) -> Arc<Rules> {
        self.state.lock().rules.clone()
    }

    pub(crate) fn record(&self, kind: Kind, target: &Target, verdict: &Verdict) {
        self.log.record(kind, &target.host, Some(target.port), verdict);
    }

    /// Runs blocking work within the sandbox's share of threads.
    pub(crate) async fn on_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let turn = self.threads.clone().acquire_owned().await.map_err(io::Error::other)?;
        let thread = tokio::task::spawn_blocking(move || {
            // Held by the thread, which goes on even if the guest hangs up.
            let _turn = turn;
            work()
        });
        thread.await?
    }

    /// Judges a new connection. `closing` is cancelled if a later policy forbids it.
    pub(crate) fn admit(
        self: &Arc<Self>,
        target: &Target,
        closing: &CancellationToken,
    ) -> Result<(Pass, Grant), Verdict> {
        let mut state = self.state.lock();
        let grant = state.rules.decide(target)?;
        let (id, target, closing) = (state.next_id, target.clone(), closing.clone());
        state.next_id += 1;
        state
            .open
            .insert(id, Open { target, grant: grant.clone(), addresses: HashSet::new(), closing });
        Ok((Pass { sandbox: self.clone(), id }, grant))
    }
}

/// An admitted connection's place on the list. Nothing can be dialled without one.
pub(crate) struct Pass {
    sandbox: Arc<Sandbox>,
    id: u64,
}

impl Pass {
    /// Judges a real address, and remembers it for later policies to judge.
    pub(crate) fn clear(&self, address: IpAddr) -> Result<(), Verdict> {
        let state = &mut *self.sandbox.state.lock();
        let revoked = || Verdict::new(Reason::Revoked, "the policy changed");
        let open = state.open.get_mut(&self.id).ok_or_else(revoked)?;
        state.rules.decide_address(address, open.target.port)?;
        open.addresses.insert(address);
        if open.addresses.len() > limits::ADDRESSES {
            open.closing.cancel();
        }
        Ok(())
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.sandbox.state.lock().open.remove(&self.id);
    }
}
