"""Coming back after a VMM's death or the host's."""

import time

import pytest
from harness import host, patience, refused, wait_until, witness


@pytest.fixture
def sandbox(api):
    return api.create(checkpoint_interval_s=0, on_crash="rewind", undo=False)


def work_past_a_checkpoint(sandbox):
    witness.start(sandbox, 1).checkpoint()
    witness.step(sandbox, 2)
    newest = sandbox.checkpoint()
    witness.step(sandbox, 3)
    sandbox.run("sync")
    return newest


def assert_recovered(sandbox, newest):
    recovered = sandbox.wait_for(state="running", generation=2)
    assert newest["id"] in recovered["reason"]
    assert newest["created_at"][:10] in recovered["reason"]
    assert witness.verified_steps(sandbox) == (1, 2)

    crashed = sandbox.api.get(f"/v1/checkpoints/{recovered['kept_checkpoint_id']}")
    assert (crashed["cause"], crashed["has_memory"]) == ("crash", False)
    assert witness.file_is_at(sandbox, (1, 2, 3), checkpoint=crashed["id"])


@pytest.mark.extra
def test_after_its_vmm_dies_a_rewind_returns_to_the_newest_checkpoint(server, sandbox):
    newest = work_past_a_checkpoint(sandbox)
    with sandbox.start("sh", "-c", "echo ready; sleep 100000").events() as events:
        next(events)
        host.kill(server.vm_of(sandbox).pid)
        assert [event.data for event in events] == [{"reason": "lost"}]
    assert_recovered(sandbox, newest)


@pytest.mark.extra
def test_after_the_host_reboots_a_rewind_returns_to_the_newest_checkpoint(server, api, sandbox):
    newest = work_past_a_checkpoint(sandbox)
    vm = server.vm_of(sandbox)
    server.kill_with_its_vms()
    for cgroup in host.cgroups_of(vm.id):
        host.remove_cgroup(cgroup)
    server.clear_cache()
    host.release(server.data_dir)
    server.start()

    assert_recovered(sandbox, newest)
    api.delete_everything()
    server.assert_no_leaks()


@pytest.mark.smoke
def test_a_dead_vmm_loses_no_acknowledged_write_and_the_next_command_is_told(server, api):
    sandbox = witness.start(api.create(checkpoint_interval_s=0, undo=False), 1)
    newest = sandbox.checkpoint()["id"]
    sandbox.sh("echo command >by-command; touch removed")
    time.sleep(patience(1))
    host.kill(server.vm_of(sandbox).pid)
    rebooted = sandbox.wait_for(state="running", generation=2)
    assert rebooted["kept_checkpoint_id"] == newest
    sandbox.write("script", b"written before the next command")
    first = sandbox.exec("pgrep", "-x", "python3")
    assert first["exit_code"] == 1
    assert "processes were lost" in first["notice"] and newest in first["notice"]
    assert "notice" not in sandbox.exec("true")

    # Once the flush that follows a command is over, only the writes' own can save them.
    time.sleep(patience(1))
    sandbox.write("by-api", b"api")
    sandbox.remove("removed")
    host.kill(server.vm_of(sandbox).pid)
    sandbox.wait_for(state="running", generation=3)
    assert (sandbox.read("by-command"), sandbox.read("by-api")) == (b"command\n", b"api")
    assert "removed" not in sandbox.names_in(".")

    sandbox.rollback(newest)
    assert witness.verified_steps(sandbox) == (1,)


def test_a_crash_with_an_unchanged_disk_keeps_the_processes_too(server, api):
    sandbox = witness.start(api.create(checkpoint_interval_s=0), 1)
    sandbox.pause()
    sandbox.resume()
    host.kill(server.vm_of(sandbox).pid)
    sandbox.wait_for(state="running", generation=2)
    assert witness.verified_steps(sandbox) == (1,)


@pytest.mark.extra
def test_after_a_panic_synced_files_are_there_and_the_start_command_runs_again(api):
    start = {"command": {"shell": "echo started >>starts; exec sleep 100000"}}
    api.build("service", dockerfile="FROM base", start=start)
    sandbox = api.create(template="service")
    with refused("interrupted"):
        sandbox.sh("touch /synced; sync; echo c >/proc/sysrq-trigger", user="root")
    sandbox.wait_for(state="running", generation=2)
    assert "synced" in sandbox.names_in("/")
    wait_until(lambda: sandbox.read("starts") == b"started\n" * 2, "it has started again")


@pytest.mark.extra
def test_a_sandbox_that_keeps_crashing_fails_and_its_checkpoints_stay_usable(server, api, sandbox):
    checkpoint = witness.start(sandbox, 1).checkpoint()
    for generation in (1, 2, 3):
        sandbox.wait_for(state="running", generation=generation)
        host.kill(server.vm_of(sandbox).pid)

    assert sandbox.wait_for(state="failed")["reason"]
    with refused("sandbox_failed"):
        sandbox.exec("true")
    assert witness.verified_steps(api.create(checkpoint=checkpoint["id"])) == (1,)
    assert sandbox.resume()["state"] == "running"
    assert witness.verified_steps(sandbox) == (1,)
