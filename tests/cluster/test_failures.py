"""Each part of a cluster fails in turn.

No replicated checkpoint is lost, no sandbox is in two places, and every operation ends.
"""

import os
import signal
import time

import pytest
from harness import Refused, Sandbox, host, refused, wait_until, witness

from .conftest import replicated

pytestmark = pytest.mark.host_only


def is_frozen(vm):
    return host.proc_fields(vm.proc / "status")["State"].startswith("T")


def outcome(api, operation):
    try:
        return api.finish(operation)
    except Refused as refusal:
        return refusal


@pytest.mark.extra
def test_a_node_that_is_cut_off_freezes_its_vms_first_and_ends_them_on_its_return(cluster, sandbox):
    checkpoint = replicated(sandbox)["id"]
    witness.step(sandbox, 2)
    first, old = cluster.node_of(sandbox), cluster.vm_of(sandbox)
    other = cluster.other_than(first)
    command = sandbox.start("sleep", "600")

    def has_moved():
        # In this order, a new VM that is seen was started after the old one was looked at.
        was_frozen, is_replaced = is_frozen(old), bool(other.vms())
        assert not is_replaced or was_frozen or is_frozen(old), "it runs in two places"
        return is_replaced

    with command.events() as stream, cluster.cut_off(first):
        wait_until(has_moved, "the other node has a VM")
        assert is_frozen(old)
        moved = sandbox.wait_for(state="running", node=other.name, generation=2)
        assert checkpoint in moved["reason"] and f"{first.name} was lost" in moved["reason"]
        assert list(stream)[-1].data == {"reason": "lost"}
        assert cluster.states()[first.name] == "lost"
        assert witness.verified_steps(sandbox) == (1,)
        witness.step(sandbox, 3)

    def has_ended():
        try:
            assert is_frozen(old) or not host.is_running(old.pid) or is_dying(old), "it ran again"
        except OSError:
            return True
        return not host.is_running(old.pid)

    wait_until(has_ended, "the old VM has ended")
    wait_until(lambda: cluster.states()[first.name] == "ready", "the node is back")
    assert witness.verified_steps(sandbox) == (1, 3)
    assert (cluster.node_of(sandbox), len(sandbox.checkpoints())) == (other, 1)


def is_dying(vm):
    status = host.proc_fields(vm.proc / "status")
    return bool(int(status["ShdPnd"], 16) & 1 << signal.SIGKILL - 1)


@pytest.mark.extra
def test_a_dead_nodes_sandboxes_come_back_elsewhere_and_say_from_where(cluster, api, sandbox):
    first = cluster.node_of(sandbox)
    other = cluster.other_than(first)
    cluster.admin.request("PUT", f"/v1/nodes/{other.name}/drain")
    fresh, doomed = api.create(checkpoint_interval_s=0, undo=False), api.create()
    cluster.admin.delete(f"/v1/nodes/{other.name}/drain")
    fresh.write("unsaved", b"")
    [paused] = sandbox.fork()
    paused.pause()
    cluster.wait_until_replicated()

    first.kill_with_its_vms()
    checkpointing = api.post(f"{sandbox.path}/checkpoints")
    doomed.delete()
    assert api.finish(checkpointing)["has_memory"]
    assert witness.verified_steps(sandbox) == witness.verified_steps(paused) == (1,)
    assert (sandbox.info()["generation"], paused.info()["generation"]) == (2, 1)
    assert "from its template" in fresh.wait_for(state="running", node=other.name)["reason"]
    assert "unsaved" not in fresh.names_in("/home/user")


@pytest.mark.extra
def test_a_node_that_restarts_within_its_lease_keeps_its_vms(cluster, sandbox):
    node, vm = cluster.node_of(sandbox), cluster.vm_of(sandbox)
    node.kill()
    node.launch()
    assert witness.verified_steps(sandbox) == (1,)
    assert (cluster.vm_of(sandbox), sandbox.info()["generation"]) == (vm, 1)


@pytest.mark.extra
def test_the_operations_of_a_killed_replica_end_and_tell_the_truth(cluster, api, sandbox):
    doomed, pausing = api.create(), api.create()
    dying = cluster.through(cluster.controls[0], api)
    known = set(cluster.vmm_processes())
    fork = dying.post(f"{sandbox.path}/fork", count=8)
    wait_until(lambda: set(cluster.vmm_processes()) - known, "the first copy has a process")
    pause = dying.post(f"{pausing.path}/pause")
    delete = dying.request("DELETE", doomed.path).json()
    cluster.controls[0].kill()

    api.finish(delete)
    assert not doomed.exists()
    paused = not isinstance(outcome(api, pause), Refused)
    pausing.wait_for(state="paused" if paused else "running")
    copies = 0 if isinstance(outcome(api, fork), Refused) else 8
    wait_until(lambda: len(api.sandboxes()) == 2 + copies, "there are all copies or none")
    wait_until(lambda: len(cluster.vms()) == 2 + copies - paused, "no VM is left over")
    assert witness.verified_steps(sandbox) == (1,)


@pytest.mark.parametrize("away", ["database", "control"])
@pytest.mark.extra
def test_an_outage_longer_than_the_lease_loses_nothing(cluster, api, sandbox, away):
    vm = cluster.vm_of(sandbox)
    witness.step(sandbox, 2)
    checkpointing = api.post(f"{sandbox.path}/checkpoints")
    if away == "database":
        cluster.database.stop()
        with refused("storage_unavailable") as refusal:
            sandbox.info()
        assert refusal.value.retryable
    else:
        for control in cluster.controls:
            control.kill()
    wait_until(lambda: is_frozen(vm), "the node has frozen the VM")
    time.sleep(cluster.lease_s)

    cluster.start()
    made = not isinstance(outcome(api, checkpointing), Refused)
    assert witness.verified_steps(sandbox) == (1, 2)
    assert (cluster.vm_of(sandbox), sandbox.info()["generation"]) == (vm, 1)
    assert len(sandbox.checkpoints()) == made


@pytest.mark.extra
def test_output_is_served_while_the_database_is_away(cluster, api, sandbox):
    one = cluster.through(cluster.controls[0], api)
    command = Sandbox(one, sandbox.id).start("echo", "hello")
    command.attach["url"] = command.attach["url"].replace(cluster.url, one.url)
    cluster.database.stop()
    assert command.output().stdout == b"hello\n"


@pytest.mark.extra
def test_checkpoints_outwait_the_object_store_and_a_lost_node_that_returns(cluster, sandbox):
    first, safe = cluster.node_of(sandbox), replicated(sandbox)["id"]
    cluster.objects.stop(signal.SIGTERM)
    witness.step(sandbox, 2)
    sandbox.pause()
    witness.step(sandbox, 3)
    newest = sandbox.checkpoint()["id"]
    assert [it["id"] for it in sandbox.checkpoints() if it["replicated"]] == [safe]
    assert (
        sandbox.info()["replicated_at"] == sandbox.api.get(f"/v1/checkpoints/{safe}")["created_at"]
    )

    first.kill_with_its_vms()
    cluster.objects.start()
    moved = sandbox.wait_for(state="running", node=cluster.other_than(first).name)
    assert safe in moved["reason"] and moved["kept_checkpoint_id"] == newest
    assert witness.verified_steps(sandbox) == (1,)
    with refused("storage_unavailable"):
        sandbox.rollback(newest)

    cluster.start()
    sandbox.rollback(newest)
    assert witness.verified_steps(sandbox) == (1, 2, 3)


@pytest.mark.extra
def test_an_unreplicated_pause_is_given_up_only_for_a_launch_which_says_so(cluster, api, sandbox):
    first, safe = cluster.node_of(sandbox), replicated(sandbox)["id"]
    cluster.objects.stop(signal.SIGTERM)
    witness.step(sandbox, 2)
    sandbox.pause()
    first.kill_with_its_vms()
    cluster.objects.start()
    wait_until(lambda: cluster.states()[first.name] == "lost", "its lease has ended")

    assert api.get(f"{sandbox.path}/network/log")["items"] == []
    sandbox.update(metadata={"still": "there"})
    with refused("sandbox_paused"):
        sandbox.metrics()
    # As if its host had paused it for want of memory.
    cluster.column(f"UPDATE sandboxes SET displaced = 2 WHERE id = '{sandbox.id}'")
    assert (sandbox.pause()["generation"], cluster.node_of(sandbox)) == (1, first)
    assert cluster.column(f"SELECT displaced FROM sandboxes WHERE id = '{sandbox.id}'") == ["0"]

    resumed = sandbox.resume()
    assert resumed["generation"] == 2 and safe in resumed["reason"]
    assert witness.verified_steps(sandbox) == (1,)


@pytest.mark.extra
def test_a_node_that_is_told_to_stop_outwaits_the_database(cluster, sandbox):
    first = cluster.node_of(sandbox)
    cluster.database.stop()
    os.kill(first.pid, signal.SIGTERM)
    wait_until(lambda: "cannot renew" in cluster.log_tail(), "it has noticed")
    cluster.database.start()

    wait_until(lambda: not first.running, "the node has stopped")
    sandbox.wait_for(state="running", node=cluster.other_than(first).name, generation=1)
    assert witness.verified_steps(sandbox) == (1,)
