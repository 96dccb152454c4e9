//! What all of one sandbox's connections share.
//!
//! The policy and the list of open connections are under one lock. A connection is therefore either
//! checked against a new policy, or on the list when that policy arrives.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use warren_model::Outside;

use crate::gateway::Shared;
use crate::limits;
use crate::log::{Kind, Log};
use crate::name::Target;
use crate::policy::{Grant, Rules};
use crate::rate_limit::RateLimiter;
use crate::secret::Secrets;
use crate::slots::Slots;
use crate::stand_in::StandIns;
use crate::stream::Meter;
use crate::verdict::{Reason, Verdict};

pub(crate) type Observer = Arc<dyn Fn(&Outside) + Send + Sync>;

pub(crate) struct Sandbox {
    pub gateway: Arc<Shared>,
    pub secrets: Arc<dyn Secrets>,
    pub stand_ins: Arc<StandIns>,
    pub log: Log,
    pub observer: Mutex<Option<Observer>>,
    pub meter: Meter,
    pub rate_limiter: RateLimiter,
    pub slots: Slots,
    pub threads: Arc<Semaphore>,
    pub state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    pub rules: Arc<Rules>,
    pub open: HashMap<u64, Open>,
    pub next_id: u64,
}

pub(crate) struct Open {
    pub target: Target,
    pub grant: Grant,
    /// The real addresses that the policy has let this connection dial.
    pub addresses: HashSet<IpAddr>,
    pub closing: CancellationToken,
}

impl Open {
    pub(crate) fn review(&mut self, rules: &Rules) -> Result<(), Verdict> {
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

    pub(crate) fn report(&self, outside: &Outside) {
        let observer = self.observer.lock().clone();
        observer.inspect(|observer| observer(outside));
    }

    /// Runs blocking work within the sandbox's share of threads.
    pub(crate) async fn on_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let turn = self.threads.clone().acquire_owned().await.map_err(io::Error::other)?;
        let thread = tokio::task::spawn_blocking(move || {
            // The thread holds the permit, since it keeps running even if the guest hangs up.
            let _turn = turn;
            work()
        });
        thread.await?
    }

    /// Applies the policy to a new connection. `closing` is cancelled if a later one forbids it.
    pub(crate) fn admit(
        self: &Arc<Self>,
        target: &Target,
        closing: &CancellationToken,
    ) -> Result<(Registration, Grant), Verdict> {
        let mut state = self.state.lock();
        let grant = state.rules.decide(target)?;
        let (id, target, closing) = (state.next_id, target.clone(), closing.clone());
        state.next_id += 1;
        state
            .open
            .insert(id, Open { target, grant: grant.clone(), addresses: HashSet::new(), closing });
        Ok((Registration { sandbox: self.clone(), id }, grant))
    }
}

/// An admitted connection's entry in the list of open connections. Dialling requires one.
pub(crate) struct Registration {
    sandbox: Arc<Sandbox>,
    id: u64,
}

impl Registration {
    /// Checks a real address against the policy, and records it for later policies to check.
    pub(crate) fn check_address(&self, address: IpAddr) -> Result<(), Verdict> {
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

impl Drop for Registration {
    fn drop(&mut self) {
        self.sandbox.state.lock().open.remove(&self.id);
    }
}
