//! The metrics. Their labels come from closed sets or from what an admin has made, never from what
//! a client sent.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;
use warren_control::{Control, Totals};
use warren_model::{Code, NodeInfo, NodeState, Operation, Project, Result, State, word};

type Labels<const N: usize> = [(&'static str, String); N];
type Gauge = gauge::Gauge<u64, AtomicU64>;

/// Those that accumulate. The gauges are made afresh for each report.
pub(crate) struct Metrics {
    requests: Family<Labels<3>, Counter>,
    request_seconds: Family<Labels<2>, Histogram>,
    operations: Family<Labels<2>, Counter>,
    operation_seconds: Family<Labels<2>, Histogram>,
    events: Family<Labels<2>, Counter>,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        // From a millisecond to two minutes.
        let seconds = || -> Family<Labels<2>, Histogram> {
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 18)))
        };
        let (requests, operations, events) = Default::default();
        Self {
            requests,
            request_seconds: seconds(),
            operations,
            operation_seconds: seconds(),
            events,
        }
    }

    pub(super) fn count_request(&self, method: &str, route: &str, status: u16, took: Duration) {
        let [method, route] = [("method", method.to_owned()), ("route", route.to_owned())];
        let seconds = self.request_seconds.get_or_create(&[method.clone(), route.clone()]).clone();
        seconds.observe(took.as_secs_f64());
        self.requests.get_or_create(&[method, route, ("status", status.to_string())]).inc();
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
        let (totals, nodes) = (control.totals().await?, control.fleet.nodes().await?);
        for ((kind, cause), count) in control.events.take_counts() {
            self.events.get_or_create(&[("type", kind), ("cause", cause)]).inc_by(count);
        }
        let mut report = Report(Registry::with_prefix("warren"));
        report.add("http_requests", "Requests answered", &self.requests);
        report.add(
            "http_request_duration_seconds",
            "Time until a reply begins",
            &self.request_seconds,
        );
        report.add("operations", "Operations ended", &self.operations);
        report.add(
            "operation_duration_seconds",
            "Time that operations took",
            &self.operation_seconds,
        );
        report.add("events", "Events, by what caused them", &self.events);
        report.add_nodes(nodes);
        report.add_projects(&totals.projects);
        report.add_totals(totals);

        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &report.0)
            .map_err(|error| Code::Internal.because(error))?;
        Ok(text)
    }
}

struct Report(Registry);

impl Report {
    fn add(&mut self, name: &str, help: &str, metric: &(impl Metric + Clone)) {
        self.0.register(name, help, metric.clone());
    }

    fn gauge(&mut self, name: &str, help: &str, value: u64) {
        let gauge = Gauge::default();
        gauge.set(value);
        self.add(name, help, &gauge);
    }

    fn gauges(
        &mut self,
        (name, label): (&str, &'static str),
        help: &str,
        values: impl IntoIterator<Item = (String, u64)>,
    ) {
        let family = Family::<Labels<1>, Gauge>::default();
        for (labelled, value) in values {
            family.get_or_create(&[(label, labelled)]).set(value);
        }
        self.add(name, help, &family);
    }

    fn add_nodes(&mut self, mut nodes: Vec<NodeInfo>) {
        let states = [NodeState::Ready, NodeState::Draining, NodeState::Drained, NodeState::Lost];
        let count =
            |state| (word(&state), nodes.iter().filter(|it| it.state == state).count() as u64);
        self.gauges(("nodes", "state"), "Nodes in each state", states.map(count));

        nodes.retain(|node| node.state != NodeState::Lost);
        self.gauges(("vmm", "vmm"), "The VMMs in use", nodes.iter().map(|it| (word(&it.vmm), 1)));
        let sum = |part: fn(&NodeInfo) -> u64| nodes.iter().map(part).sum::<u64>();
        self.gauge("vms", "VMs running", sum(|node| node.vms.into()));
        let (reserved, capacity) =
            (sum(|it| it.memory_reserved_mib), sum(|it| it.memory_capacity_mib));
        self.gauge(
            "memory_reserved_bytes",
            "The sizes of running sandboxes, added up",
            reserved << 20,
        );
        self.gauge("memory_capacity_bytes", "The most that may be reserved", capacity << 20);
    }

    fn add_projects(&mut self, projects: &[Project]) {
        type Part = fn(&Project) -> Option<(u64, Option<u32>)>;
        let parts: [(&str, u32, Part); 3] = [
            ("sandboxes", 0, |it| Some((it.used?.sandboxes, it.quotas.sandboxes))),
            ("memory_bytes", 20, |it| Some((it.used?.memory_mib, it.quotas.memory_mib))),
            ("storage_bytes", 20, |it| Some((it.used?.storage_mib, it.quotas.storage_mib))),
        ];
        for (resource, shift, part) in parts {
            let all = || projects.iter().filter_map(|it| Some((it.name.clone(), part(it)?)));
            let used = all().map(|(name, (used, _))| (name, used << shift));
            self.gauges((&format!("project_{resource}"), "project"), "What a project uses", used);
            let quotas =
                all().filter_map(|(name, (_, quota))| Some((name, u64::from(quota?) << shift)));
            self.gauges((&format!("project_quota_{resource}"), "project"), "Its quota", quotas);
        }
    }

    fn add_totals(&mut self, totals: Totals) {
        let states =
            [State::Starting, State::Running, State::Pausing, State::Paused, State::Failed];
        let counted = totals.sandboxes.iter().map(|(state, count)| (word(state), *count));
        let all = states.iter().map(|state| (word(state), 0)).chain(counted);
        self.gauges(("sandboxes", "state"), "Sandboxes in each state", BTreeMap::from_iter(all));
        self.gauges(
            ("admission_waiting", "queue"),
            "Requests that wait for their turn",
            totals.waiting,
        );
        self.gauge("store_free_bytes", "Room for disks and checkpoints", totals.store_free_bytes);
        let damaged = "Files of checkpoints that have been found damaged";
        self.gauge("store_damaged_layers", damaged, totals.damaged_layers);
        self.gauge(
            "webhooks_failing",
            "Webhooks whose last delivery failed",
            totals.failing_webhooks,
        );
    }
}
