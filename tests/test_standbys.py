"""VMs that are launched ahead of need are used once, and are only ever a cache."""

import time

import pytest
from harness import VMM, host, wait_until, witness

pytestmark = pytest.mark.one_machine("it counts on there being one node")


@pytest.fixture
def node(server, api):
    """Turns standbys on, and reads their counts."""
    server.stop()
    server.start("--standby-memory-mib", "2048")

    def counts():
        [node] = server.admin.items("/v1/nodes")
        return node

    yield counts
    server.stop()
    assert not server.vmm_processes(), "a standby outlived its server"
    assert not server.spares(), "a spare jail outlived its server"


def wait_for_standbys(node, count):
    def ready():
        counts = node()
        return counts["standbys"] >= count and not counts["standbys_starting"]

    wait_until(ready, f"{count} standbys are ready")


def standbys(server):
    return [vm for vm in server.vms() if vm.sandbox is None]


@pytest.mark.smoke
def test_a_create_claims_a_standby_which_becomes_a_sandbox_of_its_own(server, api, node):
    first = api.create()
    first.sh("touch mine")
    wait_for_standbys(node, 1)
    [standby] = standbys(server)

    began = time.time()
    second = api.create()
    assert server.vm_of(second).pid == standby.pid
    assert (node()["standby_hits"], node()["standby_misses"]) == (1, 1)
    assert began - 1 <= int(second.run("date", "+%s")) <= time.time() + 1
    assert second.run("hostname") == second.id
    assert "mine" not in second.names_in(".")
    assert len(api.items(f"{second.path}/commands")) == 2, "the warm-up shows among its commands"


@pytest.mark.extra
def test_a_rollback_claims_a_standby_in_which_the_workload_has_not_run(server, api, node):
    sandbox = witness.start(api.create(checkpoint_interval_s=0), 1)
    saved = sandbox.checkpoint()["id"]
    for hits, step in enumerate((2, 3), start=1):
        witness.step(sandbox, step)
        wait_for_standbys(node, 2)
        sandbox.rollback(saved)
        assert node()["standby_hits"] == hits
        assert witness.verified_steps(sandbox) == (1,)

    sandbox.pause()
    assert len(server.vmm_processes()) == 1, "only the template's standby should be left"


@pytest.mark.extra
def test_a_dead_standby_is_only_a_miss_and_a_killed_server_leaves_none(server, api, node):
    api.create().delete()
    wait_for_standbys(node, 1)
    host.kill(*(vm.pid for vm in standbys(server)))
    sandbox = api.create()
    assert sandbox.run("echo", "well") == "well"
    assert node()["standby_hits"] == 0

    wait_for_standbys(node, 1)
    server.kill()
    server.start()
    assert server.vmm_processes() == [server.vm_of(sandbox).pid]


@pytest.mark.extra
def test_a_launch_of_any_checkpoint_takes_a_spare_jail(server, api, node):
    sandbox = witness.start(api.create(checkpoint_interval_s=0), 1)
    sandbox.pause()
    wait_for_standbys(node, 1)
    [spare] = server.spares()
    waiting = host.processes_of(spare)
    assert len(waiting) == (VMM == "firecracker")

    assert witness.verified_steps(sandbox) == (1,)
    vm = server.vm_of(sandbox)
    assert vm.id == spare and waiting <= {vm.pid}
    assert vm.cgroup_setting("pids.max") != "max"

    # One whose VMM has died is only a miss.
    sandbox.pause()
    wait_for_standbys(node, 1)
    host.kill(*(pid for id in server.spares() for pid in host.processes_of(id)))
    assert witness.verified_steps(sandbox) == (1,)


@pytest.mark.extra
def test_warming_a_standby_changes_nothing_whatever_true_has_become(api, node):
    sandbox = api.create(checkpoint_interval_s=0)
    sandbox.write("/usr/local/sbin/true", b"#!/bin/sh\n: >/tmp/ran\n", mode="755", user="root")
    saved = sandbox.checkpoint()["id"]
    wait_for_standbys(node, 2)
    sandbox.rollback(saved)
    assert node()["standby_hits"] == 1
    assert "ran" not in sandbox.names_in("/tmp")
    sandbox.run("true", user="65534")
    assert "ran" in sandbox.names_in("/tmp")
