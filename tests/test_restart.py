"""The server stops, in good order or not, and starts again."""

import os
import signal

import pytest
from harness import refused, wait_until, witness


@pytest.mark.parametrize(
    "how",
    [pytest.param(signal.SIGKILL, marks=pytest.mark.smoke), signal.SIGQUIT],
    ids=["kill", "quit"],
)
def test_a_restart_adopts_vms_with_their_commands_still_running(server, sandbox, how):
    command = sandbox.start("cat", open_stdin=True)
    command.send(b"before ")
    vm = server.vm_of(sandbox)

    server.stop(how)
    server.start()

    command.send(b"after", close=True)
    assert command.output().stdout == b"before after"
    assert server.vm_of(sandbox) == vm
    assert sandbox.info()["generation"] == 1


def test_an_adopted_vm_is_checkpointed_correctly(server, api, sandbox):
    witness.start(sandbox, 1).checkpoint()
    witness.step(sandbox, 2)
    server.kill()
    server.start()
    witness.step(sandbox, 3)

    copy = api.create(checkpoint=sandbox.checkpoint()["id"])
    assert witness.verified_steps(copy) == (1, 2, 3)


@pytest.mark.one_machine("a cluster settles after a lease, not at a start")
def test_a_restart_ends_a_half_done_fork_and_leaks_nothing(server, api, sandbox):
    witness.start(sandbox, 1)
    known = set(server.vmm_processes())
    fork = api.post(f"{sandbox.path}/fork", count=20)
    wait_until(lambda: set(server.vmm_processes()) - known, "the first copy has a process")
    server.kill()
    server.start()

    with refused("interrupted") as refusal:
        api.finish(fork)
    assert refusal.value.retryable
    assert [survivor.id for survivor in api.sandboxes()] == [sandbox.id]
    assert witness.verified_steps(sandbox) == (1,)
    sandbox.delete()
    server.assert_no_leaks()


def test_a_restart_finishes_a_delete(server, api, sandbox):
    delete = api.request("DELETE", sandbox.path).json()
    server.kill()
    server.start()

    api.finish(delete)
    assert not sandbox.exists()
    server.assert_no_leaks()


def test_an_orderly_stop_pauses_every_sandbox(server, api):
    running, paused = witness.start(api.create(), 1), witness.start(api.create(), 2)
    command = running.start("cat", open_stdin=True)
    paused.pause()

    assert server.stop(signal.SIGTERM) == 0
    assert server.vmm_processes() == []
    server.start()

    assert (running.info()["state"], paused.info()["state"]) == ("paused", "paused")
    assert running.info()["reason"]
    for sandbox, steps in ((running, (1,)), (paused, (2,))):
        assert sandbox.resume()["generation"] == 1
        assert witness.verified_steps(sandbox) == steps
        sandbox.write("file", b"works")
        assert sandbox.run("cat", "file") == "works"
    command.send(b"the token still works", close=True)
    assert command.output().stdout == b"the token still works"


def test_a_second_server_on_the_data_directory_is_refused(server, sandbox):
    second = server.cli("serve", "--listen", "127.0.0.1:0", check=False)
    assert second.returncode != 0
    assert "another server" in second.stderr
    assert sandbox.run("echo", "unharmed") == "unharmed"


@pytest.mark.one_machine("in a cluster, the node is asked again and checks the condition")
def test_a_restart_does_not_finish_a_delete_whose_condition_it_cannot_check(server, api, sandbox):
    saved = sandbox.checkpoint()["id"]
    # The rollback waits for the stopped VMM, and the delete behind it.
    vm = server.vm_of(sandbox)
    os.kill(vm.pid, signal.SIGSTOP)
    api.post(f"{sandbox.path}/rollback", checkpoint=saved)
    deleting = api.request("DELETE", sandbox.path, headers={"Warren-Generation": "1"}).json()
    server.kill()
    server.start()
    with refused("interrupted"):
        api.finish(deleting)
    assert sandbox.run("echo", "alive") == "alive"
