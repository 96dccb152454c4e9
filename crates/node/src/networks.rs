//! Each sandbox's network. It outlives the sandbox's task, so that a pause does not lose its log.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use parking_lot::Mutex;
use warren_gateway::{
    Gateway, NameMap, NameStore, Network, Secret, SecretError, SecretValue, Secrets,
};
use warren_model::{Result, SandboxId};
use warren_node_api::{Owner, RecordStore};

/// How many unused networks stay cached. Evicting one loses only its log.
const IDLE_NETWORKS: usize = 256;

pub(crate) struct Networks {
    gateway: Gateway,
    records: Arc<dyn RecordStore>,
    known: Mutex<HashMap<SandboxId, Known>>,
}

struct Known {
    network: Arc<Network>,
    last_held: Instant,
}

impl Networks {
    pub(crate) fn new(gateway: Gateway, records: Arc<dyn RecordStore>) -> Self {
        Self { gateway, records, known: Mutex::default() }
    }

    /// The sandbox's network, shared for as long as anybody holds it. A new one denies all traffic.
    pub(crate) async fn of(&self, sandbox: &SandboxId) -> Result<Arc<Network>> {
        if let Some(known) = self.known.lock().get_mut(sandbox) {
            known.last_held = Instant::now();
            return Ok(known.network.clone());
        }
        let account = self.account(Owner::Sandbox(sandbox.clone()));
        let network =
            self.gateway.network(account.clone(), self.records.names(sandbox).await?, account);
        let new = Known { network: Arc::new(network), last_held: Instant::now() };
        let mut known = self.known.lock();
        let network = known.entry(sandbox.clone()).or_insert(new).network.clone();
        trim(&mut known);
        Ok(network)
    }

    /// A network for one VM of a build. It denies all traffic until it is given a policy.
    pub(crate) fn for_build(&self, ticket: String) -> Network {
        let account = self.account(Owner::Build(ticket));
        self.gateway.network(account.clone(), NameMap::default(), account)
    }

    fn account(&self, owner: Owner) -> Arc<OwnerRecords> {
        Arc::new(OwnerRecords { records: self.records.clone(), owner })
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

/// Gives the gateway one sandbox's or build's secrets and name map, from the record store.
struct OwnerRecords {
    records: Arc<dyn RecordStore>,
    owner: Owner,
}

#[async_trait]
impl Secrets for OwnerRecords {
    async fn get(&self, name: &str) -> Result<Secret, SecretError> {
        let found = self.records.secret(&self.owner, name).await.map_err(|error| {
            tracing::warn!(name, %error, "cannot read a secret");
            SecretError::Unavailable
        })?;
        let secret = found.ok_or(SecretError::NotFound)?;
        let hosts = secret.hosts.map(|hosts| hosts.iter().map(|host| host.parse()).collect());
        let hosts = hosts.transpose().map_err(|_| SecretError::Unavailable)?;
        Ok(Secret { value: SecretValue::new(secret.value), hosts })
    }
}

#[async_trait]
impl NameStore for OwnerRecords {
    async fn save(&self, names: NameMap) -> io::Result<()> {
        match &self.owner {
            Owner::Sandbox(id) => {
                self.records.save_names(id, names).await.map_err(io::Error::other)
            }
            // A build's VM is never adopted, and its checkpoints carry their own name maps.
            Owner::Build(_) => Ok(()),
        }
    }
}
