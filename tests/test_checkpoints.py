"""Explicit checkpoints: their tree, new sandboxes from them, and looking into them."""

import pytest
from harness import MEMORY_MIB, refused, wait_until, witness

# Writes numbered files and numbered lines as fast as it can. Each file is renamed into place.
CHURN = """
import itertools, os
os.mkdir("churn")
for number in itertools.count():
    with open("partial", "wb") as file:
        file.write(b"%15d\\n" % number * 16384)
        file.flush()
        os.fsync(file.fileno())
    os.rename("partial", f"churn/{number % 20}")
    print(f"{number:15}\\n" * 512, end="", flush=True)
"""


def parents(sandbox):
    checkpoints = sandbox.checkpoints()
    names = {checkpoint["id"]: checkpoint["name"] for checkpoint in checkpoints}
    return {checkpoint["name"]: names.get(checkpoint["parent_id"]) for checkpoint in checkpoints}


@pytest.fixture
def sandbox(api):
    return api.create(checkpoint_interval_s=0, undo=False)


def test_checkpoints_form_a_tree_that_closes_over_a_deleted_one(api, sandbox):
    sandbox.checkpoint(name="root")
    middle = sandbox.checkpoint(name="middle")
    sandbox.checkpoint(name="leaf")
    sandbox.rollback("root", keep_current=False)
    sandbox.checkpoint(name="branch")
    assert parents(sandbox) == {"root": None, "middle": "root", "leaf": "middle", "branch": "root"}
    assert (middle["automatic"], middle["has_memory"], middle["sandbox_id"]) == (
        False,
        True,
        sandbox.id,
    )
    with refused("name_taken"):
        sandbox.checkpoint(name="leaf")

    api.delete(f"/v1/checkpoints/{middle['id']}")
    assert parents(sandbox) == {"root": None, "leaf": "root", "branch": "root"}
    api.delete(f"/v1/checkpoints/{sandbox.info()['checkpoint_id']}")
    assert sandbox.info()["checkpoint_id"] == middle["parent_id"]


def test_a_checkpoint_outlives_its_sandbox_and_starts_new_ones(api):
    sandbox = witness.start(api.create(env={"KEPT": "yes"}), 1)
    checkpoint = sandbox.checkpoint()
    witness.step(sandbox, 2)
    sandbox.pause()
    sandbox.delete()
    assert [kept["id"] for kept in api.items("/v1/checkpoints")] == [checkpoint["id"]]

    with refused("invalid_request"):
        api.create(checkpoint=checkpoint["id"], memory_mib=2 * MEMORY_MIB)
    copy = api.create(checkpoint=checkpoint["id"])
    assert witness.verified_steps(copy) == (1,)
    assert copy.run("printenv", "KEPT") == "yes"


def test_a_paused_sandbox_is_checkpointed_without_waking(api, sandbox):
    witness.start(sandbox, 1).pause()
    checkpoint = sandbox.checkpoint()
    assert sandbox.info()["state"] == "paused"
    assert witness.verified_steps(api.create(checkpoint=checkpoint["id"])) == (1,)


@pytest.mark.extra
def test_a_disk_only_checkpoint_boots_with_the_files_and_spoils_no_later_one(api, sandbox):
    witness.start(sandbox, 1).checkpoint()
    witness.step(sandbox, 2)
    disk_only = sandbox.checkpoint(memory=False)
    witness.step(sandbox, 3)
    later = sandbox.checkpoint()

    assert not disk_only["has_memory"]
    booted = api.create(checkpoint=disk_only["id"])
    assert witness.file_is_at(booted, (1, 2))
    assert not witness.is_running(booted)
    assert witness.verified_steps(api.create(checkpoint=later["id"])) == (1, 2, 3)


@pytest.mark.extra
def test_checkpoints_taken_during_heavy_output_and_writes_restore_five_generations_deep(
    api, sandbox
):
    churn = sandbox.start("python3", "-c", CHURN)
    churn.wait_for_output(b" 20\n")

    def newest(sandbox):
        return max(map(int, sandbox.sh("head -qn1 churn/*").split()))

    for _ in range(5):
        reached = newest(sandbox)
        parent, sandbox = sandbox, api.create(checkpoint=sandbox.checkpoint()["id"])
        parent.delete(purge=True)
        assert newest(sandbox) >= reached
    reached = newest(sandbox)
    wait_until(lambda: newest(sandbox) > reached, "the writer goes on")

    churn = sandbox.command(churn.id)
    churn.signal("KILL")
    lines = churn.output().stdout.split(b"\n")[1:-1]
    numbers = list(dict.fromkeys(map(int, lines)))
    assert numbers == list(range(numbers[0], numbers[-1] + 1))
    sandbox.sh("sync; echo 1 >/proc/sys/vm/drop_caches", user="root")
    for name in sandbox.names_in("churn"):
        content = sandbox.read(f"churn/{name}")
        assert content == content[:16] * 16384
        assert int(content[:16]) % 20 == int(name)


def test_an_old_file_comes_back_without_a_rollback(server, sandbox):
    sandbox.write("work/report", b"first draft")
    # Were the old workload to run, it would spoil the file.
    sandbox.start(
        "sh",
        "-c",
        "while [ $(hostname) = $0 ]; do sleep 0.1; done; echo >work/report",
        sandbox.run("hostname"),
    )
    sandbox.checkpoint(name="draft")
    sandbox.remove("work", recursive=True)

    assert sandbox.read("work/report", checkpoint="draft") == b"first draft"
    assert sandbox.names_in("work", checkpoint="draft") == ["report"]
    with refused("file_not_found"):
        sandbox.read("work/report")
    with refused("checkpoint_not_found"):
        sandbox.read("work/report", checkpoint="never")
    assert sandbox.info()["generation"] == 1
    wait_until(lambda: all(vm.sandbox for vm in server.vms()), "the throwaway VMs are gone")


def test_diff_names_the_paths_added_changed_and_removed(api, sandbox):
    def diff(**query):
        found = api.get(f"{sandbox.path}/diff", path="/home/user/work", **query)
        assert not found.pop("truncated")
        return {
            kind: [path.removeprefix("/home/user/work/") for path in found[kind]] for kind in found
        }

    sandbox.sh("mkdir work; cd work; for name in same edited chmodded gone; do echo 1 >$name; done")
    sandbox.checkpoint(name="before")
    sandbox.sh("cd work; echo 2 >edited; chmod +x chmodded; rm gone; mkdir new; touch 'new/a b'")
    sandbox.checkpoint(name="after")
    sandbox.sh("rm work/same")

    between = {"added": ["new", "new/a b"], "changed": ["chmodded", "edited"], "removed": ["gone"]}
    assert diff(**{"from": "before", "to": "after"}) == between
    assert diff(**{"from": "after"}) == {"added": [], "changed": [], "removed": ["same"]}
