//! Each sandbox's network. It outlives the sandbox's task, so that a resume finds it ready.

mod owner;
mod saved_log;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use warren_gateway::{Gateway, NameMap, Network};
use warren_model::{Result, SandboxId};
use warren_node_api::{Owner, RecordStore};

use self::owner::{OwnerRecords, Waiting};
use self::saved_log::SavedLog;

/// How many unused networks stay cached.
const IDLE_NETWORKS: usize = 256;

pub(crate) struct Networks {
    gateway: Gateway,
    records: Arc<dyn RecordStore>,
    known: Mutex<HashMap<SandboxId, Known>>,
    waiting: Arc<Waiting>,
}

pub(crate) struct SandboxNetwork {
    pub network: Network,
    pub log: Arc<SavedLog>,
    _saving: AbortOnDropHandle<()>,
}

struct Known {
    network: Arc<SandboxNetwork>,
    last_held: Instant,
}

impl Networks {
    pub(crate) fn new(gateway: Gateway, records: Arc<dyn RecordStore>) -> Self {
        Self { gateway, records, known: Mutex::default(), waiting: Arc::default() }
    }

    /// The sandbox's network, shared for as long as anybody holds it. A new one denies all traffic.
    pub(crate) async fn of(&self, sandbox: &SandboxId) -> Result<Arc<SandboxNetwork>> {
        if let Some(known) = self.known.lock().get_mut(sandbox) {
            known.last_held = Instant::now();
            return Ok(known.network.clone());
        }
        let network =
            self.network(Owner::Sandbox(sandbox.clone()), self.records.names(sandbox).await?);
        let log = Arc::new(SavedLog::new(sandbox.clone(), network.clone(), self.records.clone()));
        let _saving = AbortOnDropHandle::new(tokio::spawn(log.clone().keep_saving()));
        let network = Arc::new(SandboxNetwork { network, log, _saving });
        let new = Known { network, last_held: Instant::now() };
        let mut known = self.known.lock();
        let network = known.entry(sandbox.clone()).or_insert(new).network.clone();
        trim(&mut known);
        Ok(network)
    }

    /// A network for one VM of a build. It denies all traffic until it is given a policy.
    pub(crate) fn for_build(&self, ticket: String) -> Network {
        self.network(Owner::Build(ticket), NameMap::default())
    }

    fn network(&self, owner: Owner, names: NameMap) -> Network {
        let (records, waiting) = (self.records.clone(), self.waiting.clone());
        self.gateway.network(Arc::new(OwnerRecords { records, owner, waiting }), names)
    }

    /// Releases or refuses what waits for this approval, if anything still does.
    pub(crate) fn decide(&self, approval: &str, is_approved: bool) {
        self.waiting.lock().remove(approval).map(|waiting| waiting.send(is_approved));
    }

    pub(crate) fn forget(&self, sandbox: &SandboxId) {
        self.known.lock().remove(sandbox);
    }
}

fn trim(networks: &mut HashMap<SandboxId, Known>) {
    let (now, mut idle) = (Instant::now(), Vec::new());
    for (sandbox, known) in networks.iter_mut() {
        match Arc::strong_count(&known.network) {
            1 => idle.push((known.last_held, sandbox.clone())),
            _ => known.last_held = now,
        }
    }
    idle.sort_unstable();
    for (_, sandbox) in idle.iter().rev().skip(IDLE_NETWORKS) {
        networks.remove(sandbox);
    }
}
