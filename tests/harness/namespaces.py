"""Moves the calling thread between namespaces. Its sockets, threads and children stay behind."""

import ctypes
import os
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

FLAGS = {"net": 0x40000000, "mnt": 0x00020000}
CLONE_FS = 0x00000200
LIBC = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: int) -> None:
    if getattr(LIBC, function)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def shell(script: str) -> None:
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True)
    assert done.returncode == 0, f"{script}\n{done.stderr}"


class Namespace:
    """The one of this kind that the calling thread is in."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._descriptor = os.open(f"/proc/thread-self/ns/{kind}", os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def close(self) -> None:
        os.close(self._descriptor)

    def _enter(self) -> None:
        directory = os.getcwd()
        # A thread cannot change its mounts while it shares its working directory with others.
        _call("unshare", CLONE_FS)
        _call("setns", self._descriptor, FLAGS[self._kind])
        os.chdir(directory)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with _returning(self._kind):
            self._enter()
            yield


@contextmanager
def _returning(kind: str) -> Iterator[None]:
    with closing(Namespace(kind)) as before:
        try:
            yield
        finally:
            before._enter()


@contextmanager
def unshared(kind: str) -> Iterator[None]:
    """Runs the block in a new namespace."""
    with _returning(kind):
        _call("unshare", FLAGS[kind])
        shell("mount --make-rslave /" if kind == "mnt" else "ip link set lo up")
        yield


def let_go_of_stores(but_for: Iterable[Path]) -> None:
    """A new mount namespace's copy of a store would keep its image busy once it is unmounted."""
    needed = [path.resolve() for path in but_for]
    for line in reversed(Path("/proc/thread-self/mountinfo").read_text().splitlines()):
        point = Path(line.split()[4])
        if " - xfs /dev/loop" in line and not any(it.is_relative_to(point) for it in needed):
            subprocess.run(["umount", "--lazy", "--no-mtab", point], capture_output=True)
