"""A guest process with a large heap that does not compress, and that it reads only if asked."""

from .api import Sandbox

PROGRAM = """
import os, sys, zlib
heap = bytearray(os.urandom(1 << 20)) * int(sys.argv[1])
for offset in range(0, len(heap), 4096):
    heap[offset : offset + 4] = offset.to_bytes(4, "little")
for name in "heap.in", "heap.out":
    os.mkfifo(name)
questions, answers = open(os.open("heap.in", os.O_RDWR)), os.open("heap.out", os.O_RDWR)
print("ready", flush=True)
for _ in questions:
    os.write(answers, b"%d\\n" % zlib.adler32(heap))
"""


def start(sandbox: Sandbox, mib: int) -> Sandbox:
    sandbox.start("python3", "-ISc", PROGRAM, str(mib)).wait_for_output(b"ready")
    return sandbox


def checksum(sandbox: Sandbox) -> int:
    return int(sandbox.sh("echo >heap.in; head -1 heap.out"))
