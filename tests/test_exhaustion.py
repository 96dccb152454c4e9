"""A host that is out of descriptors, memory or disk says so, and loses nothing."""

import itertools
import os
import resource
from contextlib import contextmanager

import pytest
from harness import MEMORY_MIB, MIB, Refused, refused, wait_until, witness


@contextmanager
def descriptors_left(pid, spare):
    used = set(map(int, os.listdir(f"/proc/{pid}/fd")))
    free = (number for number in itertools.count() if number not in used)
    limit = next(itertools.islice(free, spare, None))
    soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, hard))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.one_machine("it limits the server's one process")
def test_a_host_out_of_descriptors_gives_a_reason_at_whichever_step_it_runs_out(server, api):
    bystander = api.create()
    refusals = []
    for spare in range(3, 200):
        try:
            with descriptors_left(server.pid, spare):
                sandbox = api.create()
            break
        except Refused as refusal:
            refusals.append(refusal)
    else:
        raise AssertionError(f"no create succeeded: {refusals[-1]}")

    assert refusals
    for refusal in refusals:
        assert "open files" in refusal.detail or "descriptors" in refusal.detail, refusal
        assert refusal.retryable, refusal
    for healthy in (sandbox, bystander):
        assert healthy.run("echo", "healthy") == "healthy"
        healthy.delete()
    wait_until(lambda: not api.sandboxes(), "the failed creates have left no sandbox")
    server.assert_no_leaks()


@pytest.mark.one_machine("it counts on there being one node")
def test_a_host_out_of_memory_refuses_new_vms_until_one_pauses(server, api):
    server.stop()
    server.start("--memory-capacity-mib", str(2 * MEMORY_MIB))
    first, second = api.create(), api.create()

    with refused("no_capacity") as refusal:
        api.create()
    assert refusal.value.response.status_code == 503
    assert int(refusal.value.response.headers["Retry-After"]) > 0
    assert len(api.sandboxes()) == 2

    first.pause()
    api.create()
    with refused("no_capacity"):
        first.resume()
    assert first.info()["state"] == "paused"
    second.delete()
    assert first.resume()["state"] == "running"


@pytest.mark.extra
def test_a_full_host_disk_fails_captures_clearly_and_loses_nothing(small_server):
    server = small_server
    api = server.new_project()

    sandbox = witness.start(api.create(checkpoint_interval_s=0))
    steps = witness.step(sandbox, 0)
    saved = {sandbox.checkpoint()["id"]: steps}
    # With some room the store declines to write. With none, the database cannot write either.
    for number, spare in enumerate((64 * MIB, 0), start=1):
        steps = witness.step(sandbox, number)
        with server.disk_full(spare):
            for capture in (sandbox.checkpoint, sandbox.pause, sandbox.fork, api.create):
                with refused("host_disk_full"):
                    capture()
            assert sandbox.info()["state"] == "running"

        assert witness.verified_steps(sandbox) == steps
        assert {it["id"] for it in sandbox.checkpoints() if it["cause"] != "step"} == set(saved)
        saved[sandbox.checkpoint()["id"]] = steps

    assert sandbox.pause()["generation"] == 1
    assert witness.verified_steps(sandbox) == steps
    for checkpoint, steps in saved.items():
        assert witness.verified_steps(api.create(checkpoint=checkpoint)) == steps
    api.delete_everything()
    server.assert_no_leaks()
