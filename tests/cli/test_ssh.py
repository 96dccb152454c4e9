"""OpenSSH's own clients and rsync, through `warren ssh`."""

import random
import re
import shutil
import socket
import subprocess
from subprocess import PIPE

import httpx
import pytest
from harness import MIB, patience, wait_until
from templates.images import Layout

from .program import AWKWARD_NAMES, Warren, finish, mode


@pytest.fixture
def openssh(warren, tmp_path):
    """`openssh("scp")` is that program, with the lines of `warren ssh --config`."""
    config = tmp_path / "ssh.conf"
    config.write_text(warren.out("ssh", "--config"))

    def program(name):
        flags = ["-e", f"ssh -F {config}"] if name == "rsync" else ["-F", config]
        return Warren([name, *flags], warren.environment, tmp_path, warren.cleanup)

    return program


def host(sandbox):
    return f"{sandbox.id}.warren"


def tree(root):
    files = [path for path in root.rglob("*") if path.is_file()]
    return {
        path.relative_to(root): (path.read_bytes(), mode(path), int(path.stat().st_mtime))
        for path in files
    }


def assert_copies_come_back_whole(openssh, sandbox, tmp_path):
    (tmp_path / "sent/deep").mkdir(parents=True)
    for name in [*AWKWARD_NAMES[:2], *AWKWARD_NAMES[3:], "not \udcff UTF-8"]:
        (tmp_path / "sent" / name).write_bytes(b"small")
    (tmp_path / "sent/deep/large").write_bytes(random.Random(1).randbytes(3 * MIB + 1))
    (tmp_path / "sent/deep/large").chmod(0o500)
    for name, flag, suffix in [("scp", "-rp", ""), ("rsync", "-a", "/")]:
        openssh(name)(flag, f"sent{suffix}", f"{host(sandbox)}:by-{name}")
        openssh(name)(flag, f"{host(sandbox)}:by-{name}{suffix}", f"back-{name}")
        assert tree(tmp_path / f"back-{name}") == tree(tmp_path / "sent"), name


@pytest.mark.smoke
def test_ssh_scp_and_rsync_on_base(warren, openssh, sandbox, tmp_path):
    sandbox.pause()
    script = "whoami; echo {a,b} >&2; exit 42"
    assert warren("ssh", sandbox.id, "--", script, status=42) == ("user\n", "a b\n")
    assert sandbox.steps()[0]["exit_code"] == 42
    assert warren.out("ssh", f"root@{sandbox.id}", "whoami") == "root"

    data = random.Random(1).randbytes(5 * MIB + 1)
    assert openssh("ssh")(host(sandbox), "cat", input=data)[0] == data
    assert_copies_come_back_whole(openssh, sandbox, tmp_path)
    assert "Permission denied" in openssh("scp")("ssh.conf", f"{host(sandbox)}:/etc", status=1)[1]


@pytest.mark.extra
def test_ssh_scp_and_rsync_on_an_image_with_no_sshd(warren, openssh, api, tmp_path):
    Layout(tmp_path / "layout").copy("busybox", f"docker-archive:{tmp_path}/image.tar")
    warren("template", "build", "small", "--from", "image.tar")
    sandbox = api.create(template="small")
    assert (
        openssh("ssh").out(host(sandbox), "id -un; pwd; which sshd bash", status=1) == "app\n/srv"
    )

    rsync = shutil.which("rsync")
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", rsync], text=True))
    for path in [rsync, *libraries]:
        (tmp_path / f"root{path}").parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / f"root{path}")
    openssh("scp")("-rp", *(tmp_path / "root").iterdir(), f"root@{host(sandbox)}:/")
    assert_copies_come_back_whole(openssh, sandbox, tmp_path)


def test_sftp_lists_links_renames_and_removes(openssh, sandbox):
    sandbox.write("one", b"1")
    batch = (
        b"mkdir d\nln -s ../one d/link\nln one d/hard\nrename d e\nchmod 600 one\nrm one\nls -l e"
    )
    out, _ = openssh("sftp")("-b", "-", host(sandbox), input=batch)
    assert re.search(rb"^-rw------- .* 1 hard$", out, re.MULTILINE), out
    assert sandbox.stat("e/link")["link_target"] == "../one"


@pytest.mark.extra
def test_sftp_reports_a_full_volume(openssh, api, tmp_path):
    api.post("/v1/volumes", name="small", size_mib=1)
    sandbox = api.create(volumes=[{"name": "small", "path": "/data"}])
    (tmp_path / "large").write_bytes(bytes(2 * MIB))
    _, error = openssh("sftp")("-b", "-", host(sandbox), input=b"put large /data", status=1)
    assert b"Failure" in error


def test_a_terminal_and_a_login_shell(openssh, sandbox):
    keys = b"tty; echo $TERM $(stty size); exit 3\n"
    out, _ = openssh("ssh")("-tt", host(sandbox), input=keys, status=3, env={"TERM": "vt100"})
    assert b"/dev/pts/" in out and b"vt100 24 80" in out


def test_a_command_is_hung_up_when_its_client_leaves(openssh, sandbox):
    script = "trap 'touch hung-up; exit' HUP; echo ready; sleep 1000 & wait"
    openssh("ssh").started(host(sandbox), script).kill()
    wait_until(lambda: "hung-up" in sandbox.names_in("."), "the command has been told")


@pytest.mark.extra
def test_a_command_that_a_rollback_brings_back_is_hung_up(openssh, sandbox):
    script = "echo ready; cat"
    session = openssh("ssh").started(host(sandbox), script, stdin=PIPE)
    sandbox.rollback(sandbox.checkpoint()["id"])
    assert session.wait(patience()) == 255
    (command,) = sandbox.api.items(f"{sandbox.path}/commands")
    assert sandbox.command(command["id"]).output().last.data["exit_code"] == 129
    assert sandbox.steps()[0]["summary"] == script


@pytest.mark.extra
def test_ports_are_forwarded_inward_only(openssh, sandbox):
    sandbox.start("python3", "-m", "http.server", "8000")
    sandbox.write("page", b"served")
    wait_until(lambda: not sandbox.exec("curl", "-s", "localhost:8000")["exit_code"], "it listens")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    forward = f"127.0.0.1:{port}:localhost:8000"
    openssh("ssh").started("-L", forward, host(sandbox), "echo ready; sleep 1000")
    page = httpx.get(f"http://127.0.0.1:{port}/page", trust_env=False, timeout=patience())
    assert page.text == "served"

    def refusal(*flags):
        return openssh("ssh")("-v", *flags, host(sandbox), status=255)[1]

    assert "only the ports of localhost" in refusal("-W", "other.invalid:8000")
    assert "nothing answers on port 9" in refusal("-W", "localhost:9")
    outward = ("-N", "-oExitOnForwardFailure=yes", "-R", f"9000:127.0.0.1:{port}")
    assert "-R is refused" in refusal(*outward)


@pytest.mark.extra
def test_sessions_and_idle_connections_end_with_the_key(openssh, api, sandbox):
    key = api.post("/v1/keys")
    ssh, own = openssh("ssh"), {"WARREN_API_KEY": key["key"]}
    busy = ssh.started(host(sandbox), "echo ready; sleep 1000", env=own, stdin=PIPE)
    announce = ("-oPermitLocalCommand=yes", "-oLocalCommand=echo ready")
    idle = ssh.started("-N", *announce, host(sandbox), env=own)
    api.delete(f"/v1/keys/{key['id']}")
    for process in (busy, idle):
        assert b"key" in finish(process, 255)[1]


def test_refusals_name_their_cause(warren, openssh, sandbox):
    assert "no sandbox" in warren("ssh", "nowhere", status=1)[1]
    assert "no sandbox" in openssh("ssh")("nowhere.warren", status=255)[1]
    assert 'no user "bob"' in openssh("ssh")(f"bob@{host(sandbox)}", "true", status=255)[1]
    assert "install OpenSSH" in warren("ssh", sandbox.id, env={"PATH": "/nowhere"}, status=1)[1]
