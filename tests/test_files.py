"""Files, directories and archives."""

import hashlib
import io
import random
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection

import httpx
import pytest
from harness import MIB, Refused, refused, wait_until

ODD_NAMES = [
    "two words",
    'it\'s "quoted"',
    "line\nbreak",
    "café ☕",
    "-rf",
    "100% a+b&c=#?",
    "$(id)",
]


def read_range(sandbox, path, wanted):
    files = f"{sandbox.path}/files"
    return sandbox.api.request("GET", files, params={"path": path}, headers={"Range": wanted})


def unpack(sandbox, path, archive):
    route = f"{sandbox.path}/files/archive"
    sandbox.api.request("PUT", route, params={"path": path}, content=archive)


def archive_of(files, compression=""):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o750
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def test_a_file_is_written_described_moved_and_removed(sandbox):
    written = sandbox.write("new/folder/run", b"#!/bin/sh\necho ran\n", mode="750")
    assert written == sandbox.stat("/home/user/new/folder/run")
    assert [written[field] for field in ("type", "size", "mode", "uid")] == [
        "file",
        19,
        0o750,
        1000,
    ]
    assert sandbox.run("new/folder/run") == "ran"

    sandbox.api.post(f"{sandbox.path}/files/mkdir", path="new/a/b")
    sandbox.api.post(f"{sandbox.path}/files/move", **{"from": "new/folder/run", "to": "new/a/b/c"})
    assert (sandbox.names_in("new/folder"), sandbox.names_in("new/a/b")) == ([], ["c"])

    with refused("file_conflict"):
        sandbox.read("new")
    with refused("file_conflict"):
        sandbox.remove("new")
    sandbox.remove("new", recursive=True)
    with refused("file_not_found"):
        sandbox.read("new/a/b/c")


def test_the_user_of_a_file_call_owns_what_it_makes_and_gives_paths_their_start(sandbox):
    written = sandbox.write("folder/private", b"secret", user="root", mode="600")
    assert (written["path"], written["uid"]) == ("/root/folder/private", 0)
    assert sandbox.stat("/root/folder")["uid"] == 0
    assert sandbox.exec("cat", written["path"])["exit_code"] != 0
    assert sandbox.read("~/folder/private", user="root") == b"secret"


def test_names_with_spaces_quotes_newlines_or_accents_work(sandbox):
    for name in ODD_NAMES:
        sandbox.write(f"odd/{name}", name.encode())
    assert sandbox.names_in("odd", limit=2) == sorted(ODD_NAMES)
    for name in ODD_NAMES:
        assert sandbox.read(f"odd/{name}") == name.encode()
        assert sandbox.run("cat", f"odd/{name}") == name


def test_a_range_gives_just_those_bytes(sandbox):
    data = random.Random(0).randbytes(MIB)
    sandbox.write("data", data)
    for wanted, first, last in [
        ("bytes=10-19", 10, 19),
        ("bytes=1000-", 1000, MIB - 1),
        ("bytes=-5", MIB - 5, MIB - 1),
        (f"bytes={MIB - 1}-{2 * MIB}", MIB - 1, MIB - 1),
    ]:
        part = read_range(sandbox, "data", wanted)
        assert (part.status_code, part.headers["Content-Range"]) == (
            206,
            f"bytes {first}-{last}/{MIB}",
        )
        assert part.content == data[first : last + 1]
    with refused("range_not_satisfiable"):
        read_range(sandbox, "data", f"bytes={MIB}-")


@pytest.mark.parametrize("compression", ["", "gz"])
def test_a_tree_goes_in_and_out_as_an_archive(sandbox, compression):
    files = {f"odd/{name}": name.encode() for name in ODD_NAMES} | {"long/" * 40 + "é": b"deep"}
    unpack(sandbox, "tree", archive_of(files, compression))
    sandbox.sh("ln -s /etc/passwd tree/link")
    assert sandbox.sh("find tree ! -user user") == ""

    packed = sandbox.api.request("GET", f"{sandbox.path}/files/archive", params={"path": "tree"})
    with tarfile.open(fileobj=io.BytesIO(packed.content)) as archive:
        members = {member.name.removeprefix("./"): member for member in archive}
        regular = {name: member for name, member in members.items() if member.isfile()}
        assert {name: archive.extractfile(file).read() for name, file in regular.items()} == files
    assert {file.mode & 0o7777 for file in regular.values()} == {0o750}
    assert (members["link"].issym(), members["link"].linkname) == (True, "/etc/passwd")


def test_an_archives_long_name_keeps_its_newline(sandbox):
    name = "long" * 40 + "\nbreak"
    unpack(sandbox, "tree", archive_of({name: b""}))
    assert sandbox.names_in("tree") == [name]


def test_a_body_that_is_no_archive_is_refused(sandbox):
    with refused("invalid_request"):
        unpack(sandbox, "tree", b"not an archive" * 100)


def test_of_writes_that_expect_the_same_contents_one_succeeds(sandbox):
    old = random.Random(1).randbytes(MIB)
    read = hashlib.sha256(old).hexdigest()
    sandbox.write("shared", old, mode="755")

    def write(content):
        with suppress(Refused):
            return sandbox.write("shared", content, if_sha256=read) and content

    with ThreadPoolExecutor(4) as threads:
        [written] = filter(None, threads.map(write, [b"a", b"b", b"c", b"d"]))
    with refused("precondition_failed"):
        sandbox.write("shared", b"late", if_sha256=read)
    with refused("invalid_request"):
        sandbox.write("shared", b"odd", if_sha256="")
    with refused("invalid_request"):
        sandbox.write("/proc/sys/kernel/hostname", b"name", if_sha256=read)
    assert (sandbox.read("shared"), sandbox.stat("shared")["mode"]) == (written, 0o755)
    with refused("file_not_found"):
        sandbox.write("gone/shared", b"", if_sha256=read)
    with refused("file_not_found"):
        sandbox.stat("gone")


def is_open(sandbox, name):
    return name in sandbox.sh("ls -l /proc/*/fd 2>/dev/null || true", user="root")


def test_hashing_a_huge_file_holds_up_no_write_and_ends_with_its_caller(sandbox):
    sandbox.sh("truncate --size 1T huge")
    query = {"path": "huge", "if_sha256": "0" * 64}
    put = sandbox.api.http.build_request("PUT", f"{sandbox.path}/files", params=query, content="x")
    with closing(HTTPConnection(put.url.host, put.url.port)) as caller:
        caller.request("PUT", put.url.raw_path.decode(), put.content, dict(put.headers))
        wait_until(lambda: is_open(sandbox, "huge"), "the file is being hashed")
        sandbox.write("other", b"passes")
    wait_until(lambda: not is_open(sandbox, "huge"), "the hashing has ended")
    assert sandbox.read("other") == b"passes"


def test_a_file_that_is_replaced_while_it_is_hashed_stays(sandbox):
    # Large, because the hashing leaves the workload little of the CPU.
    size = 256 * MIB
    read = hashlib.sha256(bytes(size)).hexdigest()
    sandbox.sh(f"truncate --size {size} big")
    # On a fast host the write may be over before it is seen.
    is_due = f"ls -l /proc/*/fd 2>/dev/null | grep -q '/big$' || [ $(stat -c %s big) != {size} ]"
    script = f"cd /home/user; until {is_due}; do :; done; mv new big"
    sandbox.write("new", b"theirs")
    with ThreadPoolExecutor(1) as threads:
        replacing = threads.submit(sandbox.sh, script, user="root")
        with suppress(Refused):
            sandbox.write("big", b"ours", if_sha256=read)
        replacing.result()
    assert sandbox.read("big") == b"theirs"


@pytest.mark.parametrize("kind", ["ramfs", "tmpfs -o size=0"])
def test_a_file_in_memory_is_replaced_whole(sandbox, kind):
    sandbox.sh(f"mkdir /memory && mount -t {kind} none /memory", user="root")
    sandbox.write("/memory/file", b"longer")
    sandbox.write("/memory/file", b"short")
    sandbox.write("/memory/file", b"new", if_sha256=hashlib.sha256(b"short").hexdigest())
    assert sandbox.read("/memory/file") == b"new"


def test_an_upload_that_breaks_off_leaves_the_old_file(sandbox):
    def breaking_off():
        yield bytes(MIB)
        raise httpx.WriteError("the client went away")

    sandbox.write("folder/file", b"old")
    with pytest.raises(httpx.WriteError):
        sandbox.write("folder/file", breaking_off())
    wait_until(lambda: sandbox.names_in("folder") == ["file"], "no part of the upload is left")
    assert sandbox.read("folder/file") == b"old"


@pytest.mark.extra
def test_a_file_larger_than_the_guests_memory_goes_in_and_out_slowly(api, full):
    # The long stall is longer than any of the server's own waits.
    blocks, stall_s = 256 + 16, 130 if full else 1
    sandbox = api.create(memory_mib=256)
    sent, received = hashlib.sha256(), hashlib.sha256()

    def upload():
        chance = random.Random(0)
        for index in range(blocks):
            block = chance.randbytes(MIB)
            sent.update(block)
            yield block
            if index == 8:
                time.sleep(stall_s)

    assert sandbox.write("large", upload())["size"] == blocks * MIB
    with api.stream(f"{sandbox.path}/files", params={"path": "large"}) as download:
        for index, block in enumerate(download.iter_bytes(MIB)):
            received.update(block)
            if index == 8:
                time.sleep(stall_s)
    assert received.hexdigest() == sent.hexdigest()


def test_a_full_guest_disk_is_a_named_error_until_space_is_freed(sandbox):
    sandbox.write("kept", b"old")
    sandbox.sh("fallocate -l $(($(df --output=avail -k . | tail -1) - 2048))K ballast")
    with refused("guest_disk_full"):
        sandbox.write("kept", bytes(8 * MIB))
    assert sandbox.read("kept") == b"old"
    assert "No space left" in sandbox.exec("sh", "-c", "cat /dev/zero >rest")["stderr"]

    sandbox.remove("ballast")
    assert sandbox.write("kept", bytes(8 * MIB))["size"] == 8 * MIB
