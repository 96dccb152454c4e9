"""Reads the seccomp filters that a thread runs under, and asks them about a system call.

`Seccomp: 2` in /proc says too little: a Firecracker that was built without its filters installs
one that allows everything.
"""

import ctypes
import errno
import operator
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from harness.namespaces import LIBC

WRITE, MMAP, EXECVE = 1, 9, 59
X86_64 = 0xC000003E
SEIZE, INTERRUPT, GET_FILTER, DETACH = 0x4206, 0x4207, 0x420C, 17
WAIT_FOR_THREADS = 0x40000000

LOAD, MASK, JUMP, RETURN = 0x20, 0x54, 0x05, 0x06
BRANCHES = {0x15: operator.eq, 0x25: operator.gt, 0x35: operator.ge, 0x45: operator.and_}
ALLOWING = (0x7FFF0000, 0x7FFC0000)
LONGEST_FILTER = 4096

Filter = list[tuple[int, int, int, int]]


def _ptrace(request: int, thread: int, address: int = 0, data: int = 0) -> int:
    result = LIBC.ptrace(*map(ctypes.c_long, (request, thread, address, data)))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"ptrace: {os.strerror(ctypes.get_errno())}")
    return result


@contextmanager
def _stopped(thread: int) -> Iterator[None]:
    _ptrace(SEIZE, thread)
    _ptrace(INTERRUPT, thread)
    _, status = os.waitpid(thread, WAIT_FOR_THREADS)
    try:
        yield
    finally:
        # If a signal stopped it before we did, it must still get that.
        _ptrace(DETACH, thread, data=0 if status >> 16 else os.WSTOPSIG(status))


def filters_of(thread: int) -> list[Filter]:
    found: list[Filter] = []
    buffer = ctypes.create_string_buffer(8 * LONGEST_FILTER)
    with _stopped(thread):
        while True:
            try:
                length = _ptrace(GET_FILTER, thread, len(found), ctypes.addressof(buffer))
            except OSError as error:
                # There is no further filter, or none at all.
                if error.errno in (errno.ENOENT, errno.EINVAL):
                    return found
                raise
            found.append(list(struct.iter_unpack("<HBBI", buffer[: 8 * length])))


def allow(filters: list[Filter], call: int, *arguments: int) -> bool:
    return all(_run(program, call, arguments) in ALLOWING for program in filters)


def _run(program: Filter, call: int, arguments: tuple[int, ...]) -> int:
    """Classic BPF, on the call with zero for any argument that is not given."""
    data = struct.pack("<II8x6Q", call, X86_64, *(*arguments, *[0] * 6)[:6])
    accumulator = at = 0
    while True:
        code, if_true, if_false, constant = program[at]
        at += 1
        if code == RETURN:
            return constant
        if code == LOAD:
            [accumulator] = struct.unpack_from("<I", data, constant)
        elif code == MASK:
            accumulator &= constant
        elif code == JUMP:
            at += constant
        else:
            at += if_true if BRANCHES[code](accumulator, constant) else if_false
