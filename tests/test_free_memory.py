"""On Firecracker, memory that a guest frees goes back to the host and stays out of checkpoints."""

import pytest
from harness import MIB, VMM, host, wait_until, witness

pytestmark = pytest.mark.skipif(VMM != "firecracker", reason="only Firecracker has a balloon")

HEAP_MIB = 192
# Its pages do not compress.
HEAP = f"import os; heap = os.urandom(1 << 20) * {HEAP_MIB}; print('ready', flush=True); input()"


def hold_heap(sandbox):
    holder = sandbox.start("python3", "-c", HEAP, open_stdin=True)
    holder.wait_for_output(b"ready")
    return holder


def free_heap(server, sandbox, holder):
    def private_mib():
        return int(host.proc_fields(status)["RssAnon"].split()[0]) >> 10

    status = server.vm_of(sandbox).proc / "status"
    holding = private_mib()
    holder.send(b"\n")
    wait_until(lambda: private_mib() < holding - HEAP_MIB * 3 / 4, "the host has the heap back")


@pytest.mark.smoke
def test_a_heap_that_was_freed_is_not_in_the_next_checkpoint(server, api):
    sandbox = api.create(checkpoint_interval_s=0)
    free_heap(server, sandbox, hold_heap(sandbox))
    assert sandbox.checkpoint()["stored_bytes"] < HEAP_MIB * MIB / 2


def test_a_freed_heap_is_not_inherited_from_an_earlier_checkpoint_and_all_else_is(server, api):
    def image_mib(checkpoint):
        copy = api.create(checkpoint=checkpoint)
        assert witness.verified_steps(copy) == (1,)
        [image] = server.store.glob(f"cache/*/{checkpoint}.memory")
        return image.stat().st_blocks * 512 / MIB

    sandbox = witness.start(api.create(checkpoint_interval_s=0), 1)
    holder = hold_heap(sandbox)
    holding = sandbox.checkpoint()["id"]
    free_heap(server, sandbox, holder)
    assert image_mib(sandbox.checkpoint()["id"]) < image_mib(holding) - HEAP_MIB / 2
