"""No project waits for what another holds up. Each neighbour here is stuck for minutes."""

import os
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest
from harness import MIB, host, wait_until


@pytest.fixture
def neighbour(server):
    neighbour = server.new_project()
    yield neighbour
    neighbour.delete_everything()


def is_unfinished(api, operation):
    return api.get(f"/v1/operations/{operation['id']}")["state"] in ("pending", "running")


def hang(sandbox):
    sandbox.start("sh", "-c", "sleep 0.5; echo 0 >/sys/class/net/eth0/flags", user="root")


@pytest.mark.extra
@pytest.mark.one_machine("it stops the server")
def test_guests_that_do_not_answer_hold_up_no_other_capture_launch_or_stop(new_server):
    server = new_server().restore().start()
    api, neighbour = server.new_project(), server.new_project()
    healthy = api.create()
    hung = [neighbour.create(checkpoint_interval_s=0) for _ in range(4)]
    for sandbox in hung:
        hang(sandbox)
    healthy.run("sleep", "3")

    stuck = [neighbour.post(f"{sandbox.path}/checkpoints") for sandbox in hung]
    saved = healthy.checkpoint()["id"]
    assert all(is_unfinished(neighbour, operation) for operation in stuck)

    source = neighbour.finish(stuck[0])["id"]
    stuck = [neighbour.post("/v1/sandboxes", checkpoint=source) for _ in range(9)]
    api.create()
    healthy.rollback(saved)
    assert all(is_unfinished(neighbour, operation) for operation in stuck)

    def states():
        return sorted(server.column("SELECT state FROM sandboxes WHERE vm_id IS NULL"))

    os.kill(server.pid, signal.SIGTERM)
    wait_until(lambda: states().count("paused") >= 2, "the healthy sandboxes are saved")
    assert server.column(f"SELECT state FROM sandboxes WHERE id = '{healthy.id}'") == ["paused"]
    assert states().count("paused") == 2


@pytest.mark.extra
def test_stalled_readers_of_old_checkpoints_hold_only_their_own_projects_turns(api, neighbour):
    ours, theirs = api.create(), neighbour.create()
    query = {"path": "/usr", "checkpoint": theirs.checkpoint()["id"]}
    with ExitStack() as stalled:
        for _ in range(4):
            stalled.enter_context(neighbour.stream(f"{theirs.path}/files/archive", params=query))
        assert ours.read("/etc/hostname", checkpoint=ours.checkpoint()["id"])


@pytest.mark.extra
def test_builds_that_never_end_hold_only_their_own_projects_turns(api, neighbour):
    request = {"name": "stuck", "memory_mib": 256}
    stuck = [
        neighbour.post("/v1/templates", **request, dockerfile=f"FROM base\nRUN sleep 90{number}")
        for number in range(5)
    ]
    api.build("app", dockerfile="FROM base\nRUN true")
    for operation in stuck:
        assert is_unfinished(neighbour, operation)
        neighbour.post(f"/v1/templates/builds/{operation['id']}/cancel")
        wait_until(lambda it=operation: not is_unfinished(neighbour, it), "the build ends")


@pytest.mark.one_machine("it measures the server's one process")
@pytest.mark.extra
def test_bodies_that_stall_take_a_bounded_amount_of_memory(server, api, neighbour, full):
    def resident_mib():
        return int(host.proc_fields(Path(f"/proc/{server.pid}/status"))["RssAnon"].split()[0]) >> 10

    head = f"POST /v1/keys HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {neighbour.key}\r\n"
    request = f"{head}Content-Length: {8 * MIB}\r\n\r\n".encode() + b" " * (7 * MIB)
    before = resident_mib()
    with ExitStack() as stack:
        address = ("127.0.0.1", int(server.address.split(":")[1]))
        clients = [stack.enter_context(socket.create_connection(address)) for _ in range(40)]
        for client in clients:
            client.settimeout(0.15)
            try:
                client.sendall(request)
            except TimeoutError:
                # The server has stopped reading, as it should.
                continue
        assert resident_mib() - before < 160
        assert neighbour.sandboxes() == []
        assert api.request("POST", "/v1/keys", content=b" " * MIB + b"{}").json()["key"]
        if full:
            clients[0].settimeout(120)
            assert b"did not arrive in 60 s" in clients[0].recv(4096)


@pytest.mark.one_machine("it reads the VMs' cgroups")
@pytest.mark.extra
def test_a_projects_busy_vms_divide_its_cpu_weight_and_yield_to_an_idle_one(server, api, neighbour):
    ours, *theirs = api.create(), *(neighbour.create() for _ in range(2))
    spin = ("sh", "-c", "while :; do :; done")
    for sandbox in theirs:
        sandbox.start(*spin)

    def weight(sandbox):
        return int(server.vm_of(sandbox).cgroup_setting("cpu.shares", "cpu.weight"))

    wait_until(lambda: weight(ours) > 8 * weight(theirs[0]), "the idle project goes first")
    ours.start(*spin)
    wait_until(lambda: 1.5 < weight(ours) / weight(theirs[0]) < 4.5, "the projects weigh alike")
