"""Usage records and metrics."""

import pytest
from harness import MEMORY_MIB, MIB


def test_usage_outlives_its_sandbox_and_can_be_filtered(api):
    sandbox = api.create(metadata={"customer": "acme"})
    sandbox.run("python3", "-c", "sum(range(10**6))")
    sandbox.delete()

    usage = api.get("/v1/usage", **{"metadata.customer": "acme"})
    assert usage["sandboxes"] == 1 and usage["cpu_seconds"] > 0 and usage["running_seconds"] > 0
    assert usage["memory_mib_seconds"] == pytest.approx(usage["running_seconds"] * MEMORY_MIB)
    assert api.get("/v1/usage", **{"metadata.customer": "other"})["sandboxes"] == 0
    assert api.get("/v1/usage", to="2020-01-01T00:00:00Z")["running_seconds"] == 0


@pytest.mark.one_machine("each replica counts its own requests")
def test_metrics_follow_requests_operations_and_the_host(server, api):
    def scrape():
        lines = server.admin.request("GET", "/metrics").text.splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in samples}

    before = scrape()
    sandbox = api.create()
    sandbox.info()
    api.http.get("/v1/sandboxes/none")
    api.http.request("UNHEARD", "/unheard")
    after = scrape()

    route = 'method="GET",route="/v1/sandboxes/{sandbox}"'
    created = 'kind="create",outcome="succeeded"'
    for name, rise in {
        f'warren_http_requests_total{{{route},status="200"}}': 1,
        f'warren_http_requests_total{{{route},status="404"}}': 1,
        f"warren_http_request_duration_seconds_count{{{route}}}": 2,
        f"warren_operations_total{{{created}}}": 1,
        f"warren_operation_duration_seconds_count{{{created}}}": 1,
        'warren_sandboxes{state="running"}': 1,
        "warren_memory_reserved_bytes": MEMORY_MIB * MIB,
    }.items():
        assert after[name] - before.get(name, 0) == rise, name
    assert after[f'warren_vmm{{vmm="{sandbox.info()["vmm"]}"}}'] == 1
    assert after["warren_vms"] >= 1 and after["warren_store_free_bytes"] > 0
    assert after["warren_memory_capacity_bytes"] >= after["warren_memory_reserved_bytes"]
    assert not [name for name in after if sandbox.id in name or "unheard" in name.lower()]
