"""Events and traces, across control replicas and nodes."""

import secrets
from contextlib import closing

import pytest
from harness import MEMORY_MIB, Sandbox, wait_until
from harness.cluster import HUB
from harness.receiver import Receiver
from teams import load

from .conftest import restarted

pytestmark = pytest.mark.host_only


@pytest.fixture
def receiver(cluster):
    with cluster.hub.entered():
        listening = Receiver(HUB)
    with closing(listening):
        yield listening


@pytest.mark.extra
def test_no_kill_of_a_replica_or_a_node_loses_or_repeats_an_event(
    cluster, api, receiver, seed, full
):
    def kill_and_start(chance):
        part = chance.choice(cluster.controls * 2 + cluster.nodes)
        part.kill()
        part.start()

    with restarted(cluster.controls, WARREN_ALLOW_INTERNAL=f"{HUB}/32"):
        load.run(api, receiver, kill_and_start, seed, kills=30 if full else 4)
        api.delete(f"/v1/webhooks/{api.items('/v1/webhooks')[0]['id']}")


@pytest.mark.extra
def test_a_request_is_one_trace_from_its_client_through_control_and_node_to_the_guest(
    cluster, api, receiver
):
    otlp = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
    trace, client = secrets.token_bytes(16), secrets.token_bytes(8)

    def spans():
        """By id: each one's role, name and parent."""
        found = {}
        for post in receiver.accepted:
            assert post.path == "/v1/traces" and b"hunter2" not in post.body
            for part in otlp.ExportTraceServiceRequest.FromString(post.body).resource_spans:
                facts = {it.key: it.value.string_value for it in part.resource.attributes}
                role = facts["service.name"].partition("-")[0]
                for span in (it for scope in part.scope_spans for it in scope.spans):
                    if span.trace_id == trace:
                        found[span.span_id] = (role, span.name, span.parent_span_id)
        return found

    def path_to(name):
        """From the client's span down. Empty while any of it has yet to come."""
        known, path = spans(), []
        id = next((id for id, span in known.items() if span[1] == name), None)
        while id in known:
            role, name, id = known[id]
            path.insert(0, (role, name))
        return path if id == client else []

    exporting = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_BSP_SCHEDULE_DELAY": "200"}
    with restarted(cluster.parts, **exporting):
        wait_until(lambda: set(cluster.states().values()) == {"ready"}, "both nodes are ready")
        api.http.headers["traceparent"] = f"00-{trace.hex()}-{client.hex()}-01"
        created = api.operate("POST", "/v1/sandboxes", json={"memory_mib": MEMORY_MIB})
        Sandbox(api, created["id"]).run("echo", "hunter2")
        launch = wait_until(lambda: path_to("launch"), "the launch's spans have come")
        print(set(it[:2] for it in spans().values()))
        command = wait_until(lambda: path_to("guest Start"), "the command's spans have come", 10)
    assert (launch[0], launch[-1]) == (("control", "POST /v1/sandboxes"), ("node", "launch"))
    assert command[0] == ("control", "POST /v1/sandboxes/{sandbox}/exec")
