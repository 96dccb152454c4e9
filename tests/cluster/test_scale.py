"""The control plane's benchmark. Its nodes are simulated: they speak the link, and start no VM.

It checks that no create fails, and reports the times. docs/performance.md has the method.
"""

import json
import os
import subprocess

import pytest
from conftest import register
from harness import Cluster

pytestmark = [pytest.mark.host_only, pytest.mark.long]

NODES, STORED, RUNNING = 200, 100_000, 10_000
# Each is a copy of a real sandbox's row, with a replicated checkpoint of its own.
FILL = f"""
    CREATE TEMP TABLE n AS SELECT n, lpad(n::text, 20, '0') AS id, n <= {RUNNING} AS runs
        FROM generate_series(1, {STORED}) n;
    INSERT INTO checkpoints SELECT (jsonb_populate_record(c, jsonb_build_object(
        'id', 'cp' || n.id, 'sandbox_id', 'sb' || n.id, 'created_at', n))).*
        FROM n, checkpoints c WHERE c.cause = 'pause';
    INSERT INTO objects SELECT 'cp' || id || part, NULL, 'cp' || id, md5(id || part), 1, 0
        FROM n, unnest(ARRAY['', '.disk', '.memory']) part;
    INSERT INTO sandboxes SELECT (jsonb_populate_record(s, jsonb_build_object(
        'id', 'sb' || n.id, 'checkpoint_id', 'cp' || n.id, 'created_at', n,
        'operation_id', 'op' || n.id, 'node', 'simulated-' || n % {NODES},
        'state', CASE WHEN runs THEN 'running' ELSE 'paused' END,
        'vm_id', CASE WHEN runs THEN 'vm' || n.id END,
        'reserved_mib', CASE WHEN runs THEN 1024 ELSE 0 END))).* FROM n, sandboxes s;
    VACUUM ANALYZE;
    CHECKPOINT;
"""


class QuietCluster(Cluster):
    def environment(self, **variables):
        return super().environment(**{"WARREN_LOG_LEVEL": "warn"} | variables)


def simulate(cluster, api, nodes):
    [fingerprint] = cluster.column("SELECT DISTINCT fingerprint FROM boots")
    command = [os.environ["WARREN_TEST_SIMULATOR"], "--nodes", str(nodes), "--seconds", "30"]
    command += ["--fingerprint", fingerprint]
    for control in cluster.controls:
        command += ["--control", control.cluster_address]
        command += ["--url", "http://{}:{}".format(*control.api_address)]
    secrets = {"WARREN_JOIN_TOKEN": cluster.join_token, "WARREN_API_KEY": api.key}
    with cluster.hub.entered():
        done = subprocess.run(command, env=secrets, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_creates_on_two_hundred_simulated_nodes_beside_two(cleanup, record_property):
    cluster = register(QuietCluster(), cleanup).restore().start()
    api = cluster.new_project()
    api.create().pause()
    for node in cluster.nodes:
        assert node.stop() == 0
    cluster.objects.stop()

    few = simulate(cluster, api, 2)
    cluster.column(FILL)
    many = simulate(cluster, api, NODES)

    assert cluster.column("SELECT COUNT(*) FROM sandboxes") == [str(STORED + 1)]
    assert list(cluster.states().values()).count("ready") == NODES
    record_property("2 simulated nodes", few)
    record_property(f"{NODES} simulated nodes, {STORED} stored sandboxes", many)
    record_property("ratio of the medians", round(many["p50_ms"] / few["p50_ms"], 2))
