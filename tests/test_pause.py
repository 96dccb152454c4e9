"""Pause and resume, on request and by the clock."""

import sqlite3
import time
from contextlib import closing

import pytest
from harness import MEMORY_MIB, MIB, host, patience, refused, wait_until, witness


@pytest.mark.extra
def test_ten_cycles_of_write_pause_and_resume_keep_every_write(sandbox):
    witness.start(sandbox)
    for cycle in range(10):
        steps = witness.step(sandbox, cycle)
        sandbox.write(f"writes/{cycle}", f"{cycle} ".encode())
        sandbox.pause()
        sandbox.resume()
    assert witness.verified_steps(sandbox) == steps == tuple(range(10))
    assert sandbox.sh("cat writes/*") == "0 1 2 3 4 5 6 7 8 9 "
    assert sandbox.info()["generation"] == 1


@pytest.mark.smoke
def test_a_paused_sandbox_holds_no_process_and_a_request_wakes_it(server, sandbox):
    command = sandbox.start("cat", open_stdin=True)
    vm = server.vm_of(sandbox)
    assert sandbox.pause()["state"] == "paused"
    assert not host.is_running(vm.pid)
    assert host.cgroups_of(vm.id) == []

    assert sandbox.pause()["state"] == "paused"
    assert command.output().last.data == {"reason": "paused"}
    with refused("sandbox_paused"):
        sandbox.metrics()
    assert sandbox.info()["state"] == "paused"

    command.send(b"awake", close=True)
    assert command.output().stdout == b"awake"
    assert sandbox.info()["state"] == "running"


def test_without_auto_resume_a_request_is_refused(api):
    sandbox = api.create(auto_resume=False)
    sandbox.pause()
    with refused("sandbox_paused"):
        sandbox.exec("true")
    with refused("sandbox_paused"):
        sandbox.read("/etc/hostname")
    sandbox.resume()
    assert sandbox.run("echo", "awake") == "awake"


@pytest.mark.extra
def test_a_failed_resume_leaves_the_sandbox_paused_and_can_be_tried_again(server, api):
    sandbox = witness.start(api.create(), 1)
    before = sandbox.pause()
    server.admin.patch(f"/v1/projects/{api.project}", quotas={"memory_mib": MEMORY_MIB - 1})
    with refused("quota_exceeded"):
        sandbox.resume()
    # In a cluster, replication goes on meanwhile.
    assert sandbox.info() | {"replicated_at": None} == before | {"replicated_at": None}

    server.admin.patch(f"/v1/projects/{api.project}", quotas={})
    sandbox.resume()
    assert witness.verified_steps(sandbox) == (1,)


def test_the_first_command_sees_the_hosts_time_and_is_no_slower_for_an_old_checkpoint(sandbox):
    def cpu_seconds_to_tell_the_time(age):
        # To a guest, a checkpoint is old if its clock is far behind on waking.
        sandbox.run("date", "--set", f"{age} ago", user="root")
        sandbox.pause()
        sandbox.resume()
        earliest = time.time()
        told = float(sandbox.run("date", "+%s.%N"))
        assert earliest - patience(5) < told < time.time() + patience(5)
        return sandbox.metrics()["cpu_seconds"]

    recent = cpu_seconds_to_tell_the_time("1 second")
    assert cpu_seconds_to_tell_the_time("400 days") < 3 * recent + 1


@pytest.mark.extra
def test_a_file_written_just_before_a_pause_survives_a_resume_without_memory_at_a_new_size(sandbox):
    witness.start(sandbox, 1)
    sandbox.sh("echo unsynced >by-command")
    sandbox.write("by-api", b"unsynced")
    old = sandbox.pause()

    size = {"vcpus": 2, "memory_mib": 384, "disk_mib": old["disk_mib"] + 1024}
    with refused("invalid_request"):
        sandbox.resume(**size)
    assert size.items() <= sandbox.resume(memory=False, **size).items()

    assert sandbox.run("cat", "by-command", "by-api") == "unsynced\nunsynced"
    assert witness.file_is_at(sandbox, (1,))
    assert not witness.is_running(sandbox)
    assert sandbox.run("nproc") == "2"
    metrics = sandbox.metrics()
    assert 300 * MIB < metrics["memory_total_bytes"] <= 384 * MIB
    assert metrics["disk_total_bytes"] > old["disk_mib"] * MIB


@pytest.mark.extra
def test_a_timeout_pauses_even_a_busy_sandbox_and_starts_again_on_resume(sandbox):
    sandbox.start("sleep", "100000")
    assert sandbox.update(timeout_s=2)["expires_at"]
    assert "timeout" in sandbox.wait_for(state="paused")["reason"]

    resumed_at = time.monotonic()
    sandbox.resume()
    sandbox.wait_for(state="paused")
    assert time.monotonic() - resumed_at >= 2


def test_a_timeout_can_delete_instead(api):
    sandbox = api.create(timeout_s=1, on_timeout="delete")
    wait_until(lambda: not sandbox.exists(), "the sandbox is deleted")


@pytest.mark.extra
def test_an_idle_sandbox_pauses_but_not_while_a_command_runs(api):
    busy, idle = api.create(), api.create()
    command = busy.start("cat", open_stdin=True)
    busy.update(idle_timeout_s=1)
    idle.run("true")
    idle.update(idle_timeout_s=3)

    wait_until(lambda: api.http.get(f"{idle.path}/metrics").is_error, "it pauses, though watched")
    assert "idle" in idle.wait_for(state="paused")["reason"]
    assert busy.info()["state"] == "running"
    command.send(close=True)
    busy.wait_for(state="paused")


def test_retention_deletes_a_sandbox_only_once_it_is_paused(api):
    running, paused = api.create(paused_retention_s=1), api.create(paused_retention_s=2)
    assert paused.pause()["expires_at"]
    wait_until(lambda: not paused.exists(), "the paused sandbox is deleted")
    assert running.info()["state"] == "running"


@pytest.mark.extra
def test_a_commands_timeout_does_not_count_a_pause(sandbox):
    timeout_s = patience(3)
    began = time.monotonic()
    command = sandbox.start("sleep", "100000", timeout_s=timeout_s)
    sandbox.pause()
    time.sleep(timeout_s)
    sandbox.resume()

    assert command.output().last.data["timed_out"]
    assert time.monotonic() - began >= 2 * timeout_s


def test_a_checkpoint_without_memory_takes_none_from_a_paused_sandbox(sandbox):
    witness.start(sandbox, 1).pause()
    assert not sandbox.checkpoint(memory=False)["has_memory"]
    assert witness.verified_steps(sandbox) == (1,)


@pytest.mark.extra
def test_a_busy_process_in_the_background_keeps_a_sandbox_awake(api):
    sandbox = api.create(idle_timeout_s=2, auto_resume=False)
    # The file is made only after 8 s, well past the timeout.
    sandbox.sh("(timeout 8 sh -c 'while :; do :; done' || touch done) >/dev/null 2>&1 &")
    sandbox.wait_for(state="paused")
    assert sandbox.read("done", checkpoint=sandbox.info()["checkpoint_id"]) == b""


@pytest.mark.one_machine("it edits the server's own database")
@pytest.mark.extra
def test_the_stored_settings_decide_even_if_the_node_was_not_told(server, api):
    sandbox = api.create(timeout_s=4, on_timeout="delete", network={"allow": ["example.com"]})
    with closing(sqlite3.connect(server.data_dir / "warren.db")) as database, database:
        extended = "schedule = json_set(schedule, '$.timeout_s', 3600), network = '{}'"
        database.execute(f"UPDATE sandboxes SET {extended} WHERE id = ?", [sandbox.id])
    sandbox.run("sleep", "5")
    assert sandbox.exec("getent", "ahostsv4", "example.com")["exit_code"] != 0
