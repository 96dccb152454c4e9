"""What confines each VMM's threads. The server, which is not confined, is the control."""

import json
import os
from contextlib import suppress
from pathlib import Path

import pytest
from harness import VMM, host

from . import seccomp

KERNEL_WORKERS = ("kvm-", "iou-", "vhost-")


@pytest.fixture(scope="module")
def vms(server, shared_guest):
    """Those of two sandboxes. Both stay for as long as the checks do, which a standby may not."""
    api = server.new_project()
    yield [server.vm_of(sandbox) for sandbox in (shared_guest, api.create())]
    api.delete_everything()


def threads(pid):
    found = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        try:
            found.append(host.proc_fields(task / "status"))
        except (FileNotFoundError, ProcessLookupError):
            pass  # A worker has just ended.
    assert found
    return found


def test_each_vmm_has_a_uid_of_its_own(server, vms):
    """the server is root"""

    def identities(pid):
        fields = (status[name] for status in threads(pid) for name in ("Uid", "Gid", "Groups"))
        return {int(number) for field in fields for number in field.split()}

    assert 0 in identities(server.pid)
    assert [identities(vm.pid) for vm in vms] == [{vm.uid} for vm in vms]
    assert len({0, *(vm.uid for vm in vms)}) == 1 + len(vms)


def test_each_vmm_has_no_capabilities(server, vms):
    """the server has some"""

    def has_any(pid):
        kinds = ("CapEff", "CapPrm", "CapAmb")
        return any(int(status[kind], 16) for status in threads(pid) for kind in kinds)

    assert has_any(server.pid)
    assert not any(has_any(vm.pid) for vm in vms)


def test_each_vmm_has_a_root_without_the_hosts_files(server, vms):
    """the server's root has them"""
    files = ["/etc/passwd", "/bin/sh", str(server.data_dir / "admin.key")]

    def visible(pid):
        assert os.listdir(f"/proc/{pid}/root")
        return [file for file in files if os.path.lexists(f"/proc/{pid}/root{file}")]

    assert visible(server.pid) == files
    assert not any(visible(vm.pid) for vm in vms)


def test_each_vmm_has_a_seccomp_filter_that_stops_execve(server, vms):
    """it lets write through; the server may execve"""

    def filters(pid):
        """Those of each thread, but for the workers that the kernel itself starts."""
        found = []
        for status in threads(pid):
            if not status["Name"].startswith(KERNEL_WORKERS):
                with suppress(ProcessLookupError):
                    found.append(seccomp.filters_of(int(status["Pid"])))
        assert found
        return found

    try:
        assert seccomp.allow(seccomp.filters_of(server.pid), seccomp.EXECVE)
    except PermissionError:
        pytest.skip("this host does not let root read a process's filters")
    installed = [each for vm in vms for each in filters(vm.pid)]
    assert all(seccomp.allow(each, seccomp.WRITE) for each in installed)
    is_filtered = not any(seccomp.allow(each, seccomp.EXECVE) for each in installed)

    if VMM == "firecracker":
        findings = json.loads(server.cli("doctor", "--json", check=False).stdout)["findings"]
        [finding] = [finding for finding in findings if finding["topic"] == "seccomp"]
        assert (finding["verdict"] == "good") == is_filtered, f"doctor is wrong: {finding}"
        if not is_filtered:
            pytest.xfail("NONE: this Firecracker was built without a filter, as doctor says")
    assert is_filtered
