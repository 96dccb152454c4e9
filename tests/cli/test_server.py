"""Choosing a server, and running the local one."""

import json
import pwd
import secrets
import select
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from harness import BINARY, EXAMPLES, MEMORY_MIB, VMM, host

from .program import RUN, Warren, finish, local_warren, mode, record


def test_a_url_needs_a_key(warren):
    assert "WARREN_API_KEY" in warren("ls", env={"WARREN_API_KEY": ""}, status=1)[1]


def test_loopback_never_goes_through_a_proxy(warren):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        variables = {"http_proxy": proxy, "ALL_PROXY": proxy, "no_proxy": "", "NO_PROXY": ""}
        assert warren.json("ls", env=variables)["items"] == []
        assert proxy in warren("ls", env={"WARREN_URL": proxy}, status=1)[1]


def test_completions_offer_no_hidden_command(warren):
    script = warren.out("completions", "bash")
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert "rollback" in script and "elevated" not in script


@pytest.mark.one_machine("it reads the server's own files")
def test_a_second_server_is_refused_and_setup_disturbs_nothing(server, sandbox):
    vm = server.vm_of(sandbox)
    second = server.cli("serve", check=False)
    assert second.returncode == 1 and "another server" in second.stderr
    assert "all is set up" in server.cli("setup").stderr
    server.stop(signal.SIGQUIT)
    assert "all is set up" in server.cli("setup").stderr
    assert host.is_running(vm.pid)


def test_qemu_listens_beyond_loopback_only_when_told_to(new_server):
    server = new_server()
    for flag in "--listen", "--data-listen":
        done = server.cli("serve", "--vmm", "qemu", flag, "0.0.0.0:0", check=False)
        assert done.returncode == 1 and "--allow-emulation-beyond-loopback" in done.stderr


def test_doctor_changes_nothing_and_fails_only_on_a_problem(new_server):
    server = new_server()
    assert json.loads(server.cli("doctor", "--json").stdout)["vmm"] == VMM
    broken = ("--vmm", "firecracker", "--firecracker", server.home / "absent")
    assert server.cli("doctor", *broken, check=False).returncode == 1
    assert not server.data_dir.exists()


def test_clients_share_one_server_and_down_outlasts_its_crash(new_server, cleanup):
    server = new_server().restore()
    warren = local_warren(server, server.home, cleanup)
    clients = [warren.start("ls") for _ in range(4)]
    assert sum(b"Starting the local server" in finish(client)[1] for client in clients) == 1
    id = warren.out("create", "--memory-mib", MEMORY_MIB)
    warren("exec", id, "sh", "-c", "echo kept >/dev/shm/note")

    stale = record(server)
    host.kill(stale["pid"])
    bystander = cleanup.enter_context(subprocess.Popen(["sleep", "1000"]))
    cleanup.callback(bystander.kill)
    (server.data_dir / "server.json").write_text(json.dumps(stale | {"pid": bystander.pid}))
    warren("down")
    assert bystander.poll() is None
    assert server.vmm_processes() == []
    assert host.mounts_under(server.data_dir) == []

    assert warren.json("inspect", id)["state"] == "paused"
    assert warren.out("exec", id, "cat", "/dev/shm/note") == "kept"
    warren("down")
    assert server.vmm_processes() == []
    assert not (server.data_dir / "server.json").exists()


@pytest.mark.extra
def test_an_ordinary_user_needs_only_sudo(new_server, cleanup):
    server = new_server().restore()
    warren, account, sudoers = ordinary_user(server, cleanup)
    for example in "orders.csv", "summarize.py":
        shutil.copy(EXAMPLES / example, warren.folder)
    files = ("--in", "orders.csv", "--in", "summarize.py", "--out", "summary.json")
    warren(*RUN, *files, "--", "python3", "summarize.py", "orders.csv")
    summary = warren.folder / "summary.json"
    assert json.loads(summary.read_text()) and summary.stat().st_uid == account.pw_uid
    assert record(server)["url"] == server.url, "WARREN_LISTEN did not get through sudo"
    (kept,) = (warren.folder / "state/warren").iterdir()
    assert mode(kept) == 0o600
    key = json.loads(kept.read_text())["key"]
    assert key != server.admin.key

    rule = sudoers.read_text()
    sudoers.write_text("")
    assert warren.json("ls")["items"] == []
    assert "not running as root" in warren.out("doctor")

    host.kill(record(server)["pid"])
    port = int(server.address.rpartition(":")[2])
    with socket.create_server(("127.0.0.1", port)) as successor:
        assert "sudo" in warren("ls", status=1)[1]
        assert not select.select([successor], [], [], 0)[0], "the port's new owner was called"

    sudoers.write_text(rule)
    warren("ls")
    assert json.loads(kept.read_text())["key"] == key
    warren("down")
    assert not (server.data_dir / "server.json").exists()


def ordinary_user(server, cleanup):
    """A new account that may run `warren` through sudo, and nothing else."""
    name = f"warren-{secrets.token_hex(4)}"
    home = server.home / "home"
    server.home.chmod(0o755)
    program = shutil.copy(BINARY, server.home / "warren")
    subprocess.run(["useradd", "--create-home", "--home-dir", home, name], check=True)
    cleanup.callback(subprocess.run, ["userdel", "--force", name], check=True)
    sudoers = Path("/etc/sudoers.d") / name
    sudoers.touch(0o440)
    cleanup.callback(sudoers.unlink)
    sudoers.write_text(f"{name} ALL=(root) NOPASSWD: {program}\n")
    # sudo may reset the limit by which the harness knows a server's processes.
    cleanup.callback(server.cli, "down")

    account = pwd.getpwnam(name)
    environment = server.environment(HOME=str(home), XDG_STATE_HOME=str(home / "state"))
    identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
    # With no terminal, sudo fails where it would ask for a password.
    warren = Warren([program], environment, home, cleanup, start_new_session=True, **identity)
    return warren, account, sudoers
