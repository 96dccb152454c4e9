"""A cluster of the last release is upgraded as CHANGELOG.md says, and loses no sandbox."""

import os
import signal

import pytest
from conftest import register
from harness import Cluster, wait_until, witness
from harness import server as servers
from harness.environment import PREVIOUS

pytestmark = [
    pytest.mark.host_only,
    pytest.mark.skipif(not (PREVIOUS / "warren").exists(), reason="needs the last release"),
]


class OldCluster(Cluster):
    has_standbys = False


@pytest.mark.extra
def test_a_node_that_is_a_release_behind_is_refused_and_then_upgraded_with_its_vms(cleanup):
    cluster = register(OldCluster(), cleanup)
    with pytest.MonkeyPatch.context() as release:
        release.setattr(servers, "BINARY", PREVIOUS / "warren")
        release.setenv("PATH", str(PREVIOUS / "bin"), prepend=os.pathsep)
        api = cluster.restore(PREVIOUS / "seed").start().new_project()
        running = witness.start(api.create(checkpoint_interval_s=0), 1)
        [paused] = running.fork()
        paused.pause()
        witness.step(running, 2)
    vm, forgotten = cluster.vm_of(running), cluster.node_of(running)
    upgraded = cluster.other_than(forgotten)

    for control in cluster.controls:
        control.stop()
    upgraded.stop(signal.SIGQUIT)
    upgraded.launch()
    for control in cluster.controls:
        control.start()
    upgraded.wait_until_ready()
    wait_until(lambda: "too old" in cluster.log_tail(), "control says why it refuses a node")
    forgotten.stop(signal.SIGQUIT)
    cluster.start()

    assert (witness.verified_steps(running), cluster.vm_of(running)) == ((1, 2), vm)
    cluster.admin.request("PUT", f"/v1/nodes/{cluster.node_of(paused).name}/drain")
    assert witness.verified_steps(paused) == (1,)
    assert (running.info()["generation"], paused.info()["generation"]) == (1, 1)
