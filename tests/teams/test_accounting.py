"""`warren df` agrees with the disk, and `warren prune` takes only what it says."""

import random
from contextlib import suppress

import pytest
from harness import MIB, wait_until

from .conftest import PLAIN


def stored_bytes(server):
    total = 0
    for layer in server.store.glob("layers/*"):
        with suppress(FileNotFoundError):
            total += layer.stat().st_blocks * 512
    return total


def fill(sandbox, name):
    sandbox.sh(f"head -c 4M /dev/urandom >{name}")
    return sandbox


@pytest.mark.extra
def test_df_adds_up_to_the_store_and_each_delete_frees_what_it_promised(
    new_server, seed, full, record_property
):
    server = new_server().restore().start()
    api, chance = server.new_project(), random.Random(seed)
    live, saved = [api.create(**PLAIN)], []
    built_in = stored_bytes(server)
    moves = ["checkpoint", "fork", "checkpoint", "delete", "checkpoint", "forget"]
    for n, move in enumerate(chance.sample(moves * (8 if full else 2), 48 if full else 12)):
        sandbox = chance.choice(live)
        if move == "checkpoint":
            saved.append(fill(sandbox, n % 3).checkpoint(memory=chance.random() < 0.5)["id"])
        elif move == "fork" and len(live) < 4:
            live += fill(sandbox, n % 3).fork()
        elif move == "delete" and len(live) > 1:
            live.remove(sandbox)
            sandbox.delete()
        elif move == "forget" and saved:
            api.delete(f"/v1/checkpoints/{saved.pop(chance.randrange(len(saved)))}")
    for sandbox in live:
        sandbox.pause()

    def agreed():
        storage, real = api.get("/v1/storage"), stored_bytes(server) - built_in
        print(storage["used_bytes"], real)
        return storage["used_bytes"] == pytest.approx(real, rel=0.05, abs=MIB // 8) and storage

    storage = wait_until(agreed, "df agrees with the store")
    real = stored_bytes(server) - built_in
    record_property("df's total, over the store's", round(storage["used_bytes"] / real, 3))
    promised = 0
    while items := [it for it in storage["items"] if it["kind"] in ("sandbox", "checkpoint")]:
        assert sum(it["bytes"] for it in storage["items"]) == storage["used_bytes"]
        item = chance.choice(items)
        most = stored_bytes(server) - item["frees_bytes"] * 0.95
        if item["kind"] == "sandbox":
            api.operate("DELETE", f"/v1/sandboxes/{item['id']}")
        else:
            api.delete(f"/v1/checkpoints/{item['id']}")
        wait_until(lambda: stored_bytes(server) <= most, f"{item} is freed")  # noqa: B023
        promised += item["frees_bytes"]
        storage = wait_until(agreed, "df agrees with the store")
    assert storage["used_bytes"] == 0
    assert promised > real / 2


def test_prune_takes_only_unnamed_checkpoints_that_no_sandbox_has_in_its_tree(api, cli):
    gone = api.create(**PLAIN)
    inherited = gone.checkpoint()["id"]
    heir = api.create(checkpoint=inherited, **PLAIN)
    named = gone.checkpoint(name="keep", memory=False)["id"]
    left = fill(gone, "big").checkpoint(memory=False)["id"]
    own = heir.checkpoint(memory=False)["id"]
    assert "nothing to prune" in cli("prune", "--yes").stderr
    gone.delete()

    def remaining():
        return {it["id"] for it in api.items("/v1/checkpoints")}

    assert f"{left}  -     deleted" in cli("df").stdout
    assert "nothing to prune" in cli("prune", "--older-than", "1d", "--yes").stderr
    unconfirmed = cli("prune", check=False)
    assert unconfirmed.returncode and left in unconfirmed.stdout and left in remaining()
    cli("prune", "--yes")
    assert remaining() == {inherited, named, own}
