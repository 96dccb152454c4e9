"""Damaged checkpoint data is detected, and never run."""

from dataclasses import dataclass
from pathlib import Path

import pytest
from harness import Sandbox, refused, wait_until, witness

pytestmark = pytest.mark.one_machine("it damages the server's own files")

FILES = {"manifest": "checkpoints/{}", "memory": "layers/{}.memory", "disk": "layers/{}.disk"}


def flip_a_bit(file):
    with file.open("r+b") as data:
        # Every launch reads a memory layer's index, which is near its end, but not all its pages.
        size = file.stat().st_size
        offset = data.seek(size - 100 if file.suffix == ".memory" else size // 2)
        [byte] = data.read(1)
        data.seek(offset)
        data.write(bytes([byte ^ 1]))


@dataclass
class Victim:
    """Paused at the steps (1, 2) on a damaged checkpoint, with a sound one called `sound`."""

    sandbox: Sandbox
    checkpoint: str
    file: Path


@pytest.fixture(scope="module")
def victims(server):
    """Made together, since the server has to stop and lose its caches."""
    api, made = server.new_project(), {}
    original = witness.start(api.create(checkpoint_interval_s=0), 1)
    original.checkpoint(name="sound")
    for part, sandbox in zip(FILES, original.fork(count=len(FILES)), strict=True):
        witness.step(sandbox, 2)
        checkpoint = sandbox.pause()["checkpoint_id"]
        made[part] = Victim(sandbox, checkpoint, server.store / FILES[part].format(checkpoint))

    server.stop()
    try:
        server.clear_cache()
        for victim in made.values():
            flip_a_bit(victim.file)
    finally:
        server.start()
    yield made
    api.delete_everything()
    server.assert_no_leaks()


@pytest.mark.extra
def test_a_backup_copies_everything_but_names_the_damage_and_fails(server, victims, tmp_path):
    done = server.cli("backup", tmp_path / "backup", check=False)
    assert done.returncode == 1
    for victim in victims.values():
        assert victim.file.name in done.stderr
        assert (tmp_path / "backup/store" / victim.file.relative_to(server.store)).exists()


@pytest.mark.parametrize("part", FILES)
@pytest.mark.extra
def test_a_damaged_checkpoint_says_so_changes_nothing_and_can_be_deleted(server, victims, part):
    victim = victims[part]
    sandbox, api = victim.sandbox, victim.sandbox.api
    for launch in (
        sandbox.resume,
        sandbox.fork,
        lambda: sandbox.exec("true"),
        lambda: api.create(checkpoint=victim.checkpoint),
    ):
        with refused("checkpoint_damaged") as refusal:
            launch()
        assert victim.checkpoint in refusal.value.detail
    assert sandbox.info()["state"] == "paused"

    sandbox.rollback("sound")
    steps = witness.step(sandbox, 3)
    with refused("checkpoint_damaged"):
        sandbox.rollback(victim.checkpoint)
    assert sandbox.info()["generation"] == 2
    assert witness.verified_steps(sandbox) == steps == (1, 3)

    if part == "disk":
        # As when the file is put back from a backup.
        flip_a_bit(victim.file)
        sandbox.rollback(victim.checkpoint)
        assert witness.verified_steps(sandbox) == (1, 2)

    sandbox.delete(purge=True)
    wait_until(lambda: not list(server.store.glob(f"*/{victim.checkpoint}*")), "its files are gone")


@pytest.mark.extra
def test_a_template_whose_boot_no_longer_launches_is_booted_again(new_server):
    server = new_server().restore().start()
    api = server.new_project()
    api.create().delete()
    server.stop()
    server.clear_cache()
    damaged = server.column("SELECT checkpoint_id FROM boots ORDER BY created_at")[-1]
    flip_a_bit(server.store / FILES["memory"].format(damaged))
    server.start()

    assert api.create().run("echo", "booted").strip() == "booted"
    wait_until(lambda: not list(server.store.glob(f"*/{damaged}*")), "the damaged boot is gone")


@pytest.mark.extra
def test_damage_that_the_collector_finds_is_logged_counted_and_shown(new_server):
    server = new_server().restore().start()
    api = server.new_project()
    running = witness.start(api.create(checkpoint_interval_s=0), 1)
    damaged = running.checkpoint()["id"]
    [paused] = running.fork()
    paused.pause()
    flip_a_bit(server.store / FILES["memory"].format(damaged))
    api.delete(f"/v1/checkpoints/{damaged}")

    for sandbox in running, paused:
        wait_until(
            lambda it=sandbox: "damaged" in (it.info()["reason"] or ""), "its reason says so"
        )
    assert "warren_store_damaged_layers 1" in server.admin.request("GET", "/metrics").text
    assert [
        line for line in server.log_tail(1000).splitlines() if "ERROR" in line and damaged in line
    ]
