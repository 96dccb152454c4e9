"""What guests write counts against their project's storage, and never fills the host."""

import time

import pytest
from harness import MIB, Refused, refused, wait_until, witness


def write(sandbox, mib, name="large"):
    sandbox.sh(f"head -c {mib}M /dev/urandom >{name}")


def can_create(api):
    try:
        api.create().delete()
    except Refused as refusal:
        assert refusal.code == "quota_exceeded"
        return False
    return True


@pytest.mark.smoke
@pytest.mark.extra
def test_a_running_disk_counts_and_what_is_deleted_counts_no_more(server):
    api = server.new_project(storage_mib=20)
    sandbox = witness.start(api.create(checkpoint_interval_s=0), 1)
    write(sandbox, 30)
    with refused("quota_exceeded") as refusal:
        sandbox.checkpoint()
    assert sandbox.id in refusal.value.detail
    assert not can_create(api)

    sandbox.pause()
    sandbox.resume()
    for checkpoint in sandbox.checkpoints():
        api.delete(f"/v1/checkpoints/{checkpoint['id']}")
    assert not can_create(api)
    sandbox.sh("rm large")
    wait_until(lambda: can_create(api), "the deleted file counts no more")

    # Nothing but free space was erased.
    sandbox.sh("echo 3 >/proc/sys/vm/drop_caches", user="root")
    assert witness.verified_steps(sandbox) == (1,)
    assert (
        sandbox.sh("dpkg --verify coreutils python3-minimal | grep -vc '^missing' || true") == "0"
    )
    assert sandbox.checkpoint()["stored_bytes"] < 100 * MIB
    api.delete_everything()


def test_files_that_a_checkpoint_compresses_count_in_full_while_their_sandbox_runs(server):
    api = server.new_project(storage_mib=40)
    sandbox = api.create(checkpoint_interval_s=0)
    sandbox.sh("yes | dd of=large bs=1M count=70 iflag=fullblock oflag=direct")
    wait_until(lambda: not can_create(api), "the file counts")
    sandbox.pause()
    assert can_create(api)
    sandbox.resume()
    assert not can_create(api)
    api.delete_everything()


def test_a_guest_that_writes_far_past_the_quota_is_paused(server):
    api = server.new_project(storage_mib=16)
    sandbox = api.create(checkpoint_interval_s=0)
    sandbox.start("dd", "if=/dev/zero", "of=endless", "bs=1M", "oflag=direct")
    assert "storage quota" in sandbox.wait_for(state="paused")["reason"]
    assert sandbox.stat("endless")["size"] < 1024 * MIB
    api.delete_everything()


@pytest.mark.extra
def test_a_build_step_that_writes_past_the_quota_is_ended(server):
    api = server.new_project(storage_mib=16)
    with refused("build_failed") as refusal:
        api.build("app", dockerfile="FROM base\nRUN dd if=/dev/zero of=endless bs=1M oflag=direct")
    assert "storage quota" in refusal.value.detail
    api.delete_everything()


@pytest.mark.extra
def test_a_guest_cannot_take_the_hosts_reserve_and_goes_on_once_there_is_room(small_server):
    api = small_server.new_project()
    writer, bystander = (witness.start(api.create(checkpoint_interval_s=0), 1) for _ in range(2))
    with small_server.disk_full(900 * MIB):
        writer.start("dd", "if=/dev/zero", "of=f", "bs=1M", "count=1000", "oflag=direct")
        wait_until(lambda: "stands still" in (writer.info()["reason"] or ""), "it is stopped")
        with refused("host_disk_full"):
            writer.run("true")
        assert witness.step(bystander, 2) == (1, 2)
        bystander.pause()
    writer.wait_for(reason=None)
    writer.sh("while pgrep -x dd; do sleep 0.2; done")
    assert writer.stat("f")["size"] == 1000 * MIB
    assert witness.verified_steps(writer) == (1,)
    api.delete_everything()


@pytest.mark.extra
def test_a_server_that_was_killed_on_a_full_disk_starts_and_can_delete(small_server):
    api = small_server.new_project()
    sandbox = api.create()
    sandbox.pause()
    reserve = small_server.data_dir / "reserve"
    wait_until(lambda: reserve.stat().st_size, "the server has its reserve")
    small_server.kill()
    with small_server.disk_full(0):
        small_server.start()
        sandbox.delete(purge=True)
    assert not api.sandboxes()


@pytest.mark.extra
def test_a_disk_keeps_to_the_lower_of_its_own_rate_and_its_projects(server):
    api = server.new_project(disk_mib_per_s=2)
    sandbox = api.create(disk_mib_per_s=500, checkpoint_interval_s=0)

    def seconds_for_8_mib(sandbox):
        began = time.monotonic()
        sandbox.run("dd", "if=/dev/zero", "of=f", "bs=256k", "count=32", "oflag=direct")
        return time.monotonic() - began

    # A slow host only makes these longer. The first second's worth may go at once.
    assert seconds_for_8_mib(sandbox) > 2.5
    sandbox.checkpoint()
    sandbox.update(disk_mib_per_s=1)
    assert seconds_for_8_mib(sandbox) > 6
    api.delete_everything()
