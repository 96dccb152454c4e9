"""A long line of checkpoints, some of which fail, stays right byte for byte."""

import os
import time

import pytest
from harness import MIB, Refused, patience, refused, witness


def fail_for_want_of_space(server, sandbox):
    with server.disk_full(64 * MIB), refused("host_disk_full"):
        sandbox.checkpoint()


def fail_by_killing_the_server(server, sandbox):
    """Kills it once it has begun to write, when the VMM has already given up its changed pages."""
    layers = server.store / "layers"
    for _ in range(20):
        known = set(os.listdir(layers))
        operation = sandbox.api.post(f"{sandbox.path}/checkpoints")
        deadline = time.monotonic() + patience()
        while known.issuperset(os.listdir(layers)):
            assert time.monotonic() < deadline, "the capture wrote nothing"
        server.kill()
        server.start()
        try:
            sandbox.api.finish(operation)
        except Refused as refusal:
            assert refusal.code == "interrupted"
            return
    raise AssertionError("every capture ended before the server could be killed")


@pytest.mark.extra
def test_memory_and_disk_are_right_after_many_generations_and_failed_captures(small_server, full):
    server, api = small_server, small_server.new_project()
    sandbox = witness.start(api.create(checkpoint_interval_s=0))
    saved = []
    for generation in range(100 if full else 7):
        witness.step(sandbox, 2 * generation)
        if generation % 10 in (2, 5):
            fail_for_want_of_space(server, sandbox)
        if generation % 10 in (3, 8):
            fail_by_killing_the_server(server, sandbox)
        steps = witness.step(sandbox, 2 * generation + 1)
        saved.append((sandbox.checkpoint()["id"], steps))
        # Some generations follow from the same VM, and some from a launch of the one before.
        if generation % 3 == 1:
            sandbox.rollback(saved[-1][0], keep_current=False)
    assert witness.verified_steps(sandbox) == tuple(range(2 * len(saved)))

    sandbox.delete()
    # Deleting most of them merges their changes into the rest.
    kept = saved[::-3]
    for checkpoint, _ in set(saved) - set(kept):
        api.delete(f"/v1/checkpoints/{checkpoint}")
    server.stop()
    server.clear_cache()
    server.start()
    for checkpoint, steps in kept:
        copy = api.create(checkpoint=checkpoint)
        assert witness.verified_steps(copy) == steps
        copy.delete()
    api.delete_everything()
    server.assert_no_leaks()
