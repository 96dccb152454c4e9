//! Metrics, and a log line for each request.
//!
//! Labels come from closed sets, never from what a client sent. Query strings and headers are
//! never logged, since tokens travel in them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::{self, MatchedPath, Request};
use axum::http::{Method, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;
use warren_control::Control;
use warren_model::{Code, Error, NodeInfo, NodeState, Operation, Result, State, word};

use crate::serving::Peer;

/// Stands for the status of a request whose client left before the reply, as in nginx.
const ABANDONED: u16 = 499;
const LOGGED_PATH_CHARS: usize = 256;

type Labels<const N: usize> = [(&'static str, String); N];
type Gauge = gauge::Gauge<u64, AtomicU64>;

/// In a reply's extensions, the id of the key that asked for it.
#[derive(Clone)]
pub(crate) struct KeyId(pub String);

pub(crate) struct Telemetry {
    registry: Registry,
    requests: Family<Labels<3>, Counter>,
    request_seconds: Family<Labels<2>, Histogram>,
    operations: Family<Labels<2>, Counter>,
    operation_seconds: Family<Labels<2>, Histogram>,
    sandboxes: Family<Labels<1>, Gauge>,
    vmm: Family<Labels<1>, Gauge>,
    nodes: Family<Labels<1>, Gauge>,
    vms: Gauge,
    memory_reserved: Gauge,
    memory_capacity: Gauge,
    store_free: Gauge,
    store_damaged: Gauge,
}

impl Telemetry {
    pub(crate) fn new() -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        fn seconds() -> Family<Labels<2>, Histogram> {
            // From a millisecond to two minutes.
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 18)))
        }
        let mut registry = Registry::with_prefix("warren");
        let to = &mut registry;
        Self {
            vmm: add(to, "vmm", "The VMMs in use", Family::default()),
            nodes: add(to, "nodes", "Nodes in each state", Family::default()),
            requests: add(to, "http_requests", "Requests answered", Family::default()),
            request_seconds: add(
                to,
                "http_request_duration_seconds",
                "Time until a reply begins",
                seconds(),
            ),
            operations: add(to, "operations", "Operations ended", Family::default()),
            operation_seconds: add(
                to,
                "operation_duration_seconds",
                "Time that operations took",
                seconds(),
            ),
            sandboxes: add(to, "sandboxes", "Sandboxes in each state", Family::default()),
            vms: add(to, "vms", "VMs running", Gauge::default()),
            memory_reserved: add(
                to,
                "memory_reserved_bytes",
                "The sizes of running sandboxes, added up",
                Gauge::default(),
            ),
            memory_capacity: add(
                to,
                "memory_capacity_bytes",
                "The most that may be reserved",
                Gauge::default(),
            ),
            store_free: add(
                to,
                "store_free_bytes",
                "Room for disks and checkpoints",
                Gauge::default(),
            ),
            store_damaged: add(
                to,
                "store_damaged_layers",
                "Files of checkpoints that have been found damaged",
                Gauge::default(),
            ),
            registry,
        }
    }

    /// Counts and logs each request to `router`.
    pub(crate) fn observe(self: &Arc<Self>, router: Router) -> Router {
        router.layer(from_fn_with_state(self.clone(), observe))
    }

    pub(crate) async fn count_operations(&self, mut ended: Receiver<(Operation, Duration)>) {
        loop {
            match ended.recv().await {
                Ok((operation, took)) => {
                    let labels =
                        [("kind", word(&operation.kind)), ("outcome", word(&operation.state))];
                    self.operations.get_or_create(&labels).inc();
                    self.operation_seconds.get_or_create(&labels).observe(took.as_secs_f64());
                }
                Err(RecvError::Lagged(missed)) => {
                    tracing::warn!(missed, "operations went uncounted")
                }
                Err(RecvError::Closed) => return,
            }
        }
    }

    /// All metrics as they are now, as OpenMetrics text.
    pub(crate) async fn report(&self, control: &Control) -> Result<String> {
        let (totals, mut nodes) = (control.totals().await?, control.fleet.nodes().await?);
        for state in [State::Starting, State::Running, State::Pausing, State::Paused, State::Failed]
        {
            let count = totals.sandboxes.iter().find(|(counted, _)| *counted == state);
            self.sandboxes
                .get_or_create(&[("state", word(&state))])
                .set(count.map_or(0, |(_, count)| *count));
        }
        for state in [NodeState::Ready, NodeState::Draining, NodeState::Drained, NodeState::Lost] {
            let count = nodes.iter().filter(|node| node.state == state).count();
            self.nodes.get_or_create(&[("state", word(&state))]).set(count as u64);
        }
        nodes.retain(|node| node.state != NodeState::Lost);
        self.vmm.clear();
        for node in &nodes {
            self.vmm.get_or_create(&[("vmm", word(&node.vmm))]).set(1);
        }
        let sum = |part: fn(&NodeInfo) -> u64| nodes.iter().map(part).sum::<u64>();
        self.vms.set(sum(|node| node.vms.into()));
        self.memory_reserved.set(sum(|node| node.memory_reserved_mib) << 20);
        self.memory_capacity.set(sum(|node| node.memory_capacity_mib) << 20);
        self.store_free.set(totals.store_free_bytes);
        self.store_damaged.set(totals.damaged_layers);

        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .map_err(|error| Code::Internal.because(error))?;
        Ok(text)
    }
}

async fn observe(
    extract::State(telemetry): extract::State<Arc<Telemetry>>,
    request: Request,
    next: Next,
) -> Response {
    let mut record = Record {
        telemetry,
        began: Instant::now(),
        peer: request.extensions().get().copied(),
        method: request.method().clone(),
        uri: request.uri().clone(),
        route: request.extensions().get().cloned(),
        status: ABANDONED,
        key: None,
        error: None,
    };
    let mut response = next.run(request).await;
    record.status = response.status().as_u16();
    record.key = response.extensions_mut().remove();
    record.error = response.extensions_mut().remove();
    response
}

/// Written when it is dropped, which also happens if the client leaves.
struct Record {
    telemetry: Arc<Telemetry>,
    began: Instant,
    peer: Option<Peer>,
    method: Method,
    uri: Uri,
    route: Option<MatchedPath>,
    status: u16,
    key: Option<KeyId>,
    error: Option<Error>,
}

impl Drop for Record {
    fn drop(&mut self) {
        let took = self.began.elapsed();
        let method = match self.method.as_str() {
            known @ ("GET" | "HEAD" | "POST" | "PUT" | "PATCH" | "DELETE" | "OPTIONS") => known,
            _ => "other",
        };
        let route = self.route.as_ref().map_or("unknown", MatchedPath::as_str);
        let [by_method, by_route] = [("method", method.to_owned()), ("route", route.to_owned())];
        let Telemetry { requests, request_seconds, .. } = &*self.telemetry;
        request_seconds
            .get_or_create(&[by_method.clone(), by_route.clone()])
            .observe(took.as_secs_f64());
        requests.get_or_create(&[by_method, by_route, ("status", self.status.to_string())]).inc();

        tracing::info!(
            method,
            path = self.uri.path().chars().take(LOGGED_PATH_CHARS).collect::<String>(),
            status = self.status,
            ms = took.as_millis() as u64,
            peer = self.peer.map(|peer| tracing::field::display(peer.0)),
            key = self.key.as_ref().map(|key| key.0.as_str()),
            code = self.error.as_ref().map(|error| word(&error.code)),
            // The detail of a client's own error may quote what it sent.
            error = self
                .error
                .as_ref()
                .filter(|_| self.status >= 500)
                .map(|error| error.detail.as_str()),
            "request"
        );
    }
}
