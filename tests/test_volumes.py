"""Volumes, from guests and through the API."""

import io
import os
import tarfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from harness import MIB, Refused, host, refused, wait_until

FILES = "/v1/volumes/data/files"
# Syncs a numbered line every few moments, through one open file, until it is told to stop.
APPENDER = """
import itertools, os, sys, time
with open(sys.argv[1], "a") as log:
    for n in itertools.count():
        print(n, file=log, flush=True)
        os.fsync(log.fileno())
        if os.path.exists("/tmp/stop"):
            break
        time.sleep(0.1)
print(n)
"""
# For each line of input, writes a letter at an offset in its one open file, and reads it all.
HOLDER = """
import fcntl, mmap, os
held = os.open("/data/held", os.O_RDWR)
fcntl.flock(held, fcntl.LOCK_EX)
mapped = mmap.mmap(held, 0)
while True:
    letter, offset = open("/tmp/in").read().split()
    try:
        os.pwrite(held, letter.encode(), int(offset))
        os.pread(held, 99, 0)
        said = mapped[:].decode()
    except OSError as error:
        said = error.strerror
    open("/tmp/out", "w").write(said)
"""


@contextmanager
def refused_for(code, cause):
    with refused(code) as caught:
        yield
    assert cause in caught.value.detail


def mount(path="/data", **options):
    return [{"name": "data", "path": path, **options}]


@pytest.fixture
def volume(api):
    return api.post("/v1/volumes", name="data", size_mib=64)


def put(api, path, content, **query):
    return api.request("PUT", FILES, params={"path": path, **query}, content=content).json()


def get(api, path, **arguments):
    return api.request("GET", FILES, params={"path": path}, **arguments).content


def test_files_are_read_and_written_with_no_sandbox(api, volume):
    written = put(api, "a/b.txt", b"hello", mode="4400")
    assert (written["path"], written["mode"], written["uid"]) == ("/a/b.txt", 0o600, 1000)
    assert get(api, "/a/b.txt", headers={"Range": "bytes=1-2"}) == b"el"
    api.post(f"{FILES}/mkdir", path="c/d")
    api.post(f"{FILES}/move", **{"from": "a/b.txt", "to": "c/b.txt"})
    archive = api.request("GET", f"{FILES}/archive", params={"path": "c"}).content
    api.request("PUT", f"{FILES}/archive", params={"path": "copy"}, content=archive)
    api.delete(FILES, path="c", recursive=True)
    assert [it["name"] for it in api.items(f"{FILES}/list", path="/")] == ["a", "copy"]
    assert api.get(f"{FILES}/stat", path="copy/b.txt")["size"] == 5

    with refused_for("guest_disk_full", "the volume is full"):
        put(api, "copy/b.txt", bytes(65 * MIB))
    assert get(api, "copy/b.txt") == b"hello"
    with refused("name_taken"):
        api.post("/v1/volumes", name="data")
    api.delete("/v1/volumes/data")
    with refused("not_found"):
        get(api, "copy/b.txt")
    events = api.items("/v1/events", type="volume.*")
    assert sorted(it["type"] for it in events) == ["volume.created", "volume.deleted"]


@pytest.mark.smoke
@pytest.mark.extra
def test_git_and_sqlite_work_and_another_sandbox_sees_their_files(api, volume):
    writer, reader = api.create(volumes=mount()), api.create(volumes=mount("/in", read_only=True))
    writer.sh(
        """set -e; cd /data; git init -q app; cd app; seq 50000 > numbers; ln -s numbers link
        git add .; git -c user.name=a -c user.email=a@example.com commit -qm first; git gc -q
        python3 -c 'if True:
            import sqlite3
            for mode in "delete", "wal":
                with (db := sqlite3.connect("../db")):
                    db.execute(f"PRAGMA journal_mode={mode}")
                    db.execute("CREATE TABLE IF NOT EXISTS t (n)")
                    db.executemany("INSERT INTO t VALUES (?)", [[n] for n in range(500)])
                db.close()'"""
    )
    assert writer.steps()[0]["outside"][0]["volume"] == "data"
    check = "import sqlite3; print(*sqlite3.connect('db').execute('SELECT count(*) FROM t'))"
    copied = reader.sh(f'git clone -q /in/app; tail -1 app/link; cp /in/db .; python3 -c "{check}"')
    assert copied == "50000\n(1000,)"
    assert reader.steps()[0]["outside"] == []

    remounted = "mount -o remount,rw /in; touch /in/new"
    assert "Read-only" in reader.exec("sh", "-c", remounted, user="root")["stderr"]
    with refused_for("in_use", "mounted"):
        api.delete("/v1/volumes/data")


@pytest.mark.one_machine("it kills the one server")
def test_every_synced_byte_outlasts_a_pause_and_restarts(server, api, volume):
    sandboxes = {name: api.create(volumes=mount()) for name in ("one", "two")}
    commands = {
        name: it.start("python3", "-c", APPENDER, f"/data/{name}") for name, it in sandboxes.items()
    }

    def both_go_on():
        def length(name):
            with suppress(Refused):
                return len(get(api, name))
            return 0

        for name, before in {name: length(name) for name in sandboxes}.items():
            wait_until(lambda: length(name) > before + 10, f"{name} writes")  # noqa: B023

    both_go_on()
    sandboxes["one"].pause()
    sandboxes["one"].resume()
    both_go_on()
    server.kill()
    server.start()
    both_go_on()
    server.stop()
    server.start()
    for name, sandbox in sandboxes.items():
        sandbox.write("/tmp/stop", b"")
        last = int(commands[name].output().stdout)
        assert get(api, name).split() == [b"%d" % n for n in range(last + 1)]


def test_an_open_file_outlasts_a_fork_and_a_rollback_and_old_pages_never_return(api, volume):
    def ask(sandbox, request):
        return sandbox.sh(f"echo {request} > /tmp/in; cat /tmp/out")

    put(api, "held", b"....")
    sandbox = api.create(volumes=mount(), undo=False)
    sandbox.sh("mkfifo /tmp/in /tmp/out")
    sandbox.start("python3", "-c", HOLDER)
    assert ask(sandbox, "a 0") == "a..."
    saved = sandbox.checkpoint()["id"]
    assert get(api, "held") == b"a...", "a checkpoint flushes"

    [copy] = sandbox.fork()
    assert ask(copy, "b 0") == "b..."
    copy.pause()
    assert get(api, "held") == b"b..."
    sandbox.rollback(saved)
    assert ask(sandbox, "c 1") == "bc.."
    sandbox.pause()
    assert get(api, "held") == b"bc.."

    [read_only] = sandbox.fork(volumes=mount(read_only=True))
    ask(read_only, "d 2")
    read_only.sh("sync")
    assert get(api, "held") == b"bc.."
    read_only.delete()
    without = api.create(checkpoint=saved)
    assert (ask(without, "e 3"), without.names_in("/data")) == ("Stale file handle", [])
    assert sandbox.names_in("/data", checkpoint=saved) == []


@pytest.mark.parametrize("undo", [False, True])
def test_a_rollback_neither_loses_an_unsynced_write_nor_repeats_it_later(api, volume, undo):
    put(api, "held", b"....")
    sandbox = api.create(volumes=mount(), undo=undo)
    saved = sandbox.checkpoint()["id"]
    late_writer = """if True:
        import os, time
        time.sleep(2)
        os.pwrite(os.open("/data/held", os.O_WRONLY), b"old", 0)
        os.mkdir("/data/written")
        time.sleep(1000)"""
    sandbox.start("python3", "-c", late_writer)
    wait_until(lambda: len(api.items(f"{FILES}/list", path="/")) == 2, "it has written")

    sandbox.rollback(saved)
    assert sandbox.sh("cat /data/held; printf new 1<> /data/held") == "old."
    # This waits until the VM that the rollback left has been saved.
    sandbox.pause()
    assert get(api, "held") == b"new."


def test_an_upload_through_a_sandbox_to_a_full_volume_fails_and_keeps_the_old_file(api):
    api.post("/v1/volumes", name="data", size_mib=1)
    put(api, "file", b"kept")
    sandbox = api.create(volumes=mount())
    with refused("guest_disk_full"):
        sandbox.write("/data/file", bytes(2 * MIB))
    assert get(api, "file") == b"kept"


def test_a_guest_cannot_pass_the_size_or_reach_outside(server, api, volume, tmp_path):
    (tmp_path / "secret").write_text("the host's")
    sandbox = api.create(volumes=mount())
    for script in ["head -c 70M /dev/zero > big", "truncate -s 1G holes"]:
        assert "No space left" in sandbox.exec("sh", "-c", f"cd /data; {script}")["stderr"]
    sandbox.sh("cd /data; rm -f big holes; head -c 60M /dev/zero > fits")
    assert sandbox.sh("df -m --output=size /data | tail -1").strip() == "64"

    sandbox.sh(f"cd /data; ln -s {tmp_path} absolute; ln -s ../../../../../../..{tmp_path} up")
    for path in ["absolute/secret", "up/secret", f"../../../../../..{tmp_path}/secret", "../usage"]:
        with refused("file_not_found"):
            get(api, path)
    put(api, f"../../../../../..{tmp_path}/secret", b"inside")
    assert get(api, "up/secret") == b"inside"
    assert (tmp_path / "secret").read_text() == "the host's"


@pytest.mark.one_machine("it looks at the one server's processes")
def test_a_volumes_server_has_no_privileges_and_is_replaced_if_it_dies(server, api, volume):
    sandbox = api.create(volumes=mount())
    sandbox.write("/data/kept", b"kept")
    [worker] = host.workers_of(server.pid, "volume-worker")
    status = host.proc_fields(Path(f"/proc/{worker}/status"))
    assert "0" not in status["Uid"].split() and int(status["CapPrm"], 16) == 0
    assert status["Seccomp"] == "2"
    assert os.listdir(f"/proc/{worker}/root") == ["0"]
    host.kill(worker)
    assert sandbox.sh("echo , too >> /data/kept; cat /data/kept") == "kept, too"


def test_a_volume_counts_against_the_quota_and_belongs_to_its_maker(server, api, volume):
    [item] = api.get("/v1/storage")["items"]
    assert (item["kind"], item["name"], item["bytes"]) == ("volume", "data", 64 * MIB)
    server.admin.patch(f"/v1/projects/{api.project}", quotas={"storage_mib": 100})
    with refused_for("quota_exceeded", "volume"):
        api.post("/v1/volumes", name="more", size_mib=37)

    member = server.client(api.post("/v1/keys", role="member")["key"])
    member.post("/v1/volumes", name="own", size_mib=36)
    for attempt in [lambda: get(member, "a"), lambda: member.create(volumes=mount())]:
        with refused("forbidden"):
            attempt()
    with refused("not_found"):
        server.new_project().create(volumes=[{"name": volume["id"], "path": "/data"}])


@pytest.mark.parametrize(
    ("volumes", "cause"),
    [
        (mount("data"), "absolute"),
        (mount("/a/../etc"), "absolute"),
        (mount("/"), "system"),
        (mount("/dev/shm"), "system"),
        (mount() + mount("/data/inner"), "inside"),
        (mount() + mount("/other"), "twice"),
    ],
)
def test_a_bad_mount_is_refused_with_its_cause(api, volume, volumes, cause):
    with refused_for("invalid_request", cause):
        api.create(volumes=volumes)


@pytest.mark.extra
def test_a_backup_has_the_volumes(new_server, tmp_path):
    first = new_server().restore().start()
    first.admin.post("/v1/volumes", name="data")
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, fields in [
            ("deep/file", {"size": 5, "mode": 0o750, "mtime": 1_700_000_000}),
            ("hard", {"type": tarfile.LNKTYPE, "linkname": "deep/file"}),
            ("link", {"type": tarfile.SYMTYPE, "linkname": "/etc/passwd"}),
        ]:
            member = tarfile.TarInfo(name)
            for field, value in fields.items():
                setattr(member, field, value)
            tar.addfile(member, io.BytesIO(b"hello"))
    first.admin.request("PUT", f"{FILES}/archive", params={"path": "/"}, content=archive.getvalue())
    first.cli("backup", tmp_path / "backup")

    second = new_server().restore(tmp_path / "backup").start()
    assert first.admin.get(f"{FILES}/stat", path="hard") == second.admin.get(
        f"{FILES}/stat", path="hard"
    )
    assert get(second.admin, "deep/file") == b"hello"
    assert second.admin.get(f"{FILES}/stat", path="link")["link_target"] == "/etc/passwd"
