//! Measures a cluster's control plane against simulated nodes. `tests/cluster/test_scale.py` runs
//! it.
//!
//! Each node joins, keeps its lease and writes its records over the real link, as a real one does
//! for a create and a delete. It starts no VM.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Parser;
use futures_util::future::try_join_all;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::net::TcpListener;
use warren_client::{Client, Endpoint, parse_url};
use warren_cluster::{Channel, ControlCall, Credentials, Envelope, Link, NodeCall, Peer, Settings};
use warren_model::{CheckpointId, Code, SandboxId, VmId, Vmm};
use warren_node_api::lifecycle::{Effect, Input};
use warren_node_api::{
    Record, Report, Request, SandboxState, StateUpdate, Submission, Unsettled, Used,
};

const WARM_UP: usize = 50;
const TIMED: usize = 300;
const CLIENTS: usize = 16;

#[derive(Parser)]
struct Arguments {
    #[arg(long)]
    nodes: usize,
    /// For how long creates are sustained.
    #[arg(long)]
    seconds: u64,
    /// Each replica's cluster listener.
    #[arg(long, required = true)]
    control: Vec<String>,
    /// Each replica's API.
    #[arg(long, required = true)]
    url: Vec<String>,
    /// That of the base template's boots.
    #[arg(long)]
    fingerprint: String,
    #[arg(long, env = "WARREN_JOIN_TOKEN")]
    join_token: String,
    #[arg(long, env = "WARREN_API_KEY")]
    key: String,
}

struct SimulatedNode {
    control: Peer,
    credentials: Credentials,
}

impl SimulatedNode {
    async fn join(arguments: &Arguments, link: &Link, number: usize) -> Result<()> {
        let name = format!("simulated-{number}");
        let node = Arc::new(Self {
            control: link.peer(&arguments.control[number % arguments.control.len()]),
            credentials: Credentials { pass: name.clone(), node: name },
        });
        let listener = TcpListener::bind((node.control.local_address().await?, 0)).await?;
        let (address, report) =
            (listener.local_addr()?.to_string(), report(&arguments.fingerprint));
        let Settings { lease, .. } = node.ask(ControlCall::Settings).await?;
        node.ask::<Unsettled>(ControlCall::Join { address, lease, report: report.clone() }).await?;

        let (link, answerer) = (link.clone(), node.clone());
        let answer = move |call, channel| answerer.clone().answer(call, channel);
        tokio::spawn(async move { link.serve(listener, answer).await });
        tokio::spawn(async move {
            while node
                .ask::<bool>(ControlCall::Beat { report: report.clone(), leaving: false })
                .await
                .is_ok()
            {
                tokio::time::sleep(lease / 6).await;
            }
        });
        Ok(())
    }

    async fn ask<T: DeserializeOwned>(&self, message: ControlCall) -> warren_model::Result<T> {
        let envelope = Envelope::new(self.credentials.clone(), message);
        self.control.call(&envelope).await.map_err(|error| Code::Internal.because(error))?
    }

    async fn answer(
        self: Arc<Self>,
        call: Envelope<NodeCall>,
        mut channel: Channel,
    ) -> std::io::Result<()> {
        let NodeCall::Submit { sandbox, submission } = call.message else { return Ok(()) };
        channel.send(&warren_model::Result::<()>::Ok(()))?;
        channel.reply(self.carry_out(sandbox, submission).await)
    }

    async fn carry_out(
        &self,
        sandbox: SandboxId,
        submission: Submission,
    ) -> warren_model::Result<SandboxState> {
        let record @ Record { revision, .. } =
            self.ask(ControlCall::Read { sandbox: sandbox.clone() }).await?;
        let completes = submission.operation;
        if let Request::Delete(purge) = submission.request {
            let used =
                Used { running: Duration::from_secs(1), cpu: Duration::ZERO, egress_bytes: 0 };
            self.ask::<()>(ControlCall::AddUsage { sandbox: sandbox.clone(), used }).await?;
            return self
                .ask(ControlCall::Remove { sandbox, purge, completes, actor: submission.actor })
                .await
                .map(|()| record.state);
        }
        self.ask::<serde_json::Value>(ControlCall::Names { sandbox: sandbox.clone() }).await?;
        let (_, Some(Effect::Launch(plan))) = record.next(Input::Request(submission.request))?
        else {
            return Ok(record.state);
        };
        let (state, _) =
            record.next(Input::Launched { size: plan.size, plan, vm: VmId::generate() })?;
        let update = StateUpdate {
            sandbox,
            revision: revision + 1,
            state: state.clone(),
            checkpoint: None,
            completes,
            actor: Default::default(),
        };
        self.ask(ControlCall::Write(update)).await.map(|()| state)
    }
}

fn report(fingerprint: &str) -> Report {
    Report {
        vmm: Vmm::Qemu,
        vmm_version: "simulated".into(),
        cpu: "simulated".into(),
        series: "simulated".into(),
        formats: Vec::new(),
        fingerprint: fingerprint.into(),
        memory_mib: 256 << 10,
        capacity_mib: 1 << 20,
        reflinks: true,
        has_room: true,
        object_store_fails: false,
        vms: 0,
        store_free_bytes: 0,
        standbys: Default::default(),
        damaged_layers: 0,
        waiting: Vec::new(),
        addresses: Vec::new(),
        cached: (0..32).map(|_| CheckpointId::generate()).collect(),
    }
}

/// Returns how long the create took.
async fn create_and_delete(client: &Client) -> Result<Duration> {
    let began = Instant::now();
    let sandbox = client.change_sandbox(&["sandboxes"], &json!({})).await?;
    let took = began.elapsed();
    client.delete_sandbox(&sandbox.id, false).await.map(|_| took)
}

/// Returns how many it made.
async fn keep_creating(client: &Client, until: Instant) -> Result<u32> {
    let mut count = 0;
    while Instant::now() < until {
        create_and_delete(client).await?;
        count += 1;
    }
    Ok(count)
}

#[tokio::main]
async fn main() -> Result<()> {
    #[allow(deprecated, reason = "it is the provider that the program uses")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let arguments = Arguments::parse();
    let link = Link::new(&arguments.join_token)?;
    for number in 0..arguments.nodes {
        SimulatedNode::join(&arguments, &link, number).await?;
    }
    // So that each replica has read the node cache again.
    tokio::time::sleep(Duration::from_secs(2)).await;
    let client = |url: &String| Endpoint::remote(parse_url(url)?, &arguments.key).map(Client::new);
    let clients: Vec<_> = arguments.url.iter().map(client).collect::<Result<_>>()?;

    let mut times = Vec::new();
    for client in clients.iter().cycle().take(WARM_UP + TIMED) {
        times.push(create_and_delete(client).await?.as_secs_f64() * 1000.0);
    }
    let times = &mut times[WARM_UP..];
    times.sort_by(f64::total_cmp);

    let began = Instant::now();
    let until = began + Duration::from_secs(arguments.seconds);
    let loads = clients.iter().cycle().take(CLIENTS).map(|client| keep_creating(client, until));
    let creates: u32 = try_join_all(loads).await?.into_iter().sum();
    let [p50, p90, p99] = [50, 90, 99].map(|percent| times[TIMED * percent / 100]);
    let per_second = f64::from(creates) / began.elapsed().as_secs_f64();
    println!(
        "{}",
        json!({"p50_ms": p50, "p90_ms": p90, "p99_ms": p99, "creates": creates, "per_second": per_second})
    );
    Ok(())
}
