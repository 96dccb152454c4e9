"""Rollback, its undo, and the generation that gives it away."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress

import pytest
from harness import MIB, host, refused, wait_until, witness


@pytest.mark.smoke
def test_a_rollback_rewinds_memory_and_disk_and_can_be_undone(sandbox):
    witness.start(sandbox, 1).checkpoint(name="good")
    witness.step(sandbox, 2)

    rewound = sandbox.rollback("good")
    assert (rewound["id"], rewound["state"], rewound["generation"]) == (sandbox.id, "running", 2)
    assert witness.verified_steps(sandbox) == (1,)

    assert sandbox.rollback(rewound["kept_checkpoint_id"])["generation"] == 3
    assert witness.verified_steps(sandbox) == (1, 2)


@pytest.mark.one_machine("it reads the server's log")
def test_a_guest_that_is_writing_is_flushed_when_a_rollback_saves_it(server, sandbox):
    sandbox.checkpoint(name="good")
    sandbox.sh("(while :; do echo more >>log; done) >/dev/null 2>&1 &")

    kept = sandbox.rollback("good")["kept_checkpoint_id"]
    assert sandbox.api.get(f"/v1/checkpoints/{kept}")["has_memory"]
    warnings = [line for line in server.log.read_text().splitlines() if " WARN " in line]
    assert [line for line in warnings if sandbox.id in line] == []


def test_a_rollback_can_discard_the_state_that_it_leaves(sandbox):
    checkpoint = sandbox.checkpoint()
    sandbox.write("mistake", b"")
    assert sandbox.rollback(checkpoint["id"], keep_current=False)["kept_checkpoint_id"] is None
    assert "mistake" not in sandbox.names_in(".")
    assert "rollback" not in [kept["cause"] for kept in sandbox.checkpoints()]


@pytest.mark.extra
def test_the_pause_that_a_rollback_leaves_is_not_thinned(sandbox):
    sandbox.checkpoint(name="early")
    sandbox.write("gold", b"")
    sandbox.pause()
    kept = sandbox.rollback("early")["kept_checkpoint_id"]
    for _ in range(11):
        sandbox.pause()
        sandbox.resume()
    sandbox.rollback(kept)
    assert "gold" in sandbox.names_in(".")


def test_tokens_outlive_a_rollback(sandbox):
    command = sandbox.start("cat", open_stdin=True)
    command.send(b"kept ")
    checkpoint = sandbox.checkpoint()
    command.send(b"forgotten ", close=True)
    sandbox.rollback(checkpoint["id"])

    command.send(b"and again", close=True)
    assert command.output().stdout == b"kept and again"


def test_a_request_that_demands_an_old_generation_is_refused(api, sandbox):
    def touch(generation):
        demand = {"Warren-Generation": str(generation)}
        body = {"cmd": ["touch", f"made/{generation}"]}
        return api.request("POST", f"{sandbox.path}/exec", json=body, headers=demand)

    sandbox.sh("mkdir made")
    checkpoint = sandbox.checkpoint()
    assert touch(1).headers["Warren-Generation"] == "1"
    sandbox.rollback(checkpoint["id"])

    with refused("generation_mismatch"):
        touch(1)
    assert touch(2).headers["Warren-Generation"] == "2"
    assert sandbox.names_in("made") == ["2"]


@pytest.mark.extra
def test_a_paused_sandbox_rolls_back_and_can_undo_that(sandbox):
    witness.start(sandbox, 1).checkpoint(name="good")
    witness.step(sandbox, 2)
    sandbox.pause()

    kept = sandbox.rollback("good")["kept_checkpoint_id"]
    assert witness.verified_steps(sandbox) == (1,)
    sandbox.rollback(kept)
    assert witness.verified_steps(sandbox) == (1, 2)


@pytest.mark.extra
def test_a_fork_rolls_back_to_its_source_but_not_to_a_strangers_checkpoint(api, sandbox):
    witness.start(sandbox, 1).checkpoint(name="ancestor")
    witness.step(sandbox, 2)
    [fork] = sandbox.fork()
    source = fork.info()["checkpoint_id"]
    witness.step(fork, 3)

    with refused("checkpoint_not_found"):
        fork.rollback(api.create().checkpoint()["id"])
    assert witness.verified_steps(fork) == (1, 2, 3)
    fork.rollback(source)
    assert witness.verified_steps(fork) == (1, 2)
    fork.rollback("ancestor")
    assert witness.verified_steps(fork) == (1,)


@contextmanager
def unsaved_rollback(server, api):
    """Gives a sandbox that is back at step 1, the checkpoint of step 2, and the VM that has that.

    The VM is stopped before it can be saved. If the server is quicker, the rollback is tried again.
    """
    sandbox = witness.start(api.create(checkpoint_interval_s=0), 1)
    sandbox.checkpoint(name="good")
    for _ in range(5):
        witness.step(sandbox, 2)
        old = server.vm_of(sandbox)
        sandbox.sh("printf kept >written")
        kept = sandbox.rollback("good")["kept_checkpoint_id"]
        with suppress(ProcessLookupError):
            os.kill(old.pid, signal.SIGSTOP)
        assert witness.verified_steps(sandbox) == (1,)
        if server.column("SELECT id FROM checkpoints WHERE saving = 1") == [kept]:
            break
    else:
        pytest.fail("the state was always saved before the rollback answered")
    try:
        yield sandbox, kept, old
    finally:
        with suppress(ProcessLookupError):
            os.kill(old.pid, signal.SIGCONT)


@pytest.mark.one_machine("it stops one of the server's VMMs")
def test_a_rollback_answers_before_its_state_is_saved_and_a_request_for_that_waits(server, api):
    with ThreadPoolExecutor() as pool:
        with unsaved_rollback(server, api) as (sandbox, kept, _):
            assert kept in [checkpoint["id"] for checkpoint in sandbox.checkpoints()]
            created = pool.submit(api.create, checkpoint=kept)
            assert wait([created], timeout=1).not_done
        assert witness.verified_steps(created.result()) == (1, 2)
    assert api.get(f"/v1/checkpoints/{kept}")["stored_bytes"] > 0


@pytest.mark.one_machine("it kills the server")
@pytest.mark.parametrize(
    "victims", ["both", *(pytest.param(it, marks=pytest.mark.extra) for it in ("server", "vmm"))]
)
def test_the_state_that_a_rollback_leaves_survives_a_crash_before_it_is_saved(server, api, victims):
    with unsaved_rollback(server, api) as (sandbox, kept, old):
        if victims != "vmm":
            server.kill()
        if victims != "server":
            host.kill(old.pid)
    if not server.running:
        server.start()

    assert api.get(f"/v1/checkpoints/{kept}")["has_memory"] == (victims == "server")
    assert victims == "server" or "only the files" in sandbox.info()["reason"]
    assert witness.verified_steps(sandbox) == (1,)
    sandbox.rollback(kept, keep_current=False)
    assert sandbox.read("written") == b"kept"
    assert victims != "server" or witness.verified_steps(sandbox) == (1, 2)
    wait_until(lambda: len(server.vmm_processes()) == 1, "the old VMs are gone")


@pytest.mark.extra
def test_a_rollback_is_refused_whole_if_there_is_no_room_for_the_state_that_it_leaves(small_server):
    api = small_server.new_project()
    sandbox = api.create(checkpoint_interval_s=0)
    sandbox.checkpoint(name="early")
    sandbox.sh("head -c 96M /dev/urandom >data; sync")
    # Enough for a launch, which leaves 256 MiB.
    with small_server.disk_full(320 * MIB):
        with refused("host_disk_full"):
            sandbox.rollback("early")
        assert sandbox.info()["generation"] == 1
    assert "data" in sandbox.names_in(".")
    api.delete_everything()
