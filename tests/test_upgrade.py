"""What the last release left on a host opens in this one, with its memory."""

import os
import signal
from pathlib import Path

import pytest
from harness import VMM, wait_until, witness
from harness import server as servers

PREVIOUS = Path(os.environ.get("WARREN_TEST_PREVIOUS", "/nowhere"))

pytestmark = [
    pytest.mark.smoke,
    pytest.mark.skipif(not PREVIOUS.exists(), reason="set WARREN_TEST_PREVIOUS to run it"),
]


def maps_a_file(server, sandbox):
    return " /memory\n" in (server.vm_of(sandbox).proc / "maps").read_text()


def test_paused_and_running_sandboxes_come_through_an_upgrade(new_server, monkeypatch):
    server = new_server()
    # Where the release keeps the Firecracker that it downloads.
    installed = server.data_dir / "guest/firecracker-v1.16.1"
    with monkeypatch.context() as release:
        release.setattr(servers, "BINARY", PREVIOUS / "warren")
        server.restore(PREVIOUS / "seed")
        flags = ()
        if VMM == "firecracker":
            installed.mkdir(exist_ok=True)
            for name in "firecracker", "jailer":
                (installed / name).write_bytes((PREVIOUS / name).read_bytes())
                (installed / name).chmod(0o755)
            flags = ("--firecracker", str(installed / "firecracker"))
        api = server.start(*flags).new_project()
        running = witness.start(api.create(checkpoint_interval_s=0), 1)
        checkpoint = running.checkpoint()["id"]
        witness.step(running, 2)
        [paused] = running.fork()
        paused.pause()
        before = server.vm_of(running)
        assert VMM == "qemu" or maps_a_file(server, running)
        server.stop(signal.SIGQUIT)

    server.start()
    if VMM == "firecracker":
        # That Firecracker must not have a balloon and memory that is mapped from a file.
        wait_until(lambda: server.vm_of(running) != before, "the running sandbox is relaunched")
    for sandbox in running, paused:
        assert witness.step(sandbox, 3) == (1, 2, 3)
        sandbox.pause()
        assert witness.verified_steps(sandbox) == (1, 2, 3)
        assert VMM == "qemu" or not maps_a_file(server, sandbox)
    running.rollback(checkpoint)
    assert witness.verified_steps(running) == (1,)
    assert witness.verified_steps(witness.start(api.create(), 4)) == (4,)
