"""What confines a VM, as the host sees it, and what a hostile guest can do."""

import os
import re
from pathlib import Path

import pytest
from harness import MEMORY_MIB, MIB, VMM, host, refused

# Takes over the agent's port, and answers a request as the path in it says.
IMPOSTOR = r"""
import socket, struct, subprocess

def frame(body, kind=1, length=None):
    return struct.pack(">BI", kind, length or len(body)) + body

REPLIES = {
    b"/garbage": b"HTTP/1.1 200 OK\r\n\r\n",
    b"/oversized": frame(bytes(1 << 16), length=0xFFFFFFFF),
    b"/not-json": frame(b"{{{\xff"),
    b"/nested": frame(b"[" * 500_000),
    b"/out-of-turn": frame(b'"ready"'),
    b"/cut-off": frame(b"{", length=100),
}
print("ready", flush=True)
input()
listening = ["ss", "--kill", "-Htln", "sport = 1022"]
address = subprocess.check_output(listening, text=True).split()[3].split(":")[0]
listener = socket.create_server((address, 1022))
print("listening", flush=True)
while True:
    with listener.accept()[0] as host, host.makefile("rb") as stream:
        try:
            request = stream.read(struct.unpack(">BI", stream.read(5))[1])
            host.sendall(next((r for path, r in REPLIES.items() if path in request), b"\xff" * 9))
        except (OSError, struct.error):
            pass
"""


@pytest.mark.smoke
def test_each_vmm_is_jailed_apart_from_the_host_and_from_the_others(server, api):
    vms = [server.vm_of(api.create()) for _ in range(2)]
    assert len({0, *(vm.uid for vm in vms)}) == 3
    for kind in ("net", "mnt"):
        processes = [Path("/proc/self"), *(vm.proc for vm in vms)]
        assert len({os.readlink(process / "ns" / kind) for process in processes}) == 3

    for vm in vms:
        for thread in (vm.proc / "task").iterdir():
            status = host.proc_fields(thread / "status")
            assert set(status["Uid"].split()) == {str(vm.uid)}
            assert "0" not in status["Gid"].split() + status["Groups"].split()
            assert [int(status[kind], 16) for kind in ("CapEff", "CapPrm", "CapAmb")] == [0, 0, 0]

        root = vm.proc / "root"
        assert os.listdir(root)
        for path in ("/etc/passwd", "/bin/sh", "/root", "/home", server.data_dir / "admin.key"):
            assert not os.path.lexists(f"{root}{path}")
        if VMM == "qemu":
            assert host.proc_fields(vm.proc / "status")["Seccomp"] == "2"
            assert os.statvfs(root).f_flag & os.ST_RDONLY


def test_a_vms_network_holds_a_tap_and_no_route_out(server, sandbox):
    def table(name, header_lines):
        lines = (server.vm_of(sandbox).proc / "net" / name).read_text().splitlines()
        return [line.split() for line in lines[header_lines:]]

    # The kernel puts these, down, into every namespace once their modules are loaded.
    tunnels = {"sit0", "tunl0", "ip6tnl0", "gre0", "gretap0", "erspan0"}
    [tap] = {row[0].rstrip(":") for row in table("dev", 2)} - tunnels - {"lo"}
    assert tap.startswith("tap")
    routes = [(row[0], row[2], row[7]) for row in table("route", 1)]
    assert routes == [(tap, "00000000", "FCFFFFFF")], "only the guest's /30, with no gateway"


def test_a_vm_has_limits_on_cpu_memory_and_processes(server, sandbox):
    vm = server.vm_of(sandbox)
    cgroups = host.cgroups_of(vm.id)
    assert cgroups
    for cgroup in cgroups:
        assert str(vm.pid) in (cgroup / "cgroup.procs").read_text().split()

    memory = int(vm.cgroup_setting("memory.max", "memory.limit_in_bytes"))
    assert MEMORY_MIB * MIB < memory <= 4 * MEMORY_MIB * MIB
    assert 0 < int(vm.cgroup_setting("pids.max")) <= 1024
    quota = int(vm.cgroup_setting("cpu.max", "cpu.cfs_quota_us").split()[0])
    period = int(vm.cgroup_setting("cpu.max", "cpu.cfs_period_us").split()[-1])
    assert 1 <= quota / period <= 2


def test_sandboxes_come_from_one_boot_and_share_no_writes(api):
    first = api.create()
    first.sh("touch on-disk /dev/shm/in-memory")
    second = api.create()

    # No two boots log the same times. The kernel's boot id is only drawn when first read.
    [log] = {each.sh("dmesg | sed '/Run .init/q'", user="root") for each in (first, second)}
    assert len(set(re.findall(r"(?m)^\[ *([\d.]+)]", log))) > 50
    assert "on-disk" not in second.names_in("/home/user")
    assert second.names_in("/dev/shm") == []


def test_a_guest_that_forges_its_agents_replies_harms_only_itself(server, api):
    # Or each step would wait 30 s for a checkpoint.
    hostile, neighbour = api.create(undo=False), api.create()
    clean = hostile.checkpoint()
    impostor = hostile.start("python3", "-c", IMPOSTOR, user="root", open_stdin=True)
    with impostor.events() as events:
        assert next(events).output.startswith(b"ready")
        impostor.send(b"\n")
        assert any(b"listening" in event.output for event in events)

    for path in ("/garbage", "/oversized", "/not-json", "/nested", "/out-of-turn", "/cut-off"):
        with refused("guest_error"):
            hostile.stat(path)
        with refused("guest_error"):
            hostile.exec(path)
    assert neighbour.run("echo", "unharmed") == "unharmed"

    hostile.rollback(clean["id"], keep_current=False)
    assert hostile.run("echo", "mended") == "mended"
