"""Forks: the same past, and futures of their own."""

import pytest
from harness import MEMORY_MIB, Refused, host, refused, wait_until, witness


def test_forks_go_on_from_the_same_instant_while_the_parent_keeps_running(server, api):
    parent = witness.start(api.create(env={"SIDE": "parent"}, metadata={"job": "7"}), 1)
    vm = server.vm_of(parent)
    left, right = parent.fork(count=2, name="try", env={"SIDE": "fork"})

    family = {parent: 2, left: 3, right: 4}
    for sandbox, number in family.items():
        witness.step(sandbox, number)
    for sandbox, number in family.items():
        assert witness.verified_steps(sandbox) == (1, number)
    assert server.vm_of(parent) == vm
    assert (right.info()["name"], right.info()["metadata"]) == ("try-2", {"job": "7"})
    assert (parent.sh("echo $SIDE"), left.sh("echo $SIDE")) == ("parent", "fork")


@pytest.mark.extra
def test_ten_forks_differ_in_randomness_host_name_machine_id_and_tokens(api, sandbox):
    # Already running, so that it draws its random bytes as soon after the fork as anything can.
    script = """
        while read name </proc/sys/kernel/hostname; [ $name = $0 ]; do :; done
        od -An -N16 -tx8 /dev/urandom | tr -d ' '; hostname; cat /etc/machine-id
    """
    probe = sandbox.start("sh", "-c", script, sandbox.run("hostname"))
    probes = [fork.command(probe.id) for fork in sandbox.fork(count=10)]

    identities = [fork_probe.output().stdout.split() for fork_probe in probes]
    assert [len(set(values)) for values in zip(*identities, strict=True)] == [10, 10, 10]
    for other in (probe, *probes[1:]):
        bearer = {"Authorization": f"Bearer {other.attach['token']}"}
        with refused("unauthenticated"):
            api.request("GET", probes[0].attach["url"], headers=bearer)


@pytest.mark.extra
def test_a_fork_can_start_from_a_checkpoint_or_a_paused_parent(sandbox):
    witness.start(sandbox, 1).checkpoint(name="early")
    witness.step(sandbox, 2)
    sandbox.pause()

    assert witness.verified_steps(*sandbox.fork(checkpoint="early")) == (1,)
    assert witness.verified_steps(*sandbox.fork()) == (1, 2)
    assert sandbox.info()["state"] == "paused"


def test_a_fork_that_cannot_have_all_its_copies_makes_none(server, api):
    sandbox = api.create(name="copy-3")
    with refused("name_taken"):
        sandbox.fork(count=3, name="copy")
    server.admin.patch(f"/v1/projects/{api.project}", quotas={"memory_mib": 3 * MEMORY_MIB})
    with refused("quota_exceeded"):
        sandbox.fork(count=3)
    assert len(api.sandboxes()) == 1
    assert len(sandbox.fork(count=2)) == 2


def test_a_fork_that_loses_one_vmm_as_it_starts_leaves_all_copies_or_none(server, api, sandbox):
    known = set(server.vmm_processes())
    fork = api.post(f"{sandbox.path}/fork", count=4)
    host.kill(wait_until(lambda: set(server.vmm_processes()) - known, "a copy has a process").pop())
    try:
        copies = len(api.finish(fork)["sandboxes"])
    except Refused:
        copies = 0

    assert copies in (0, 4)
    assert len(api.sandboxes()) == 1 + copies
    api.delete_everything()
    server.assert_no_leaks()


def test_a_hundred_copies_are_the_most(sandbox, full):
    with refused("invalid_request"):
        sandbox.fork(count=101)
    if full:
        assert len({fork.run("hostname") for fork in sandbox.fork(count=100)}) == 100


def test_a_fork_keeps_its_way_back_when_its_parent_is_purged(api, sandbox):
    sandbox.write("version", b"first")
    first = sandbox.checkpoint()["id"]
    sandbox.write("version", b"second")
    [copy] = sandbox.fork()
    later = sandbox.checkpoint()["id"]
    sandbox.delete(purge=True)

    kept = {checkpoint["id"] for checkpoint in api.items("/v1/checkpoints")}
    assert first in kept and later not in kept
    copy.rollback(first)
    assert copy.read("version") == b"first"
    copy.delete(purge=True)
    assert api.items("/v1/checkpoints") == []
