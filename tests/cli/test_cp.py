"""`warren cp`."""

import os
import signal

from harness import wait_until

from .program import AWKWARD_NAMES, finish, mode


def test_awkward_names_go_in_and_come_out(warren, sandbox, tmp_path):
    (tmp_path / "back").mkdir()
    for name in AWKWARD_NAMES:
        (tmp_path / name).write_text(name)
        warren("cp", f"./{name}", f"{sandbox.id}:/tmp")
        assert sandbox.read(f"/tmp/{name}") == name.encode()
        warren("cp", f"{sandbox.id}:/tmp/{name}", "back")
        assert (tmp_path / "back" / name).read_text() == name
    assert warren.out("cp", f"{sandbox.id}:/tmp/-rf", "/dev/stdout") == "-rf"


def test_a_guests_links_reach_nothing_outside_the_named_folder(warren, sandbox, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "precious").write_text("safe")
    sandbox.sh(
        f"mkdir loot; cd loot; ln -s {outside} door; ln -s ../outside/precious note\n"
        "ln -s /etc/hostname ../pointer; cp /bin/true setuid; chmod 6755 setuid; mkfifo fifo"
    )
    assert "door" in warren("cp", f"{sandbox.id}:loot", ".")[1]
    assert os.listdir(tmp_path / "loot") == ["setuid"]
    assert mode(tmp_path / "loot/setuid") == 0o755

    # Now the links are ours, and the guest has files where they stand.
    (tmp_path / "loot/door").symlink_to(outside)
    (tmp_path / "pointer").symlink_to(outside / "precious")
    sandbox.sh("cd loot; rm door; mkdir door; echo evil >door/precious")
    assert "in the way" in warren("cp", f"{sandbox.id}:loot", ".", status=1)[1]
    warren("cp", f"{sandbox.id}:pointer", ".")
    assert (tmp_path / "pointer").read_bytes() == sandbox.read("/etc/hostname")
    assert os.listdir(outside) == ["precious"]
    assert (outside / "precious").read_text() == "safe"


def test_an_interrupted_copy_leaves_the_old_file_and_no_draft(warren, sandbox, tmp_path):
    sandbox.run("truncate", "--size", "100G", "huge")
    (tmp_path / "huge").write_text("old")
    process = warren.start("cp", f"{sandbox.id}:huge", ".")
    wait_until(lambda: len(os.listdir(tmp_path)) == 2, "the copy has begun")
    process.send_signal(signal.SIGINT)
    finish(process, 128 + signal.SIGINT)
    assert os.listdir(tmp_path) == ["huge"]
    assert (tmp_path / "huge").read_text() == "old"


def test_several_sources_go_in_out_and_between_sandboxes(warren, api, sandbox, tmp_path):
    one, other = sandbox.id, api.create()
    (tmp_path / "folder").mkdir()
    for name in ("a", "folder/b"):
        (tmp_path / name).write_text(name)
    (tmp_path / "a").chmod(0o755)
    assert "not a folder" in warren("cp", "a", "folder", f"{one}:new", status=1)[1]
    assert "missing" in warren("cp", "missing", "a", "folder", f"{one}:new/", status=1)[1]
    for place in (".", "new/folder"):
        assert "inside it" in warren("cp", f"{one}:new", f"{one}:{place}", status=1)[1]

    sources = [f"{one}:new/{name}" for name in ("missing", "a", "folder")]
    assert "missing" in warren("cp", *sources, f"{other.id}:", status=1)[1]
    assert (other.read("a"), other.read("folder/b")) == (b"a", b"folder/b")
    assert other.stat("a")["mode"] == 0o755

    warren("cp", f"{other.id}:a", f"{one}:new/folder", "back/")
    assert sorted(os.listdir(tmp_path / "back")) == ["a", "folder"]
