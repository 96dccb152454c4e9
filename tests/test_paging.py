"""A guest's memory is read as it is touched, by a pager that outlives the server."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import MIB, VMM, heap, host, refused, wait_until, witness
from network.containment import seccomp

pytestmark = pytest.mark.one_machine("it looks at the server's own processes and files")

HEAP_MIB = 64


def mib_read_by_pagers(server):
    counts = (host.proc_fields(Path(f"/proc/{pid}/io"))["rchar"] for pid in server.pagers())
    return sum(map(int, counts)) / MIB


@pytest.mark.smoke
def test_a_resume_reads_what_the_guest_touches_and_the_rest_outlives_the_server(server, api):
    sandbox = heap.start(api.create(checkpoint_interval_s=0), 2 * HEAP_MIB)
    expected = heap.checksum(sandbox)
    sandbox.pause()
    before = mib_read_by_pagers(server)
    assert sandbox.run("echo", "awake") == "awake"
    assert 0 < mib_read_by_pagers(server) - before < HEAP_MIB

    [pager] = server.pagers()
    os.kill(pager, signal.SIGQUIT)
    server.kill()
    server.start()
    assert heap.checksum(sandbox) == expected
    assert mib_read_by_pagers(server) - before > HEAP_MIB
    assert (server.pagers(), sandbox.info()["generation"]) == ([pager], 1)
    sandbox.delete()
    wait_until(lambda: not server.pagers(), "the pager has gone with its last VM")


@pytest.mark.parametrize("server_is_away", [False, True])
@pytest.mark.extra
def test_a_dead_pager_is_a_crash_of_its_sandboxes_and_of_no_other(server, api, server_is_away):
    paged = witness.start(api.create(checkpoint_interval_s=0, on_crash="rewind", undo=False), 1)
    paged.pause()
    witness.step(paged, 2)
    fresh = api.create()
    if server_is_away:
        server.kill()
    host.kill(*server.pagers())
    if server_is_away:
        server.start()

    recovered = paged.wait_for(state="running", generation=2)
    assert server_is_away or "pager" in recovered["reason"]
    assert witness.verified_steps(paged) == (1,)
    assert (fresh.run("echo", "well"), fresh.info()["generation"]) == ("well", 1)


@pytest.mark.smoke
@pytest.mark.extra
def test_a_damaged_page_that_is_found_late_stops_its_sandbox_and_keeps_its_files(new_server):
    server = new_server().restore().start()
    api = server.new_project()
    sandbox = heap.start(api.create(checkpoint_interval_s=0), 2 * HEAP_MIB)
    checkpoint = sandbox.pause()["checkpoint_id"]
    layer = server.store / "layers" / f"{checkpoint}.memory"
    with layer.open("r+b") as file:
        file.seek(layer.stat().st_size * 2 // 3)
        file.write(b"damage")

    sandbox.write("late", b"kept")
    with refused("checkpoint_damaged"):
        heap.checksum(sandbox)
    failed = sandbox.wait_for(state="failed")
    assert "checkpoint_damaged" in failed["reason"] and layer.name in failed["reason"]
    for request in (lambda: sandbox.run("true"), lambda: api.create(checkpoint=checkpoint)):
        with refused("checkpoint_damaged"):
            request()
    assert not server.vmm_processes()

    sandbox.resume()
    assert sandbox.read("late") == b"kept"
    assert not witness.is_running(sandbox)


def test_a_vmm_cannot_change_the_memory_that_it_shares_with_its_siblings(server, api):
    sandbox = api.create()
    sandbox.pause()
    sandbox.resume()
    vm = server.vm_of(sandbox)
    if VMM == "firecracker":
        assert os.statvfs(vm.proc / "root/memory").f_flag & os.ST_RDONLY
        return

    path = next(link for link in vm.proc.glob("fd/*") if "guest-memory" in os.readlink(link))
    memory = os.open(path, os.O_RDWR)
    try:
        before = os.pread(memory, 4096, 0)
        for change in (f"os.pwrite({memory}, b'x' * 9, 0)", f"os.ftruncate({memory}, 0)"):
            # As QEMU's own user.
            script = f"import os; os.setuid({vm.uid}); {change}"
            tried = subprocess.run(
                [sys.executable, "-c", script], pass_fds=[memory], capture_output=True, text=True
            )
            assert f"[Errno {errno.ENOSYS}]" in tried.stderr
        assert os.pread(memory, 4096, 0) == before
    finally:
        os.close(memory)
    filters = seccomp.filters_of(vm.pid)
    private, shared = (seccomp.allow(filters, seccomp.MMAP, 0, 0, 3, flags) for flags in (2, 1))
    assert private and not shared


@pytest.mark.extra
def test_a_host_without_fuse_unpacks_memory_whole(new_server):
    server = new_server().restore()
    hide = 'mount --bind /dev/null /dev/fuse; exec "$@"'
    server.wrapper = ["unshare", "--mount", "--propagation", "slave", "sh", "-ec", hide, "sh"]
    sandbox = witness.start(server.start().new_project().create(), 1)
    sandbox.pause()
    assert witness.verified_steps(sandbox) == (1,)
    assert not server.pagers() and "unpacked whole" in server.log_tail()
