//! The API, control and a node together in this process, on machines that are simulated.

#![cfg(test)]

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use serde_json::json;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use warren_api::{Listeners, Settings};
use warren_client::{Client, Endpoint, code_of, parse_url};
use warren_control::{DataDir, Standalone};
use warren_model::{Checkpoint, CheckpointId, Code, Sandbox, State, Vmm};
use warren_node::simulation::{SimulatedNode, World};

/// Only something that is stuck takes this long.
const STUCK: Duration = Duration::from_secs(60);

struct Server {
    client: Client,
    world: World,
    _folder: TempDir,
}

impl Server {
    async fn start() -> Result<Self> {
        #[allow(deprecated, reason = "it is the provider that the program uses")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let (folder, world) = (TempDir::new()?, World::default());
        let data_dir = DataDir::new(&folder.path().join("data"))?;
        let control = Standalone::open(data_dir.clone(), Vec::new()).await?;
        let records = control.record_store(Vmm::Qemu, SimulatedNode::CAPACITY_MIB);
        let node = SimulatedNode::new(&world, records, control.gateway().clone());
        let control = control.start(node, Arc::new(|_| {})).await?;
        control.templates.boot_base().await?;

        let api = TcpListener::bind("127.0.0.1:0").await?;
        let url = parse_url(&format!("http://{}", api.local_addr()?))?;
        let (listeners, never) = (Listeners { api, data: None }, CancellationToken::new());
        tokio::spawn(warren_api::serve(control, listeners, Settings::default(), never));
        let key = std::fs::read_to_string(data_dir.admin_key())?;
        Ok(Self { client: Client::new(Endpoint::local(url, key.trim())?), world, _folder: folder })
    }

    async fn sandboxes(&self) -> Result<Vec<Sandbox>> {
        self.client.list(&["sandboxes"], &[]).await
    }

    async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        self.client.list(&["checkpoints"], &[]).await
    }

    fn stored(&self) -> BTreeSet<CheckpointId> {
        self.world.facts().checkpoints.keys().cloned().collect()
    }

    async fn take(&self, step: &Step) -> Result<()> {
        let (client, sandboxes) = (&self.client, self.sandboxes().await?);
        let sandbox = (!sandboxes.is_empty()).then(|| step.target.get(&sandboxes));
        let (path, body) = match (step.action, sandbox) {
            (Action::Create, _) | (_, None) => (vec!["sandboxes"], json!({})),
            (Action::Post(verb), Some(it)) => (vec!["sandboxes", &it.id, verb], json!({})),
            (Action::Rollback, Some(it)) => {
                (vec!["sandboxes", &it.id, "rollback"], json!({"checkpoint": it.checkpoint_id}))
            }
            (Action::Delete { purge }, Some(it)) => {
                return client.delete_sandbox(&it.id, purge).await.map(drop);
            }
            (Action::KillVmm, _) => {
                let facts = self.world.facts();
                let vm = facts.vms.values().nth(step.target.index(facts.vms.len().max(1)));
                vm.inspect(|vm| vm.dead.cancel());
                return Ok(());
            }
        };
        client.operate(client.post(&path, &body).await?).await.map(drop)
    }

    /// A failure of a machine or a lost race may be reported, but never a fault of the server.
    async fn act_as_one_client(&self, steps: &[Step]) {
        for step in steps {
            if let Err(error) = timeout(STUCK, self.take(step)).await.expect("a request is stuck") {
                let code = code_of(&error).expect("the server did not answer");
                assert!(code != Code::Internal, "{step:?}: {error}");
            }
        }
    }
}

async fn eventually(what: &str, holds: impl AsyncFn() -> bool) {
    let waiting = async {
        while !holds().await {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(STUCK, waiting).await.unwrap_or_else(|_| panic!("never true: {what}"));
}

#[derive(Clone, Copy, Debug)]
enum Action {
    Create,
    Post(&'static str),
    Rollback,
    Delete { purge: bool },
    KillVmm,
}

#[derive(Clone, Debug)]
struct Step {
    action: Action,
    target: Index,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let verbs = proptest::sample::select(&["pause", "resume", "checkpoints", "fork"][..]);
    let action = prop_oneof![
        1 => Just(Action::Create),
        8 => verbs.prop_map(Action::Post),
        2 => Just(Action::Rollback),
        2 => any::<bool>().prop_map(|purge| Action::Delete { purge }),
        1 => Just(Action::KillVmm),
    ];
    let step = (action, any::<Index>()).prop_map(|(action, target)| Step { action, target });
    proptest::collection::vec(step, 40)
}

async fn check(clients: &[Vec<Step>], failure_percent: u64) -> Result<()> {
    let server = Server::start().await?;
    let of_templates = server.stored();
    server.world.facts().failure_percent = failure_percent;
    join_all(clients.iter().map(|steps| server.act_as_one_client(steps))).await;
    server.world.facts().failure_percent = 0;
    assert!(server.stored() != of_templates, "nothing was captured");

    // Whatever state each sandbox was left in, it runs again, on exactly one VM.
    let sandboxes = server.sandboxes().await?;
    for sandbox in &sandboxes {
        eventually("the sandbox resumes", async || {
            let path = ["sandboxes", &sandbox.id, "resume"];
            let resumed = server.client.change_sandbox(&path, &json!({})).await;
            resumed.is_ok_and(|it| it.state == State::Running)
        })
        .await;
    }
    eventually("each has one VM", async || server.world.facts().vms.len() == sandboxes.len()).await;
    for checkpoint in server.checkpoints().await? {
        assert!(server.stored().contains(&checkpoint.id), "{checkpoint:?} was collected");
    }

    for sandbox in &sandboxes {
        server.client.delete_sandbox(&sandbox.id, true).await?;
    }
    for checkpoint in server.checkpoints().await? {
        server.client.delete(&["checkpoints", &checkpoint.id]).await?;
    }
    eventually("only templates are stored", async || server.stored() == of_templates).await;
    assert!(server.world.facts().vms.is_empty());
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4,
        max_shrink_iters: 0,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn concurrent_requests_on_failing_machines_lose_no_sandbox_and_leak_nothing(
        clients in proptest::collection::vec(steps(), 4),
        failure_percent in 0..20u64,
    ) {
        tokio::runtime::Runtime::new()?.block_on(check(&clients, failure_percent)).unwrap();
    }
}
