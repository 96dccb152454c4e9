"""On Firecracker, memory that a guest frees goes back to the host and stays out of checkpoints."""

import json

import pytest
from harness import MIB, VMM, host, wait_until, witness

pytestmark = pytest.mark.skipif(VMM != "firecracker", reason="only Firecracker has a balloon")

HEAP_MIB = 192
# Its pages neither compress nor repeat.
HEAP = f"""
import os
heap = bytearray(os.urandom(1 << 20)) * {HEAP_MIB}
for offset in range(0, len(heap), 4096):
    heap[offset : offset + 4] = offset.to_bytes(4, "little")
print("ready", flush=True)
input()
"""


def is_flawed(server):
    findings = json.loads(server.cli("doctor", "--json", check=False).stdout)["findings"]
    return any("CVE-2026-122192" in finding["detail"] for finding in findings)


@pytest.fixture
def balloon(server):
    if is_flawed(server):
        pytest.skip("this Firecracker is not given a balloon; use 1.16.2 or later")


@pytest.mark.smoke
def test_only_a_firecracker_without_the_flaw_gives_its_guests_a_balloon(server, sandbox):
    # A balloon is virtio's device 5.
    devices = sandbox.sh("cat /sys/bus/virtio/devices/*/device").split()
    assert ("0x0005" in devices) != is_flawed(server)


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
def test_a_heap_that_was_freed_is_not_in_the_next_checkpoint(server, api, balloon):
    sandbox = api.create(checkpoint_interval_s=0)
    free_heap(server, sandbox, hold_heap(sandbox))
    assert sandbox.checkpoint()["stored_bytes"] < HEAP_MIB * MIB / 2


def test_a_freed_heap_is_not_inherited_from_an_earlier_checkpoint_and_all_else_is(
    server, api, balloon
):
    def exported_mib(checkpoint):
        copy = api.create(checkpoint=checkpoint)
        assert witness.verified_steps(copy) == (1,)
        return len(api.request("GET", f"/v1/checkpoints/{checkpoint}/export").content) / MIB

    sandbox = witness.start(api.create(checkpoint_interval_s=0), 1)
    holder = hold_heap(sandbox)
    holding = sandbox.checkpoint()["id"]
    free_heap(server, sandbox, holder)
    assert exported_mib(sandbox.checkpoint()["id"]) < exported_mib(holding) - HEAP_MIB / 2
