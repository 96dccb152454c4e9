"""Collection, the storage quota, and backups."""

import os
import shutil
import stat

import pytest
from harness import MIB, SEED, Sandbox, host, refused, wait_until, witness


def write_random(sandbox, name, mib):
    sandbox.sh(f"head -c {mib}M /dev/urandom >{name}")


@pytest.mark.extra
def test_deleting_a_parent_sandbox_or_checkpoint_harms_no_descendant(server, api):
    parent = witness.start(api.create(), 1)
    oldest = parent.checkpoint()
    witness.step(parent, 2)
    [running, paused] = parent.fork(count=2)
    witness.step(paused, 3)
    paused.pause()
    witness.step(running, 4)
    descendant = running.checkpoint()

    parent.delete(purge=True)
    api.delete(f"/v1/checkpoints/{oldest['id']}")
    manifest = server.store / "checkpoints" / oldest["id"]
    wait_until(lambda: not manifest.exists(), "the oldest checkpoint is collected")
    # What remains must be whole without the help of any cache.
    server.stop()
    server.clear_cache()
    server.start()

    assert witness.verified_steps(running) == (1, 2, 4)
    assert witness.verified_steps(paused) == (1, 2, 3)
    assert witness.verified_steps(api.create(checkpoint=descendant["id"])) == (1, 2, 4)


@pytest.mark.extra
def test_collection_gives_back_all_the_space(new_server):
    # A shared server's store may still be freeing what earlier tests deleted.
    server = new_server().restore().start()
    api = server.new_project()
    # The template's own images are no part of what is measured.
    api.create().delete()
    server.assert_no_leaks()
    before = host.used_bytes(server.store)

    sandbox = api.create()
    write_random(sandbox, "data", 24)
    checkpoint = sandbox.checkpoint()
    [fork] = sandbox.fork()
    fork.pause()
    sandbox.rollback(checkpoint["id"])
    assert host.used_bytes(server.store) > before + 24 * MIB

    sandbox.delete()
    fork.delete()
    api.delete(f"/v1/checkpoints/{checkpoint['id']}")
    server.assert_no_leaks()
    wait_until(lambda: host.used_bytes(server.store) < before + 4 * MIB, "the space is free")


@pytest.mark.extra
def test_the_storage_quota_refuses_new_checkpoints_and_sandboxes_but_never_a_pause(server, api):
    sandbox = api.create(undo=False)
    write_random(sandbox, "data", 4)
    sandbox.checkpoint()
    server.admin.patch(f"/v1/projects/{api.project}", quotas={"storage_mib": 3})

    for request in (sandbox.checkpoint, sandbox.fork, api.create):
        with refused("quota_exceeded"):
            request()
    sandbox.write("last", b"not lost")
    sandbox.pause()
    assert sandbox.read("last") == b"not lost"

    sandbox.delete(purge=True)
    assert api.create().info()["state"] == "running"


@pytest.mark.extra
def test_a_backup_of_a_running_server_resumes_in_an_empty_data_directory(server, api, new_server):
    paused = witness.start(api.create(name="paused", undo=False), 1)
    checkpoint = paused.checkpoint()
    witness.step(paused, 2)
    [running] = paused.fork()
    paused.pause()
    witness.step(running, 3)

    elsewhere = new_server()
    backup = elsewhere.home / "backup"
    server.cli("backup", backup)
    assert stat.S_IMODE(backup.stat().st_mode) == 0o700
    restored = elsewhere.restore(backup).start().client(api.key)

    assert elsewhere.admin.key == server.admin.key
    assert Sandbox(restored, "paused").resume()["id"] == paused.id
    assert witness.verified_steps(Sandbox(restored, paused.id)) == (1, 2)
    assert witness.verified_steps(Sandbox(restored, running.id)) == (1, 2)
    assert witness.verified_steps(restored.create(checkpoint=checkpoint["id"])) == (1,)
    # The copy has touched nothing of the original's, though they know the same VMs.
    assert witness.verified_steps(running) == (1, 2, 3)


def test_a_restore_refuses_a_directory_that_holds_anything(new_server):
    server = new_server()
    server.data_dir.mkdir()
    (server.data_dir / "precious").write_text("mine")
    refusal = server.cli("restore", SEED, check=False)
    assert refusal.returncode != 0
    assert "not empty" in refusal.stderr
    assert (server.data_dir / "precious").read_text() == "mine"


@pytest.mark.extra
def test_without_reflinks_the_store_is_an_image_that_grows_and_is_mounted_again(new_server):
    server = new_server()
    host.mount_new_ext4(server.data_dir, 16384 * MIB)
    (server.data_dir / "lost+found").rmdir()
    sandbox = witness.start(server.restore().start().new_project().create(), 1)
    assert server.store.is_mount()

    image = server.data_dir / "store.img"
    size, free = image.stat().st_size, shutil.disk_usage(server.store).free
    with (server.store / "ballast").open("wb") as ballast:
        os.posix_fallocate(ballast.fileno(), 0, free - 1536 * MIB)
    sandbox.checkpoint()
    wait_until(lambda: shutil.disk_usage(server.store).free > 2048 * MIB, "the store has grown")
    assert image.stat().st_blocks * 512 >= image.stat().st_size > size

    server.stop()
    host.release(server.store)
    assert not server.store.is_mount()
    server.start()
    assert witness.verified_steps(sandbox) == (1,)
