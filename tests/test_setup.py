"""Set-up on hosts that are not as we would like them."""

import json
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from harness import BINARY, MIB, host, namespaces, roots, witness

needs_kvm_device = pytest.mark.skipif(not Path("/dev/kvm").exists(), reason="there is no /dev/kvm")

# As Debian's backport of qemu-utils does, it shuts out the QEMU of the host's own release.
CONFLICT = """
mkdir -p /tmp/conflict/DEBIAN
printf '%s\\n' 'Package: qemu-utils' 'Version: 1:99' 'Architecture: all' 'Description: newer' \\
    'Maintainer: none' 'Breaks: qemu-system-common, qemu-system-x86' >/tmp/conflict/DEBIAN/control
dpkg --purge --force-depends qemu-system-x86 qemu-system-common
dpkg-deb --build /tmp/conflict /tmp/conflict.deb
dpkg --install /tmp/conflict.deb
rm -rf /usr/local/lib/warren
apt-get -qq update || true
apt-get --simulate install qemu-system-x86 | grep 'Remv qemu-utils'
"""


@pytest.mark.host_only
@pytest.mark.skipif(not shutil.which("apt-get"), reason="this host has no apt")
@pytest.mark.extra
def test_setup_gets_qemu_past_a_conflicting_package_and_changes_no_package(new_server):
    server = new_server().restore()
    changes, root = server.home / "changes", server.home / "root"
    namespaces.shell(f"""
        mkdir {changes} {root}
        mount -t tmpfs tmpfs {changes}
        mkdir {changes}/upper {changes}/work
        mount -t overlay -o lowerdir=/,upperdir={changes}/upper,workdir={changes}/work none {root}
        install {BINARY} {root}/usr/local/bin/warren
    """)
    script = f"""{CONFLICT}
        cp /var/lib/dpkg/status /tmp/before
        export WARREN_VMM=qemu
        warren run --memory-mib 512 -- echo from a sandbox
        warren down
        cmp /var/lib/dpkg/status /tmp/before
    """
    assert roots.run_in(root, server, script, network=True).endswith("from a sandbox\n")
    assert (root / "usr/local/lib/warren/bin/qemu-system-x86_64").exists()


def test_a_named_mirror_is_asked_for_debian_and_its_security_updates(new_server):
    server, asked = new_server(), set()

    class Empty(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.add(self.path)
            self.send_error(404)

    with namespaces.unshared("net"), HTTPServer(("127.0.0.1", 0), Empty) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{mirror.server_port}/debian/"
        done = server.cli("setup", "--debian-mirror", url, check=False)
        mirror.shutdown()
    assert done.returncode == 1 and "--debian-mirror" in done.stderr
    assert {path for path in asked if path.endswith("InRelease")} == {
        "/debian/dists/bookworm/InRelease",
        "/debian/dists/bookworm-updates/InRelease",
        "/debian-security/dists/bookworm-security/InRelease",
    }


def doctor(server, *flags, **options):
    report = json.loads(server.cli("doctor", "--json", *flags, check=False, **options).stdout)
    return [(it["verdict"], it["topic"], it["detail"]) for it in report["findings"]]


def has(findings, verdict, topic, words):
    return any(it[:2] == (verdict, topic) and words in it[2] for it in findings)


@pytest.mark.smoke
@pytest.mark.extra
def test_sandboxes_run_from_a_nodev_noexec_mount_and_doctor_names_it(new_server):
    server = new_server()
    host.mount_new_xfs(server.data_dir, 6144 * MIB)
    subprocess.run(["mount", "-o", "remount,nodev,noexec", server.data_dir], check=True)
    assert has(doctor(server, "--vmm", "firecracker"), "problem", "mount", "noexec")
    sandbox = server.restore().start().new_project().create()
    assert witness.verified_steps(witness.start(sandbox, 1)) == (1,)


def stand_in(server, version):
    """The environment of a host with that Firecracker on its PATH. It can start no guest."""
    folder = server.home / version
    folder.mkdir()
    for name in "firecracker", "jailer":
        (folder / name).write_text(f"#!/bin/sh\necho {name} v{version}\n")
        (folder / name).chmod(0o755)
    return server.environment(PATH=f"{folder}:{server.environment()['PATH']}")


@needs_kvm_device
def test_an_old_firecracker_is_passed_over_and_a_flawed_one_is_named(new_server):
    server = new_server()
    # With a kernel of the operator's, doctor takes any KVM as worth trying.
    flags = ("--vmm", "firecracker", "--kernel", "vmlinux")
    old = doctor(server, *flags, env=stand_in(server, "1.14.1"))
    assert has(old, "warning", "vmm", "is version 1.14.1, and Warren needs 1.16.1 or later")
    named = doctor(server, *flags, "--firecracker", server.home / "1.14.1/firecracker")
    assert has(named, "problem", "vmm", "1.16.1 or later")
    flawed = doctor(server, *flags, env=stand_in(server, "1.16.1"))
    assert has(flawed, "warning", "vmm", "CVE-2026-122192, so its guests get no balloon")


@needs_kvm_device
def test_a_cpu_with_virtualisation_never_gets_emulation_unasked(new_server):
    server = new_server().restore()
    cpuinfo = server.home / "cpuinfo"
    cpuinfo.write_text(Path("/proc/cpuinfo").read_text().replace(" sse2 ", " sse2 vmx "))
    broken = stand_in(server, "99.0.0")

    def refusal(vmm, **options):
        done = server.cli("setup", "--vmm", vmm, check=False, **options)
        assert done.returncode == 1 and "WARREN_VMM=qemu" in done.stderr
        return done.stderr

    assert "a trial guest did not boot" in refusal("firecracker", env=broken)
    with namespaces.unshared("net"), namespaces.unshared("mnt"):
        namespaces.let_go_of_stores(but_for=[server.store])
        namespaces.shell(f"mount --bind {cpuinfo} /proc/cpuinfo")
        assert "a trial guest did not boot" in refusal("auto", env=broken)
        assert has(doctor(server, "--vmm", "auto", env=broken), "problem", "kvm", "trial guest")
        while found := shutil.which("firecracker"):
            namespaces.shell(f"mount --bind /dev/null {found}")
        assert "cannot install Firecracker from https://" in refusal("auto")
