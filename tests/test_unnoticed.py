"""A program cannot tell that it was captured, but by the clock."""

import pytest

# Python would hide an EINTR by trying again, so this calls the C library itself.
SLEEPER = """
import ctypes, os, select
libc, poller = ctypes.CDLL(None, use_errno=True), select.epoll()
events = ctypes.create_string_buffer(12)
print("ready", flush=True)
while libc.epoll_wait(poller.fileno(), events, 1, -1) < 0:
    with open("/dev/shm/woken", "a") as log:
        print(os.strerror(ctypes.get_errno()), file=log)
"""
# Counts for as long as it has its first name.
COUNTER = """
import os
name, count = os.uname().nodename, 0
print("ready", flush=True)
while os.uname().nodename == name:
    count += 1
open("/dev/shm/seen", "w").write(f"{count} {open('/etc/hostname').read()}")
"""


@pytest.mark.smoke
@pytest.mark.parametrize("vcpus", [1, pytest.param(2, marks=pytest.mark.extra)])
def test_no_system_call_fails_for_a_checkpoint_pause_fork_or_rollback(api, vcpus):
    sandbox = api.create(vcpus=vcpus, checkpoint_interval_s=0)
    sandbox.start("python3", "-ISc", SLEEPER).wait_for_output(b"ready")
    saved = sandbox.checkpoint()["id"]
    sandbox.checkpoint(memory=False)
    sandbox.pause()
    [copy] = sandbox.fork()
    sandbox.resume()
    assert "woken" not in sandbox.names_in("/dev/shm")
    sandbox.rollback(saved)
    for each in sandbox, copy:
        assert "woken" not in each.names_in("/dev/shm")
        assert each.sh("ps -eLo cls=,comm= | grep -cE '(FF|RR) (init|python)' || true") == "0"

    # The control: the freezer does wake it.
    freeze = "cd /sys/fs/cgroup$(cut -d: -f3 /proc/$(pgrep -x python3)/cgroup)"
    thaw = "echo 1 >cgroup.freeze; sleep 1; echo 0 >cgroup.freeze"
    sandbox.sh(f"{freeze}; {thaw}; until test -s /dev/shm/woken; do sleep 0.1; done", user="root")


def test_a_busy_process_does_not_run_in_a_copy_before_that_has_its_own_name(api):
    parent = api.create(checkpoint_interval_s=0)
    parent.start("python3", "-ISc", COUNTER).wait_for_output(b"ready")
    counts = set()
    for copy in parent.fork(count=2):
        count, name = copy.sh(
            "cd /dev/shm; until test -s seen; do sleep 0.1; done; cat seen"
        ).split()
        assert name == copy.id
        counts.add(count)
    assert len(counts) == 1
