"""`--allow`, `--secret`, and the commands `network`, `secret` and `port`."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import MEMORY_MIB, Sandbox, patience

from .lab import Guest, marker
from .lab.guest import bearer

API = "api.example.com"
RUN = ("run", "--memory-mib", str(MEMORY_MIB))


@pytest.fixture
def environment(server, guest):
    return server.environment(WARREN_URL=server.url, WARREN_API_KEY=guest.api.key)


@pytest.fixture
def warren(server, environment):
    def run(*arguments, variables=(), **options):
        return server.cli(*arguments, env=environment | dict(variables), **options)

    return run


@pytest.fixture
def in_background(server, environment):
    @contextmanager
    def start(*arguments):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(server.command_line(*arguments), env=environment, **pipes) as process:
            try:
                yield process.stdout
            finally:
                process.terminate()

    return start


@pytest.mark.extra
def test_run_ends_by_printing_the_flag_that_would_have_let_it_connect(warren):
    curl = ("--", "curl", "-fsS", f"https://{API}/")
    refused = warren(*RUN, *curl, check=False)
    [flag] = re.findall(r"--allow [\w.:]*\w", refused.stderr.splitlines()[-1])
    assert (refused.returncode, flag) == (6, f"--allow {API}")

    allowed = warren(*RUN, *flag.split(), *curl)
    assert allowed.stdout == "served" and "--allow" not in allowed.stderr


def test_a_secret_from_stdin_is_injected_and_the_guest_has_a_placeholder(warren, journal):
    warren("secret", "set", "my-key", "--host", API, input=f"{(value := marker())}\n")
    listing = warren("secret", "ls").stdout
    assert "my-key" in listing and value not in listing

    script = f'curl -fsS -o /dev/null https://{API}/cli && printf %s "$MY_KEY"'
    placeholder = warren(*RUN, "--secret", f"my-key@{API}", "--", "sh", "-c", script).stdout
    assert placeholder and value not in placeholder
    assert journal.requests("/cli")[0].headers["authorization"] == f"Bearer {value}"

    warren("secret", "rm", "my-key")
    assert "my-key" not in warren("secret", "ls").stdout
    assert warren("secret", "set", "my-key", value, check=False).returncode == 2


def test_a_secret_is_read_at_a_silent_prompt_or_from_a_file_that_windows_saved(
    warren, server, environment, guest, journal
):
    guest.set_policy(allow=[API], inject=[bearer(API)])
    typed, saved = marker(), marker()
    master, slave = os.openpty()
    with open(master, "r+b", 0) as keyboard, open(slave, "r+b", 0) as terminal:
        command = server.command_line("secret", "set", "token")
        streams = {"stdin": terminal, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, env=environment, **streams) as process:
            assert b"type the value" in process.stderr.readline()
            keyboard.write(f"{typed}\n".encode())
        keyboard.write(b"shown\n")
        assert keyboard.readline() == b"shown\r\n"
    guest.get(API, "/set")

    warren("secret", "set", "token", input=f"{saved}\r\n".encode("utf-8-sig"), text=False)
    guest.get(API, "/set")
    sent = [request.headers["authorization"] for request in journal.requests("/set")]
    assert sent == [f"Bearer {typed}", f"Bearer {saved}"]


@pytest.mark.extra
@pytest.mark.host_only
def test_the_python_preset_allows_the_mirrors_in_the_hosts_pip_settings(warren, tmp_path):
    settings = tmp_path / "pip.conf"
    settings.write_text(
        "[global]\n"
        "index-url = https://mirror.example.com/simple\n"
        "extra-index-url = http://user:password@extra.example.net:8080/simple\n"
    )
    # The tests' own Python has a pip, which the host's may not.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = """
        echo $PIP_INDEX_URL $PIP_EXTRA_INDEX_URL
        curl -fs $PIP_INDEX_URL $PIP_EXTRA_INDEX_URL https://other.example.com/
    """
    done = warren(
        *(*RUN, "--allow", "@python", "--", "sh", "-c", script),
        variables={"PIP_CONFIG_FILE": str(settings), "PATH": path},
        check=False,
    )
    mirrors = ["https://mirror.example.com/simple", "http://extra.example.net:8080/simple"]
    assert done.stdout.split() == [*mirrors, "served" * 2], done.stderr
    assert done.stderr.endswith("add --allow other.example.com\n")


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("npm"), reason="npm is not installed")
def test_the_node_preset_allows_the_registry_in_the_hosts_npm_settings(warren, guest, tmp_path):
    (settings := tmp_path / "npmrc").write_text("registry=https://mirror.example.com/npm/\n")
    variables = {"NPM_CONFIG_USERCONFIG": str(settings)}
    warren("network", "set", guest.id, "--allow", "@node", variables=variables)
    assert guest.policy()["allow"] == ["mirror.example.com"]
    assert guest.sh('curl -fsS "$NPM_CONFIG_REGISTRY"') == "served"


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("apt-get"), reason="apt is not installed")
def test_the_debian_preset_points_the_guests_apt_at_the_hosts_mirror(
    warren, guest, journal, tmp_path
):
    (sources := tmp_path / "sources.list").write_text(
        "deb https://mirror.example.com/debian stable main\n"
        "deb http://updates.example.net/debian-security stable-security main\n"
    )
    (settings := tmp_path / "apt.conf").write_text(
        f'Dir::Etc {{ SourceList "{sources}"; SourceParts "{tmp_path}/none"; }};'
    )
    create = ("create", "--memory-mib", str(MEMORY_MIB), "--allow", "@debian", "--json")
    created = json.loads(warren(*create, variables={"APT_CONFIG": str(settings)}).stdout)
    sandbox = Guest(Sandbox(guest.api, created["id"]))
    # It fails, since the mocks have no signed index.
    sandbox.exec("sudo", "apt-get", "update")
    asked = {(it.headers["host"], it.target.split("/")[1]) for it in journal.requests("/InRelease")}
    assert asked == {("mirror.example.com", "debian"), ("updates.example.net", "debian-security")}
    # apt first asks for SRV records, and does without them.
    assert {(it["host"], it["allow"]) for it in sandbox.decisions(allowed=False)} == {
        ("_https._tcp.mirror.example.com", None),
        ("_http._tcp.updates.example.net", None),
    }
    sandbox.delete()


def test_network_set_replaces_the_policy_from_flags_or_a_file(warren, guest, tmp_path):
    warren("network", "set", guest.id, "--allow", "*.example.com", "--deny", API)
    assert "served" in guest.get("other.example.com")
    assert "served" not in guest.get(API)

    (file := tmp_path / "policy.json").write_text(json.dumps({"allow": [API]}))
    warren("network", "set", guest.id, "--file", file)
    malformed = warren("network", "set", guest.id, "--allow", "exa mple.com", check=False)
    assert malformed.returncode != 0 and "exa mple.com" in malformed.stderr
    assert "served" in guest.get(API)


def test_network_log_prints_decisions_and_follows_new_ones(warren, guest, in_background):
    old, new = (f"{marker()}.example.com" for _ in range(2))
    guest.probe("resolve", old)
    assert old in warren("network", "log", guest.id).stdout
    with in_background("network", "log", guest.id, "--follow") as lines:
        assert any(old in line for line in lines)
        guest.probe("resolve", new)
        assert "not_allowed" in next(line for line in lines if new in line)


def test_port_carries_plain_tcp_or_exposes_a_port(warren, guest, in_background):
    site = guest.serve(9000)
    body = bytes(range(256)) * 4096
    request = b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    with in_background("port", guest.id, "0:9000") as lines:
        [local] = re.findall(r"127\.0\.0\.1:(\d+)", next(lines))
        for _ in range(2):
            with socket.create_connection(("127.0.0.1", int(local)), patience()) as peer:
                peer.sendall(request)
                assert peer.makefile("rb").read().endswith(request)
    assert guest.api.items(f"{guest.path}/ports") == []

    printed = warren("port", guest.id, "9000", "--expose", "--host-header", "keep").stdout
    [port] = guest.api.items(f"{guest.path}/ports")
    assert not port["public"] and all(port[it] in printed for it in ("url", "token", "link"))
    assert port["host_header"] == "keep"
    guest.api.delete(f"{guest.path}/ports/9000")
    site.signal("SIGKILL")
