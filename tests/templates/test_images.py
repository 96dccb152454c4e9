"""Templates from images that real tools made, in a real registry or in a file."""

import base64
import json
import os
import socket
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import pytest
from cli.program import RUN
from harness import MEMORY_MIB, MIB, host, patience, refused, wait_until

from .images import PASSWORD, USERNAME, describe_tree, member
from .images.layouts import busybox_layer

BUILD = ("template", "build", "--memory-mib", MEMORY_MIB)
# What every sandbox mounts or writes, as docs/templates.md lists it.
SANDBOXES_OWN = [
    *("dev", "proc", "run", "sys", "usr/lib/modules"),
    *("etc/hostname", "etc/hosts", "etc/machine-id", "etc/resolv.conf"),
    *("etc/mtab", "etc/profile.d/00-warren-path.sh", "etc/ssh/ssh_known_hosts"),
    *("etc/ssl/certs/ca-certificates.crt", "usr/local/share/ca-certificates/warren.crt"),
    *("etc/profile.d/warren-trust.sh", "etc/sudoers.d/warren", "etc/chromium", "etc/opt"),
]


def is_sandboxes_own(path):
    return any(path.is_relative_to(own) or Path(own).is_relative_to(path) for own in SANDBOXES_OWN)


@contextmanager
def mounted_disk(server, sandbox, folder):
    """A copy of it, so that the host's kernel is the judge, and not the agent that wrote it."""
    sandbox.run("sync")
    disk = server.store / "vms" / server.vm_of(sandbox).id / "disk"
    copy = server.store / "disk-under-test"
    subprocess.run(["cp", "--reflink=auto", disk, copy], check=True)
    folder.mkdir()
    try:
        subprocess.run(["mount", "-o", "loop,nodev,noexec", copy, folder], check=True)
        yield folder
    finally:
        host.release(folder)
        copy.unlink()


def add_large_image(layout, tag, folder, mib, write):
    """Has busybox, and one file that `write` fills."""
    with (folder / "large").open("wb") as file:
        write(file, mib)
    with tarfile.open(folder / "layer.tar", "w") as archive:
        archive.add(folder / "large", "large")
    (folder / "large").unlink()
    add = ["umoci", "raw", "add-layer", "--image", f"{layout.path}:busybox", "--tag", tag]
    subprocess.run([*add, folder / "layer.tar"], check=True)
    (folder / "layer.tar").unlink()


@pytest.mark.smoke
@pytest.mark.one_machine("it reads a disk in the server's store")
@pytest.mark.extra
def test_a_private_images_tree_is_what_umoci_unpacks(
    warren, server, api, layout, private, tmp_path
):
    image = private.push(layout, "nasty")
    assert "401" in warren(*BUILD, "nasty", "--from", image, status=1)[1]

    login = base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
    (tmp_path / "config.json").write_text(json.dumps({"auths": {private.address: {"auth": login}}}))
    warren(*BUILD, "nasty", "--from", image, env={"DOCKER_CONFIG": str(tmp_path)})
    assert PASSWORD not in server.log.read_text()

    expected = describe_tree(layout.unpack("nasty", tmp_path / "umoci"))
    assert "security.capability" in expected[Path("setuid")][3]
    with mounted_disk(server, api.create(template="nasty"), tmp_path / "guest") as root:
        found = describe_tree(root)
    added = [path for path in found if path not in expected and is_sandboxes_own(path)]
    assert {path: facts for path, facts in found.items() if path not in added} == expected
    assert not Path("/outside").exists()


@pytest.mark.extra
def test_run_builds_an_image_on_first_use_with_its_env_user_and_workdir(warren, layout, public):
    image = public.push(layout, "multi", "--dest-compress-format=zstd")
    run = (*RUN, "--template", image, "--", "sh", "-c", 'echo "$GREETING $(id -un) $PWD"')
    out, progress = warren(*run)
    assert out == "hello app /srv\n" and "FROM" in progress

    pulls = public.log.read_text()
    assert warren(*run) == ("hello app /srv\n", "")
    assert public.log.read_text() == pulls


@pytest.mark.extra
def test_a_saved_image_with_no_shell_runs_and_is_the_same_in_every_form(warren, layout, tmp_path):
    layout.copy("no-shell", f"docker-archive:{tmp_path}/saved.tar")
    version = warren.out(*BUILD, "bare", "--from", "saved.tar")
    assert warren.out(*RUN, "--template", "bare", "--", "/cat", "/greeting") == "hello"

    layout.copy("no-shell", f"oci:{tmp_path}/layout")
    layout.save_zstd("no-shell", tmp_path / "zstd.tar")
    for source in ["./layout", "zstd.tar"]:
        assert warren.out(*BUILD, "bare", "--from", source) == version


@pytest.mark.extra
def test_a_zstd_layer_from_a_file_is_unpacked(warren, api, layout, tmp_path):
    layout.save_zstd("busybox", tmp_path / "zstd.tar")
    assert b"tar+zstd" in (tmp_path / "zstd.tar").read_bytes()
    check = [{"action": {"run": {"command": {"shell": "test $(id -un) = app"}}}}]
    api.request("PUT", "/v1/templates/uploads/image", content=(tmp_path / "zstd.tar").read_bytes())
    assert (
        api.build("zstd", stages=[{"from": {"archive": "image"}, "steps": check}])["user"] == "app"
    )


def test_a_bad_image_is_refused_by_its_cause(warren, api, layout, public, tmp_path):
    layout.copy("nasty", f"docker-archive:{tmp_path}/good.tar")
    good = (tmp_path / "good.tar").read_bytes()
    middle = len(good) // 2
    (tmp_path / "flipped.tar").write_bytes(
        good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :]
    )
    (tmp_path / "short.tar").write_bytes(good[:middle])
    for source, cause in [
        ("flipped.tar", "wrong digest"),
        ("short.tar", "cut off"),
        (public.push(layout, "foreign"), "it is for linux/s390x"),
        (f"{public.address}/test/absent", "404"),
    ]:
        assert cause in warren(*BUILD, "bad", "--from", source, status=1)[1]
    assert [template["name"] for template in api.items("/v1/templates")] == ["base"]


@pytest.mark.extra
def test_e2bs_builder_gives_an_image_its_programs_and_its_user(api, layout, public):
    programs = {
        "bin/bash": 'exec sh "$@"',
        "bin/apk": 'echo "$@" >/asked',
        "bin/useradd": "echo user:x:2000:2000::/home/user:/bin/sh >>/etc/passwd",
    }
    scripts = [member(at, f"#!/bin/sh\n{it}\n".encode(), mode=0o755) for at, it in programs.items()]
    layout.add("bare", [busybox_layer(), scripts])

    def call(method, path, **body):
        return api.request(method, path, headers={"X-API-Key": api.key}, json=body or None)

    build = call("POST", "/v3/templates", name="app", memoryMB=MEMORY_MIB).json()["buildID"]
    path = f"/templates/app/builds/{build}"
    call("POST", f"/v2{path}", fromImage=public.push(layout, "bare"))
    wait_until(
        lambda: call("GET", f"{path}/status").json()["status"] != "building", "it ends", seconds=300
    )
    user, asked = api.create(template="app").sh("id -un; cat /asked").splitlines()
    assert user == "user" and {"curl", "git", "iproute2", "sudo"} <= set(asked.split())


def test_cancelling_a_build_hangs_up_on_its_registry(api):
    with socket.create_server(("127.0.0.1", 0)) as stalled:
        stalled.settimeout(patience(20))
        image = f"127.0.0.1:{stalled.getsockname()[1]}/test/image"
        build = api.post("/v1/templates", name="app", dockerfile=f"FROM {image}")
        with stalled.accept()[0] as pull:
            api.post(f"/v1/templates/builds/{build['id']}/cancel")
            with refused("cancelled"):
                api.finish(build)
            # Sooner than the pull itself would give up.
            pull.settimeout(patience(5))
            while pull.recv(4096):
                pass


def test_a_registry_on_an_internal_address_is_not_dialled(server, api, layout, public):
    image = public.push(layout, "busybox")
    before = public.log.read_text()
    server.kill()
    # The flag takes the place of the variable that opens loopback.
    server.start("--allow-internal", "192.0.2.0/24")
    with refused("build_failed", "invalid_request", "forbidden") as refusal:
        api.build("internal", image=image)
    assert "--allow-internal" in refusal.value.detail
    assert public.log.read_text() == before


@pytest.mark.long
def test_a_layer_that_expands_past_the_disk_is_refused(warren, layout, public, tmp_path):
    add_large_image(layout, "zeros", tmp_path, 1100, lambda file, mib: file.truncate(mib * MIB))
    build = (*BUILD, "zeros", "--disk-mib", 1024, "--from", public.push(layout, "zeros"))
    assert "expands past the disk's 1024 MiB" in warren(*build, status=1)[1]


@pytest.mark.extra
@pytest.mark.long
def test_importing_1_gib_keeps_the_server_under_200_mib(
    server, api, layout, public, tmp_path, record_property
):
    def noise(file, mib):
        file.writelines(os.urandom(MIB) for _ in range(mib))

    def resident_mib():
        return int(host.proc_fields(Path(f"/proc/{server.pid}/status"))["VmRSS"].split()[0]) >> 10

    add_large_image(layout, "large", tmp_path, 1024, noise)
    check = f"FROM {public.push(layout, 'large')}\nRUN test $(stat -c %s /large) = {1024 * MIB}"
    peak = 0
    with ThreadPoolExecutor() as pool:
        building = pool.submit(api.build, "large", dockerfile=check)
        while wait([building], timeout=0.02).not_done:
            peak = max(peak, resident_mib())
    assert building.result()["stored_bytes"] > 1024 * MIB
    record_property("server memory at its peak while it imports 1 GiB", f"{peak} MiB")
    assert peak < 200
