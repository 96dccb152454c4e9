"""Coming back after a VMM's death or the host's."""

import pytest
from harness import host, refused, witness


@pytest.fixture
def sandbox(api):
    return api.create(checkpoint_interval_s=0)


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


def test_after_its_vmm_dies_a_sandbox_returns_to_its_newest_checkpoint(server, sandbox):
    newest = work_past_a_checkpoint(sandbox)
    with sandbox.start("sh", "-c", "echo ready; sleep 100000").events() as events:
        next(events)
        host.kill(server.vm_of(sandbox).pid)
        assert [event.data for event in events] == [{"reason": "lost"}]
    assert_recovered(sandbox, newest)


def test_after_the_host_reboots_a_sandbox_returns_to_its_newest_checkpoint(server, api, sandbox):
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


def test_a_guest_whose_kernel_panics_with_no_checkpoint_returns_to_its_template(sandbox):
    with refused("interrupted"):
        sandbox.sh("touch new; echo c >/proc/sysrq-trigger", user="root")
    assert sandbox.wait_for(state="running", generation=2)["reason"]
    assert "new" not in sandbox.names_in("/root", user="root")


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
