"""The commands that change or list what a server holds."""

import secrets

import pytest
from harness import MEMORY_MIB, VMM

from .program import assert_nothing_is_left, local_warren


@pytest.mark.extra
def test_a_mistake_is_seen_undone_and_forked(warren, api, tmp_path):
    id = warren.out("create", "--name", "box", "--memory-mib", MEMORY_MIB, "-e", "WORD=hi")
    warren("exec", "box", "sh", "-c", "echo $WORD >notes; echo 1 >count")
    checkpoint = warren.out("checkpoint", "box", "--name", "before")
    warren("exec", "box", "sh", "-c", "rm notes; echo 22 >count; touch 'new\x1b[2J'")
    assert warren.out("diff", "box", "before", "--path", "/home/user").splitlines() == [
        "M /home/user/count",
        r"A /home/user/new\u{1b}[2J",
        "D /home/user/notes",
    ]
    warren("cp", "--checkpoint", "before", "box:notes", ".")
    assert (tmp_path / "notes").read_text() == "hi\n"

    assert "to undo" in warren("rollback", "box", "before")[1]
    assert warren.json("pause", "box")["state"] == "paused"
    assert warren.out("ls", "--state", "paused", "--quiet") == id
    assert warren.json("resume", "box")["generation"] == 2
    copies = warren.out("fork", "box", "--count", 2, "--name", "try").split()
    assert warren.json("inspect", "try-2")["id"] == copies[1]
    assert warren.out("exec", "try-2", "cat", "notes") == "hi"

    assert checkpoint in warren.out("checkpoints", "box")
    assert "nowhere" in warren("rm", "nowhere", "box", *copies, status=1)[1]
    assert [kept["id"] for kept in warren.json("checkpoints")["items"]] == [checkpoint]
    warren("checkpoints", "--rm", checkpoint)
    assert_nothing_is_left(api)


def test_labels_filter_and_cannot_drive_the_terminal(warren, sandbox):
    label = "a&b\x1b]0;owned\x07\x9b"
    sandbox.update(metadata={"team": label})
    for command in [("ls", "--metadata", f"team={label}"), ("inspect", sandbox.id)]:
        for shown in warren.out(*command), warren.out("--json", *command):
            assert sandbox.id in shown
            assert shown.replace("\n", "").isprintable()
    assert warren.out("ls", "-q", "--metadata", "team=a") == ""


def test_projects_keys_and_lists(server, api, tmp_path, cleanup):
    warren = local_warren(server, tmp_path, cleanup)
    name = f"cli-{secrets.token_hex(4)}"
    warren("project", "create", name, "--sandboxes", 3, "--memory-mib", 100)
    project = warren.json("project", "set", name, "--sandboxes", "none", "--storage-mib", 7)
    assert project["quotas"] == {"sandboxes": None, "memory_mib": 100, "storage_mib": 7}

    key = warren.json("key", "create", "--project", name, "--expires-in", 600)
    theirs = {"WARREN_API_KEY": key["key"]}
    unused = {"sandboxes": 0, "memory_mib": 0, "storage_mib": 0}
    assert warren.json("project", "ls", env=theirs)["items"] == [project | {"used": unused}]
    assert warren.json("usage", "--from", "2020-01-01", env=theirs)["sandboxes"] == 0
    assert "admin" in warren("node", "ls", env=theirs, status=1)[1]
    assert key["id"] in warren.out("key", "ls")
    warren("key", "rm", key["id"])
    assert "key" in warren("ls", env=theirs, status=1)[1]
    warren("project", "rm", name)
    assert name not in warren.out("project", "ls")
    assert VMM in warren.out("node", "ls")
    assert "base" in warren.out("template", "ls")


def test_a_forks_labels_are_added_to_its_parents(warren, sandbox):
    sandbox.update(metadata={"team": "a", "attempt": "0"})
    copy = warren.out("fork", sandbox.id, "--metadata", "attempt=1")
    assert warren.json("inspect", copy)["metadata"] == {"team": "a", "attempt": "1"}
