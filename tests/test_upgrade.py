"""What the last release left on a host, or in a backup, opens whole in this one."""

import os
import signal
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import pytest
from harness import VMM, Sandbox, refused, wait_until, witness
from harness import server as servers
from harness.environment import PREVIOUS

PROGRAMS = ["warren", *(["firecracker", "jailer"] if VMM == "firecracker" else [])]

pytestmark = [
    pytest.mark.smoke,
    pytest.mark.skipif(
        not all((PREVIOUS / name).exists() for name in PROGRAMS),
        reason=f"needs the last release's {PROGRAMS}; see `scripts/test --help`",
    ),
]


def maps_a_file(server, sandbox):
    return " /memory\n" in (server.vm_of(sandbox).proc / "maps").read_text()


def layers(server):
    return list(server.store.glob("layers/[!.]*"))


def formats(of_layers):
    found = set()
    for layer in of_layers:
        with suppress(FileNotFoundError), layer.open("rb") as file:
            found.add(file.read(8))
    return found


@contextmanager
def on_the_last_release(server):
    # Where the release keeps the Firecracker that it downloads.
    installed = server.data_dir / "guest/firecracker-v1.16.1"
    with pytest.MonkeyPatch.context() as release:
        release.setattr(servers, "BINARY", PREVIOUS / "warren")
        release.setenv("PATH", str(PREVIOUS / "bin"), prepend=os.pathsep)
        server.restore(PREVIOUS / "seed")
        flags = ()
        if VMM == "firecracker":
            installed.mkdir(exist_ok=True)
            for name in "firecracker", "jailer":
                (installed / name).write_bytes((PREVIOUS / name).read_bytes())
                (installed / name).chmod(0o755)
            flags = ("--firecracker", str(installed / "firecracker"))
        yield server.start(*flags).new_project()
        server.stop(signal.SIGQUIT)


def test_running_paused_and_forked_sandboxes_come_through_an_upgrade(new_server):
    server, elsewhere = new_server(), new_server()
    with on_the_last_release(server) as api:
        running = witness.start(api.create(checkpoint_interval_s=0, metadata={"team": "a"}), 1)
        checkpoint = running.checkpoint()["id"]
        witness.step(running, 2)
        paused, forked = running.fork(count=2)
        paused.pause()
        older_key = api.post("/v1/keys")["id"]
        port = api.post(f"{forked.path}/ports", port=8000)
        listed = {route: api.items(route) for route in ("/v1/checkpoints", "/v1/keys")}
        before = server.vm_of(running)
        assert VMM == "qemu" or maps_a_file(server, running)
        server.cli("backup", elsewhere.home / "backup")

    # It is killed once it has begun to rewrite its layers. On Firecracker that is before it is
    # ready, because the trial of the VMM ends with a collection.
    old = layers(server)
    server.launch()
    wait_until(lambda: b"WRNLAYR2" in formats(old), "a layer has been rewritten")
    server.kill()
    assert b"WRNLAYR1" in formats(old), "the migration ended before it could be cut short"
    server.start()
    assert (server.data_dir / "format").read_text() == "2\n"
    if VMM == "firecracker":
        # That Firecracker must not have a balloon and memory that is mapped from a file.
        wait_until(lambda: server.vm_of(running) != before, "the running sandbox is relaunched")
    for route, items in listed.items():
        assert all(item["id"] in {it["id"] for it in api.items(route)} for item in items)
    for sandbox in running, paused, forked:
        assert sandbox.info()["metadata"] == {"team": "a"}
        assert witness.step(sandbox, 3) == (1, 2, 3)
        sandbox.pause()
        assert witness.verified_steps(sandbox) == (1, 2, 3)
        assert VMM == "qemu" or not maps_a_file(server, sandbox)
    wait_until(lambda: formats(layers(server)) == {b"WRNLAYR2"}, "all layers are rewritten", 180)
    running.rollback(checkpoint)
    assert witness.verified_steps(running) == (1,)
    assert witness.verified_steps(witness.start(api.create(), 4)) == (4,)

    # The agent in its memory cannot check a write's condition, and must not ignore it.
    running.write("kept", b"old")
    with refused("guest_error"):
        running.write("kept", b"new", if_sha256="0" * 64)
    assert running.read("kept") == b"old"

    # The agent in its memory cannot tell what a step has changed, so each counts as a change.
    assert not running.info()["undo"]
    running.update(undo=True)
    witness.step(running, 5)
    assert running.start("sh", "-c", "exit 3").output().last.data["exit_code"] == 3
    wait_until(lambda: running.steps()[-1]["exit_code"] == 3, "the command's end is recorded")
    running.undo(steps=2)
    assert witness.verified_steps(running) == (1,)

    # Its tokens name no key, so they last until any key that could have had them is deleted.
    def status_at_port():
        headers = {"Host": urlsplit(port["url"]).netloc, "Warren-Port-Token": port["token"]}
        return api.http.get("/", headers=headers).status_code

    api.delete(f"/v1/keys/{api.post('/v1/keys')['id']}")
    assert status_at_port() == 502
    api.delete(f"/v1/keys/{older_key}")
    assert status_at_port() == 401
    api.delete_everything()

    restored = elsewhere.restore(elsewhere.home / "backup").start().client(api.key)
    for sandbox in running, paused, forked:
        assert witness.verified_steps(Sandbox(restored, sandbox.id)) == (1, 2)
