//! What all of one sandbox's connections share.
//!
//! The policy and the list of open connections are under one lock. A connection is therefore either
//! checked against a new policy, or on the list when that policy arrives.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use warren_privsep::Link;

use super::rate_limit::RateLimiter;
use super::reporter::Reporter;
use super::slots::Slots;
use super::tls::Tls;
use crate::limits;
use crate::messages::{NetworkId, ToServer};
use crate::name::Target;
use crate::policy::{Grant, Rules};
use crate::secret::{Secret, SecretError, refusal};
use crate::threads::Threads;
use crate::verdict::{Kind, Reason, Verdict};

pub(crate) struct Sandbox {
    id: NetworkId,
    server: Arc<Link>,
    pub tls: Arc<Tls>,
    pub reporter: Reporter,
    pub rate_limiter: RateLimiter,
    pub slots: Slots,
    /// Changed only under the lock of `state`.
    pub rules: watch::Sender<Arc<Rules>>,
    pub threads: Threads,
    secret_lookups: Semaphore,
    buffered_bytes: Arc<Semaphore>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open: HashMap<u64, Open>,
    next_id: u64,
}

struct Open {
    target: Target,
    grant: Grant,
    /// The real addresses that the policy has let this connection dial.
    addresses: HashSet<IpAddr>,
    closing: CancellationToken,
}

impl Open {
    fn review(&mut self, rules: &Rules) -> Result<(), Verdict> {
        let new = rules.decide(&self.target)?;
        self.addresses.iter().try_for_each(|&it| rules.decide_address(it, self.target.port))?;
        if !self.grant.survives(&new) {
            return Err(Verdict::new(Reason::Revoked, "the rules for this host changed"));
        }
        // The handling stays what it was when the connection was opened.
        self.grant = Grant { handling: self.grant.handling, ..new };
        Ok(())
    }
}

impl Sandbox {
    pub(super) fn new(id: NetworkId, server: Arc<Link>, tls: Arc<Tls>) -> Arc<Self> {
        Arc::new(Self {
            id,
            reporter: Reporter::new(id, server.clone()),
            server,
            tls,
            rate_limiter: RateLimiter::default(),
            slots: Slots::new(),
            rules: watch::Sender::default(),
            threads: Threads::default(),
            secret_lookups: Semaphore::new(limits::THREADS),
            buffered_bytes: Arc::new(Semaphore::new(limits::BUFFERED_BYTES)),
            state: Mutex::default(),
        })
    }

    pub(crate) fn rules(&self) -> Arc<Rules> {
        self.rules.borrow().clone()
    }

    /// Resets the open connections that the policy would not have allowed as they are.
    pub(super) fn set_policy(&self, rules: Rules) {
        let mut state = self.state.lock();
        state.open.retain(|_, open| {
            let Err(verdict) = open.review(&rules) else { return true };
            open.closing.cancel();
            let verdict = Verdict { reason: Reason::Revoked, ..verdict };
            self.record(Kind::Connection, &open.target, &verdict);
            false
        });
        self.rules.send_replace(Arc::new(rules));
    }

    pub(crate) fn record(&self, kind: Kind, target: &Target, verdict: &Verdict) {
        self.reporter.decision(kind, &target.host, Some(target.port), verdict);
    }

    pub(super) async fn call<Reply: DeserializeOwned>(
        &self,
        call: ToServer,
    ) -> Result<(Reply, Vec<OwnedFd>), Verdict> {
        let reply = self.server.call(&(self.id, call)).await;
        reply.map_err(|_| Verdict::new(Reason::InternalError, "the server gave no answer"))
    }

    /// The worker asks for a secret each time that it needs it, and keeps none.
    pub(crate) async fn secret(&self, name: &str) -> Result<Secret, Verdict> {
        let asking = async {
            let _turn = self.secret_lookups.acquire().await.ok()?;
            Some(self.call(ToServer::Secret(name.into())).await.ok()?.0)
        };
        let answer: Option<Result<_, SecretError>> =
            timeout(limits::HANDSHAKE_TIME, asking).await.ok().flatten();
        let secret = answer.unwrap_or(Err(SecretError::Unavailable));
        secret.map_err(|error| refusal(Reason::SecretUnavailable, name, error))
    }

    /// Waits until the sandbox may hold this many more bytes of requests in memory.
    pub(crate) async fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Verdict> {
        let room = self.buffered_bytes.clone().acquire_many_owned(bytes as u32).await;
        room.map_err(|error| Verdict::new(Reason::InternalError, error))
    }

    /// Applies the policy to a new connection. `closing` is cancelled if a later one forbids it.
    pub(crate) fn admit(
        self: &Arc<Self>,
        target: &Target,
        closing: &CancellationToken,
    ) -> Result<(Registration, Grant), Verdict> {
        let mut state = self.state.lock();
        let grant = self.rules().decide(target)?;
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
        self.sandbox.rules().decide_address(address, open.target.port)?;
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
