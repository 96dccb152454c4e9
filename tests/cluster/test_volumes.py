"""Volumes lie in a folder that the nodes share."""

import pytest
from harness import refused

from .conftest import restarted

pytestmark = pytest.mark.host_only


@pytest.mark.extra
def test_an_open_file_moves_with_its_sandbox(cluster, api):
    api.post("/v1/volumes", name="data", size_mib=8)
    sandbox = api.create(volumes=[{"name": "data", "path": "/data"}], undo=False)
    sandbox.sh("mkfifo /tmp/go")
    writer = sandbox.start("sh", "-c", "(echo before; cat /tmp/go; echo after) > /data/log")
    first = cluster.node_of(sandbox)
    cluster.cli("node", "drain", first.name)
    sandbox.wait_for(state="running", node=cluster.other_than(first).name)
    sandbox.sh(": > /tmp/go")
    writer.output()
    stored = api.request("GET", "/v1/volumes/data/files", params={"path": "log"})
    assert stored.content == b"before\nafter\n"


@pytest.mark.extra
def test_without_a_shared_folder_a_volume_is_refused_with_that_advice(cluster, api):
    with restarted(cluster.nodes, WARREN_VOLUMES_DIR=""):
        cluster.start()
        with refused("invalid_request") as caught:
            api.post("/v1/volumes", name="data")
    assert "--volumes-dir" in caught.value.detail
    assert api.items("/v1/volumes") == []
