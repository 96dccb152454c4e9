"""A node starts a sandbox before it has downloaded its memory."""

import re
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from harness import heap, wait_until

pytestmark = pytest.mark.host_only


def paused_on_a_drained_node(cluster, sandbox):
    """Returns the other node, and where the manifest will be once that has all the checkpoint."""
    first = cluster.node_of(sandbox)
    checkpoint = sandbox.pause()["checkpoint_id"]
    cluster.wait_until_replicated()
    cluster.admin.request("PUT", f"/v1/nodes/{first.name}/drain")
    other = cluster.other_than(first)
    return other, other.store / "checkpoints" / checkpoint


def asks_for_much_of(key):
    def asks(request):
        wanted = re.search(rb"range: bytes=(\d+)-(\d+)", request)
        return key.encode() in request and int(wanted[2]) - int(wanted[1]) > 2 << 20

    return asks


@pytest.mark.extra
def test_a_guest_runs_on_a_part_of_its_memory_and_waits_out_a_restart_for_the_rest(cluster, api):
    sandbox = heap.start(api.create(checkpoint_interval_s=0, undo=False), 128)
    expected = heap.checksum(sandbox)
    node, manifest = paused_on_a_drained_node(cluster, sandbox)
    # Otherwise the background download could end before the command does.
    (memory,) = cluster.column(f"SELECT key FROM objects WHERE name = '{manifest.name}.memory'")
    cluster.restart_losing(node, asks_for_much_of(memory))

    assert sandbox.run("echo", "awake") == "awake"
    cluster.objects.stop()
    assert cluster.node_of(sandbox) is node and not manifest.exists()
    node.stop(signal.SIGQUIT)
    node.start()
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(heap.checksum, sandbox)
        assert wait([reading], timeout=2).not_done
        cluster.objects.start()
        assert reading.result() == expected

    sandbox.pause()
    assert heap.checksum(sandbox) == expected
    assert sandbox.info()["generation"] == 1


@pytest.mark.long
def test_first_output_on_a_node_that_lacks_a_large_heap_beside_a_small_one(
    cluster, api, record_property
):
    """A benchmark, which judges no time. docs/performance.md has the method."""
    samples = {1024: [], 64: []}
    for number in range(6):
        for mib, times in samples.items():
            sandbox = heap.start(api.create(memory_mib=2048, checkpoint_interval_s=0), mib)
            node, manifest = paused_on_a_drained_node(cluster, sandbox)
            time.sleep(2)
            began = time.monotonic()
            sandbox.run("true")
            # The first round brings the template to each node.
            times += [round(1000 * (time.monotonic() - began))] * (number > 0)
            assert cluster.node_of(sandbox) is node
            wait_until(manifest.exists, "the download has ended")
            sandbox.delete(purge=True)
            cluster.admin.delete(f"/v1/nodes/{cluster.other_than(node).name}/drain")
    large, small = map(statistics.median, samples.values())
    record_property("First output on a node that lacks the checkpoint, ms by MiB of heap", samples)
    record_property("Ratio of the medians", round(large / small, 2))
