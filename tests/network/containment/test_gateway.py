"""What confines the process that parses guests' traffic. The server is the control."""

import os
from pathlib import Path

import pytest
from harness import host, wait_until

from . import seccomp
from .test_vmm import threads

pytestmark = pytest.mark.one_machine("it looks at the server's own children")

API = "api.example.com"
OPENAT, SOCKET, CONNECT = 257, 41, 42


def gateway_of(server):
    [pid] = wait_until(lambda: host.workers_of(server.pid, "gateway"), "the gateway runs")
    return pid


def test_the_gateway_has_no_privileges(server):
    """the server has"""

    def privileges(pid):
        statuses = threads(pid)
        ids = {n for status in statuses for kind in ("Uid", "Gid") for n in status[kind].split()}
        return "0" in ids, any(int(status["CapPrm"], 16) for status in statuses)

    assert privileges(server.pid) == (True, True)
    assert privileges(gateway_of(server)) == (False, False)


def test_the_gateway_has_no_file_network_or_variable_of_the_servers(server):
    """the server has them"""

    def reach(pid):
        links = host.descriptors(pid)
        devices = Path(f"/proc/{pid}/net/dev").read_text().splitlines()[2:]
        return [
            os.listdir(f"/proc/{pid}/root"),
            [link for link in links if link.startswith("/") and link != "/dev/null"],
            [line for line in devices if "to-mocks" in line],
            Path(f"/proc/{pid}/environ").read_bytes(),
        ]

    assert all(reach(server.pid))
    assert not any(reach(gateway_of(server)))


def test_the_gateway_cannot_open_connect_or_execute(server):
    """it may write"""
    try:
        statuses = threads(gateway_of(server))
        installed = [seccomp.filters_of(int(status["Pid"])) for status in statuses]
    except PermissionError:
        pytest.skip("this host does not let root read a process's filters")
    assert all(seccomp.allow(each, seccomp.WRITE) for each in installed)
    for call in (OPENAT, SOCKET, CONNECT, seccomp.EXECVE):
        assert not any(seccomp.allow(each, call) for each in installed), call


def test_the_gateways_death_harms_only_open_connections(guest, server):
    """the connection worked before"""
    guest.allow(f"{API}:8080", API)
    guest.probe("hold", "open", API, port=8080, tls=False)
    assert guest.probe("echo_on", "open", "ECHO\n") == "ECHO\n"
    generation, cached = guest.info()["generation"], guest.probe("resolve", API)

    host.kill(gateway_of(server))
    assert guest.probe("echo_on", "open", "more").startswith("error")
    assert "served" in guest.get(API, address=cached)
    assert "gaierror" in guest.get("other.example.com")
    assert guest.info()["generation"] == generation
