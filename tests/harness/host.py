"""The host's processes, cgroups and mounts, as the kernel reports them."""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .environment import wait_until

CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Vm:
    id: str
    pid: int
    uid: int
    sandbox: str | None

    @property
    def proc(self) -> Path:
        return Path(f"/proc/{self.pid}")

    def cgroup_setting(self, *names: str) -> str:
        """The first of these files that it has: cgroups v1 and v2 name them differently."""
        files = (cgroup / name for name in names for cgroup in cgroups_of(self.id))
        return next(file for file in files if file.exists()).read_text().strip()


def proc_fields(file: Path) -> dict[str, str]:
    """A file such as /proc/PID/status."""
    lines = (line.partition(":") for line in file.read_text().splitlines())
    return {name: value.strip() for name, _, value in lines}


def is_running(pid: int) -> bool:
    try:
        status = proc_fields(Path(f"/proc/{pid}/status"))
    except OSError:
        return False
    # A process shows as a zombie as soon as its first thread has ended.
    return not status["State"].startswith(("Z", "X")) or int(status["Threads"]) > 1


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def kill(*pids: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, pids)), f"the processes {pids} are gone")


def marking(mark: int) -> list[str]:
    """A prefix for a command line that marks all the command's descendants.

    The mark is the limit on file locks. Linux ignores that limit, but hands it down through every
    fork, jail and change of user, so it finds even a VMM that the server has lost track of.
    """
    return ["prlimit", f"--locks={mark}", "--"]


def marked_processes(mark: int) -> list[int]:
    found = []
    for limits in Path("/proc").glob("[0-9]*/limits"):
        with suppress(OSError):
            if re.search(rf"Max file locks +{mark} ", limits.read_text()):
                found.append(int(limits.parent.name))
    return list(filter(is_running, found))


def cgroups_of(vm_id: str) -> list[Path]:
    roots = [CGROUPS] if (CGROUPS / "cgroup.controllers").exists() else CGROUPS.iterdir()
    cgroups = {root.resolve() / "warren" / vm_id for root in roots}
    return sorted(cgroup for cgroup in cgroups if cgroup.is_dir())


def processes_of(vm_id: str) -> set[int]:
    found: set[int] = set()
    for cgroup in cgroups_of(vm_id):
        with suppress(OSError):
            found.update(map(int, (cgroup / "cgroup.procs").read_text().split()))
    return found


def is_pager(pid: int) -> bool:
    try:
        return "/warren/pagers\n" in Path(f"/proc/{pid}/cgroup").read_text()
    except OSError:
        return False


def mounts_under(directory: Path) -> list[Path]:
    """Oldest first."""
    points = (
        Path(line.split()[4]) for line in Path("/proc/self/mountinfo").read_text().splitlines()
    )
    return [point for point in points if point.is_relative_to(directory)]


def loop_devices_under(directory: Path) -> list[str]:
    found = []
    for backing in Path("/sys/block").glob("loop*/loop/backing_file"):
        with suppress(OSError):
            if Path(backing.read_text().strip()).is_relative_to(directory):
                found.append(f"/dev/{backing.parts[3]}")
    return found


def release(directory: Path) -> None:
    """Undoes the mounts and loop devices under a directory."""
    for point in reversed(mounts_under(directory)):
        if subprocess.run(["umount", point], capture_output=True).returncode != 0:
            subprocess.run(["umount", "--lazy", point], check=True)
    for device in loop_devices_under(directory):
        # It may be about to detach itself.
        subprocess.run(["losetup", "--detach", device], capture_output=True)


def used_bytes(directory: Path) -> int:
    """Of the whole file system."""
    stats = os.statvfs(directory)
    return (stats.f_blocks - stats.f_bfree) * stats.f_frsize


def descriptors(pid: int) -> list[str]:
    targets = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            targets.append(os.readlink(descriptor))
    return targets


def vm_descriptors(pid: int) -> list[str]:
    """Those of a process's descriptors that would keep a VM's namespace or tap alive."""
    own = os.readlink(f"/proc/{pid}/ns/net")
    return [t for t in descriptors(pid) if t.startswith(("net:", "/dev/net/tun")) and t != own]


def workers_of(server: int, role: str) -> list[int]:
    """The children that the server started as `warren ROLE`."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_child = proc_fields(process / "status")["PPid"] == str(server)
            if is_child and (process / "cmdline").read_text().startswith(f"warren\0{role}\0"):
                found.append(int(process.name))
    return found


def remove_cgroup(cgroup: Path) -> None:
    def removed() -> bool:
        with suppress(OSError):
            kill(*map(int, (cgroup / "cgroup.procs").read_text().split()))
            cgroup.rmdir()
        return not cgroup.exists()

    wait_until(removed, f"{cgroup} is removed", seconds=10)


@contextmanager
def container(name: str, memory_bytes: int) -> Iterator[tuple[list[str], Callable[[], int]]]:
    """A cgroup with a memory limit, as a container has.

    Gives a prefix for a command line that sees it as the root, and a count of its OOM kills.
    """
    is_v2 = (CGROUPS / "cgroup.controllers").exists()
    root = CGROUPS if is_v2 else CGROUPS / "memory"
    if is_v2:
        (root / "cgroup.subtree_control").write_text("+cpu +memory +pids")
    cgroup = root / name
    cgroup.mkdir()
    (cgroup / ("memory.max" if is_v2 else "memory.limit_in_bytes")).write_text(str(memory_bytes))

    def oom_kills() -> int:
        files = cgroup.rglob("memory.events" if is_v2 else "memory.oom_control")
        return sum(int(re.findall(r"oom_kill (\d+)", file.read_text())[0]) for file in files)

    script = 'echo $$ >"$1/cgroup.procs"; mount --bind "$1" "$2"; shift 2; exec "$@"'
    try:
        yield ["unshare", "--mount", "sh", "-ec", script, "sh", str(cgroup), str(root)], oom_kills
    finally:
        for folder, _, _ in os.walk(cgroup, topdown=False):
            remove_cgroup(Path(folder))


def mount_new_xfs(directory: Path, size: int) -> None:
    _mount_new(directory, size, "mkfs.xfs", "-m", "reflink=1")


def mount_new_ext4(directory: Path, size: int) -> None:
    _mount_new(directory, size, "mkfs.ext4", "-E", "assume_storage_prezeroed=1")


def _mount_new(directory: Path, size: int, *mkfs: str) -> None:
    image = directory.with_suffix(".img")
    with image.open("wb") as file:
        file.truncate(size)
    directory.mkdir()
    subprocess.run([*mkfs, "-q", image], check=True)
    subprocess.run(["mount", "-o", "loop", image, directory], check=True)


@contextmanager
def bytes_left(mount_point: Path, spare: int) -> Iterator[None]:
    """Fills a file system of the test's own, for the length of the block."""
    assert mount_point.is_mount()
    with tempfile.TemporaryFile(dir=mount_point) as ballast:
        size, step = 0, 1 << 32
        while step >= 4096:
            try:
                os.posix_fallocate(ballast.fileno(), size, step)
                size += step
            except OSError:
                step //= 2
        ballast.truncate(size - spare)
        yield
        # XFS frees a closed file's blocks in the background, but these at once.
        ballast.truncate(0)
