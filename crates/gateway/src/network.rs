//! One sandbox's network, which outlives any one VM.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use warren_model::Outside;

use crate::attachment::Attachment;
use crate::gateway::Gateway;
use crate::limits;
use crate::log::{Kind, Log};
use crate::namespace::{AttachError, Listeners};
use crate::policy::Rules;
use crate::rate_limit::RateLimiter;
use crate::sandbox::Sandbox;
use crate::secret::Secrets;
use crate::slots::Slots;
use crate::stand_in::{NameMap, NameStore, StandIns};
use crate::stream::{Meter, Traffic};
use crate::verdict::{Reason, Verdict};

/// A sandbox's policy, names, log and counters. Clones share them. It runs no task of its own.
#[derive(Clone)]
pub struct Network(Arc<Sandbox>);

impl Gateway {
    /// A sandbox's network, which refuses everything until it is given a policy. `names` is the
    /// map that `store` last saved, or the default for a new sandbox.
    pub fn network(
        &self,
        secrets: Arc<dyn Secrets>,
        names: NameMap,
        store: Arc<dyn NameStore>,
    ) -> Network {
        Network(Arc::new(Sandbox {
            gateway: self.0.clone(),
            secrets,
            stand_ins: StandIns::new(names, store),
            log: Log::default(),
            observer: Mutex::default(),
            meter: Meter::default(),
            rate_limiter: RateLimiter::default(),
            slots: Slots::new(),
            threads: Arc::new(Semaphore::new(limits::THREADS)),
            state: Mutex::default(),
        }))
    }
}

impl Network {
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

    /// Limits the combined rate of all connections in both directions, including open ones.
    pub fn set_rate(&self, bytes_per_s: Option<u64>) {
        self.0.rate_limiter.set(bytes_per_s);
    }

    /// The map to store with a checkpoint. Take it once the guest's memory has been captured.
    pub fn names(&self) -> NameMap {
        self.0.stand_ins.export()
    }

    /// Merges a checkpoint's map, before its guest runs, and saves the result. The checkpoint wins
    /// a conflict, since its addresses are the ones in that guest's memory.
    pub async fn restore_names(&self, names: NameMap) -> io::Result<()> {
        self.0.stand_ins.import(names).await
    }

    /// Replaces the function that hears of each request that may write, and of each piece that the
    /// guest sends uninspected. It is called before those leave, and must be quick.
    pub fn observe(&self, observer: impl Fn(&Outside) + Send + Sync + 'static) {
        *self.0.observer.lock() = Some(Arc::new(observer));
    }

    pub fn log(&self) -> &Log {
        &self.0.log
    }

    pub fn traffic(&self) -> Traffic {
        self.0.meter.read()
    }
}
