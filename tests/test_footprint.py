"""What checkpoints and forks cost the host, by the host's own accounts."""

import os
from contextlib import suppress
from pathlib import Path

import pytest
from harness import MIB, host

HEAP_MIB = 256
# Holds a heap in which no two pages are alike, and reads every page of it when asked.
HEAP = """
import os, sys
heap = bytearray(os.urandom(1 << 20)) * int(sys.argv[1])
for offset in range(0, len(heap), 4096):
    heap[offset : offset + 4] = offset.to_bytes(4, "little")
print("ready", flush=True)
input()
print("sum", sum(heap[100::4096]), "end", flush=True)
input()
"""


@pytest.mark.parametrize("older", ["no", "much"])
@pytest.mark.one_machine("it reads the server's own files")
@pytest.mark.extra
def test_a_checkpoint_after_writing_10_mib_stores_under_13(
    server, api, full, record_property, older
):
    older_mib = {"no": 0, "much": 1024 if full else 96}[older]
    sandbox = api.create(checkpoint_interval_s=0)
    if older_mib:
        sandbox.write("older", (os.urandom(MIB) for _ in range(older_mib)))
    sandbox.checkpoint()
    # An upload would also leave copies in the guest's socket buffers, more of them on a busy host.
    sandbox.run("sh", "-c", "head -c 10M /dev/urandom >new")
    known = set(server.store.glob("*/*"))

    sandbox.checkpoint()
    files = [*server.store.glob("checkpoints/*"), *server.store.glob("layers/*")]
    stored = sum(file.stat().st_blocks * 512 for file in files if file not in known) / MIB
    record_property(
        f"A checkpoint of 10 MiB over {older_mib} MiB of older data", f"{stored:.1f} MiB"
    )
    assert 10 <= stored < 13


def memory_of(pids):
    """In MiB. Files in memory count in full, since the parts that nobody maps take room too."""
    kib, files_in_memory = 0, {}
    for process in (Path(f"/proc/{pid}") for pid in pids):
        shares = host.proc_fields(process / "smaps_rollup")
        tables = host.proc_fields(process / "status")["VmPTE"]
        kib += sum(
            int(figure.split()[0]) for figure in (shares["Pss_Anon"], shares["Pss_File"], tables)
        )
        for link in (*process.glob("fd/*"), *process.glob("map_files/*")):
            with suppress(FileNotFoundError):
                if os.readlink(link).startswith("/memfd:"):
                    files_in_memory[link.stat().st_ino] = link.stat().st_blocks * 512
    return kib / 1024 + sum(files_in_memory.values()) / MIB


def memory_added_by_twenty_forks(server, api, heap_mib):
    parent = api.create(checkpoint_interval_s=0)
    holder = parent.start("python3", "-c", HEAP, str(heap_mib), open_stdin=True)
    holder.wait_for_output(b"ready")
    before = memory_of([server.pid, server.vm_of(parent).pid])

    forks = parent.fork(count=20)
    holders = [holder, *(fork.command(holder.id) for fork in forks)]
    for each in holders:
        each.send(b"\n")
    assert len({each.wait_for_output(b"end\n") for each in holders}) == 1

    added = memory_of([server.pid, *(server.vm_of(each).pid for each in (parent, *forks))]) - before
    api.delete_everything()
    return added


@pytest.mark.extra
def test_twenty_forks_add_less_than_one_and_a_half_copies_of_a_heap(server, api, record_property):
    # Each VMM has memory of its own, whatever its guest holds. That is no copy of the heap.
    without_heap = memory_added_by_twenty_forks(server, api, 0)
    with_heap = memory_added_by_twenty_forks(server, api, HEAP_MIB)

    copies = (with_heap - without_heap) / HEAP_MIB
    record_property(
        f"Twenty forks that each read a {HEAP_MIB} MiB heap",
        f"{copies:.2f} copies of it ({with_heap:.0f} MiB in all, {without_heap:.0f} with no heap)",
    )
    assert 0.5 < copies < 1.5
